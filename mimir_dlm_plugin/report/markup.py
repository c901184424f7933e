"""Escapes text for Markdown and LaTeX, so that the name of a run, model or data set is never interpreted."""

import re
import unicodedata

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\^{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_GREEK_COMMANDS = {
    letter: rf"\ensuremath{{\{name}}}"
    for name in ("alpha", "beta", "gamma", "delta", "epsilon", "eta", "theta", "mu", "rho", "sigma", "tau")
    for letter in [unicodedata.lookup(f"greek small letter {name}")]
}
# Printable ASCII, and the letters that pdfLaTeX typesets in its default font encoding.
_PDFLATEX_CHARACTER_PATTERN = re.compile("[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ-ăĆ-ďĒ-ėĚ-ģĨ-ĭİıŁ-ňŌ-ťŨ-űŴ-ž]")


def escape_markdown(text: str) -> str:
    # An underscore between two word characters is literal.
    return re.sub(r"([\\`*|<>&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def escape_latex(text: str) -> str:
    escaped_text = "".join(map(_escape_latex_character, " ".join(text.split())))
    # An empty group prevents the ligatures that would turn these pairs into dashes or other punctuation.
    return re.sub(r"(-(?=-)|[!?`](?=`)|'(?='))", r"\1{}", escaped_text)


def _escape_latex_character(character: str) -> str:
    if _PDFLATEX_CHARACTER_PATTERN.match(character):
        return _LATEX_ESCAPES.get(character, character)
    if character in _GREEK_COMMANDS:
        return _GREEK_COMMANDS[character]
    code_point = f"(U+{ord(character):04X})"
    # pdfLaTeX stops at any other character. Only the Unicode engines, XeTeX and LuaTeX, define \Umathcode.
    return rf"\ifdefined\Umathcode {character}\else{code_point}\fi{{}}" if character.isprintable() else code_point


def format_latex_row(escaped_cells: list[str]) -> str:
    # After a line break or a rule, a leading [ or * would be read as that command's argument.
    return re.sub(r"^([\[*])", r"{}\1", " & ".join(escaped_cells)) + r" \\"
