"""Finds the secrets of a text by built-in patterns, the user's patterns, or a token-classification model."""

import math
import time
from collections.abc import Callable, Sequence

lazy import regex
lazy import transformers

from mimir_dlm_plugin.core.errors import AuditError, summarize_exception
from mimir_dlm_plugin.utils.hub import clamp_hub_timeouts

type Detector = Callable[[Sequence[str]], list[list[str]]]
"""Returns the values that it finds in each text."""

NAME = "name"
_DATE = r"\d{4}[-./]\d\d[-./]\d\d|\d\d?[-./]\d\d?[-./]\d{4}"
# In order of precedence: a match that overlaps an earlier one is dropped. Every quantifier is bounded or anchored
# by a look-behind, so matching takes linear time.
_PATTERN_BY_TYPE = {
    "email": r"(?<![A-Za-z0-9._%+-])[A-Za-z0-9._%+-]{1,64}@(?:[A-Za-z0-9-]{1,63}\.){1,8}[A-Za-z]{2,24}",
    "key": r"(?<![A-Za-z0-9_-])(?=(?:[A-Za-z_-]*+[0-9]){2})(?=[0-9_-]*+[A-Za-z])(?=[A-Za-z0-9_-]{0,64}?[A-Za-z0-9]{12})"
    r"[A-Za-z0-9_-]{16,}",
    "phone": rf"(?<![0-9][ .-]?|[A-Za-z])(?!{_DATE})(?:\+\d{{1,3}}[ .-]?(?:\(\d{{1,4}}\)[ .-]?)?\d(?:[ .-]?\d){{5,12}}"
    r"|(?:1[ .-])?(?:\(\d{2,5}\) ?|\d{3,5}[ .-])\d{3,4}[ .-]\d{4}|\d{3}-\d{4})(?![ .-]?[0-9])",
    "number": rf"(?<![0-9][.-]?)(?!(?:{_DATE})(?![0-9]))(?:\d{{4}}(?: \d{{4}}){{2,5}}(?![0-9])|\d(?:-?\d){{5,}})",
}
PATTERN_TYPES = tuple(_PATTERN_BY_TYPE)
# Word processors write numbers with these spaces and hyphens. The translation preserves offsets.
ASCII_SEPARATORS = str.maketrans("\u00a0\u2009\u202f\u2010\u2011\u2012\u2013", "   ----")
_TIMEOUT_SECONDS, _TIMEOUT_SECONDS_PER_CHARACTER = 3.0, 2e-6
_MAX_EXPANDED_REPETITIONS = 10**6
_NER_STRIDE = 32


def detect_built_in_types(text: str) -> list[tuple[str, str]]:
    """Return the type and the value of each match of `PATTERN_TYPES`."""
    secrets, searched_text = [], text.translate(ASCII_SEPARATORS)
    for span_type, pattern in _PATTERN_BY_TYPE.items():
        secrets += [(span_type, text[match.start() : match.end()]) for match in regex.finditer(pattern, searched_text)]
        searched_text = regex.sub(pattern, lambda match: "\n" * len(match[0]), searched_text)
    return secrets


def create_pattern_detector(pattern: str, label: str) -> Detector:
    """`label` names the pattern in errors, which never quote it because it may be the secret itself."""
    # Compilation unrolls counted repetitions, so nested ones can exhaust the memory before any timeout applies.
    counts = (int(count) for count in regex.findall(r"(?<=\)\{)\d{1,12}|(?<=\{)\d{3,12}", pattern))
    if math.prod(filter(None, counts)) > _MAX_EXPANDED_REPETITIONS:
        raise AuditError(f"{label} has repetition counts whose product exceeds {_MAX_EXPANDED_REPETITIONS:,}.")
    try:
        compiled = regex.compile(pattern)
    except (regex.error, OverflowError, RecursionError, ValueError) as error:
        raise AuditError(f"{label} is not a valid regular expression: {error}.") from None
    group = "secret" if "secret" in compiled.groupindex else 0

    def detect(texts: Sequence[str]) -> list[list[str]]:
        timeout = _TIMEOUT_SECONDS + _TIMEOUT_SECONDS_PER_CHARACTER * sum(map(len, texts))
        deadline, values = time.process_time() + timeout, []
        try:
            for text in texts:
                if (remaining_seconds := deadline - time.process_time()) <= 0:
                    raise TimeoutError
                values.append([match[group] or "" for match in compiled.finditer(text, timeout=remaining_seconds)])
        except TimeoutError, MemoryError:
            raise AuditError(
                f"{label} takes too long: it exceeded its timeout of {timeout:.0f} s. Remove nested or overlapping "
                "repetitions, such as (a|aa)+."
            ) from None
        return values

    return detect


def create_name_detector(model_name: str, device: object, cache_directory: str | None) -> Detector:
    def detect(texts: Sequence[str]) -> list[list[str]]:
        clamp_hub_timeouts()
        try:
            options = {"cache_dir": cache_directory, "trust_remote_code": False}
            pipeline = transformers.pipeline(
                "token-classification",
                transformers.AutoModelForTokenClassification.from_pretrained(model_name, **options),
                tokenizer=transformers.AutoTokenizer.from_pretrained(model_name, **options),
                device=device,
                aggregation_strategy="first",
                stride=_NER_STRIDE,
            )
        except Exception as error:
            raise AuditError(f"Cannot load --ner_model {model_name} ({summarize_exception(error)}).") from error
        is_person = regex.compile(r"(?i)\bper\b|person|(first|last|given|sur|^|-)_?name").search
        if not any(map(is_person, pipeline.model.config.id2label.values())):
            raise AuditError(f"--ner_model {model_name} has no label for a person, such as PER.")
        return [
            [
                text[entity["start"] : entity["end"]]
                for entity in (pipeline(text) if text.strip() else ())
                if is_person(entity["entity_group"])
            ]
            for text in texts
        ]

    return detect
