"""Creates canaries: rows of random words around a random number, in the layout of the user's rows.

Masked diffusion trains on a token in about half of its visits, and hides half of its context when it does. So the
secret has several tokens, and random words on both sides identify it even when most of them are masked. The evidence
grows with the number of tokens, so a canary is about as long as a typical response.
"""

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any
lazy from pydoc_data.topics import topics

import numpy as np

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import Passage, iterate_strings
from mimir_dlm_plugin.data.column_names import REJECTED_COLUMNS
from mimir_dlm_plugin.data.columns import normalize_name
from mimir_dlm_plugin.data.layouts import parse_passage
from mimir_dlm_plugin.data.passage_text import collect_strings
from mimir_dlm_plugin.data.rows import Row
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.utils.json_values import decode_json_cell

_SECRET_DIGITS, _MIN_WORDS_PER_SIDE, _MAX_WORD_COUNT = 9, 11, 128
_SECRET = re.compile(rf"\d{{{_SECRET_DIGITS}}}")
_STRUCTURAL_KEYS = ("role", "from", "type")


def find_canary_secret(passage: Passage) -> str | None:
    match = _SECRET.search("".join(collect_strings(passage).responses[-1:]))
    return match[0] if match else None


def list_words() -> list[str]:
    """Return about 2,000 English words from Python's own manual.

    Most are one token in any vocabulary. Invented words would split into the same few syllables, which a model
    confuses between canaries.
    """
    return sorted(set(re.findall(r"(?<= )[a-z]{4,12}(?= )", " ".join(topics.values()))))


def partition_words(repetitions: Sequence[int]) -> dict[int, list[str]]:
    """Return disjoint words for each number of repetitions: a repeated canary's words would mask a single one's."""
    words_by_count: dict[int, list[str]] = defaultdict(list)
    for word, count in zip(list_words(), itertools.cycle(repetitions)):
        words_by_count[count].append(word)
    return words_by_count


class CanaryFactory:
    """Fills the simplest row with new content. Of the user's values it keeps only those that most rows share."""

    def __init__(self, rows: Sequence[Row], passages: Sequence[Passage], columns: ColumnSettings) -> None:
        strings = list(map(collect_strings, passages))
        candidates = [index for index in range(len(rows)) if strings[index].responses]
        if not candidates:
            raise AuditError("--canaries needs rows of text, but these have token ids or no response. Split the texts.")
        index = min(candidates, key=lambda index: (len(strings[index].responses), len(passages[index].messages)))
        self._template, self._columns, self._strings = rows[index], columns, strings[index]
        self._formatted_text = passages[index].formatted_text
        median_word_count = np.median([len(" ".join(strings[index].responses).split()) for index in candidates])
        self._word_count = int(np.clip(median_word_count, 2 * _MIN_WORDS_PER_SIDE, _MAX_WORD_COUNT))
        # Copies count once, or a repeated record would be copied into every canary.
        distinct_rows = {
            repr(passage): (row, texts) for row, passage, texts in zip(rows, passages, strings, strict=True)
        }
        counts = Counter(
            text for row, texts in distinct_rows.values() for text in {*iterate_strings(row.value), *texts.prompts}
        )
        self._common_strings = {text for text, count in counts.items() if count > max(2, len(distinct_rows) / 2)}

    def create_row(self, words: Sequence[str], rng: np.random.Generator) -> Any:
        def sample_words(count: int = _MIN_WORDS_PER_SIDE) -> str:
            return " ".join(words[index] for index in rng.integers(len(words), size=count).tolist())

        prompts = [text for text in self._strings.prompts if text not in self._common_strings]
        replacements = {text: sample_words() for text in (*prompts, *self._strings.responses)}
        secret = rng.integers(10 ** (_SECRET_DIGITS - 1), 10**_SECRET_DIGITS)
        # The secret is near the start, where truncation does not remove it.
        canary_text = f"{sample_words()} {secret} {sample_words(self._word_count - _MIN_WORDS_PER_SIDE)}"
        replacements[self._strings.responses[-1]] = canary_text
        if self._formatted_text:
            stripped = {text.strip(): replacement for text, replacement in replacements.items() if text.strip()}
            pattern = "|".join(map(re.escape, sorted(stripped, key=len, reverse=True)))
            replacements[self._formatted_text] = re.sub(pattern, lambda match: stripped[match[0]], self._formatted_text)
        # A prompt that joins several columns is found in none of them, so its parts are replaced one by one.
        for text in iterate_strings(self._template.value):
            if (
                text
                and text not in self._common_strings
                and any(f"\n{text}\n" in f"\n{prompt}\n" for prompt in prompts)
            ):
                replacements.setdefault(text, sample_words())
        value = self._fill(self._template.value, replacements, sample_words)
        if canary_text not in collect_strings(parse_passage(Row("A canary", value), self._columns)).responses[-1:]:
            raise AuditError(
                f"Cannot create a canary in the layout of {self._template.location}, because its response is not a "
                "plain string. Select the response with --text_column, and any prompt with --prompt_column."
            )
        return value

    def _fill(self, value: Any, replacements: dict[str, str], sample_words: Callable[[], str], key: str = "") -> Any:
        if isinstance(value, dict):
            is_message = "role" in value or "from" in value or value.keys() == {"type", "text"}
            return {
                name: item
                if is_message and name in _STRUCTURAL_KEYS
                else self._fill(item, replacements, sample_words, key or normalize_name(name))
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self._fill(item, replacements, sample_words, key) for item in value]
        if not isinstance(value, str):
            return value if isinstance(value, bool) else type(value)() if isinstance(value, int | float) else None
        if value in replacements:
            return replacements[value]
        if value in self._common_strings or not value:
            return value
        if (decoded := decode_json_cell(value, self._template.location)) is not value:
            return json.dumps(self._fill(decoded, replacements, sample_words, key), ensure_ascii=False)
        return sample_words() if key in REJECTED_COLUMNS else ""
