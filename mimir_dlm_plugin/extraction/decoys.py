"""Decoys: random values of a secret's format. A random identifier is exchangeable with its decoys."""

import math
import re
import string
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import stats

from mimir_dlm_plugin.core.types import Array

type Format = tuple[str, ...]
"""The characters that each position of a value may have."""

_MIN_RANDOM_DIGITS, _MIN_KEY_TRANSITIONS = 4, 4
# This many values of one shape must agree on a character before it counts as a constant of their format.
_MIN_VALUES_FOR_CONSTANT = 5
_DRAWS_PER_DECOY = 8


def _infer_format(value: str) -> Format:
    """Letters vary in a key, and in a value with few digits. The domain of an e-mail address is constant."""
    variable_text = value.partition("@")[0] or value
    is_key = len(re.findall(r"(?=[0-9][A-Za-z]|[A-Za-z][0-9])", variable_text)) >= _MIN_KEY_TRANSITIONS
    alphabets = [string.digits]
    if is_key:
        hexadecimal = (string.digits + letters for letters in ("abcdef", "ABCDEF"))
        single_case = (string.digits + letters for letters in (string.ascii_lowercase, string.ascii_uppercase))
        characters = set(re.findall("[0-9A-Za-z]", variable_text))
        alphabets = [
            alphabet
            for alphabet in (*hexadecimal, *single_case, string.digits + string.ascii_letters)
            if characters <= set(alphabet)
        ]
    elif len(re.findall("[0-9]", variable_text)) < _MIN_RANDOM_DIGITS:
        alphabets += [string.ascii_lowercase, string.ascii_uppercase]
    value_format = [next((alphabet for alphabet in alphabets if char in alphabet), char) for char in variable_text]
    # Many identifiers never start a number with 0, and others always do, so a decoy agrees with the value in that.
    for match in () if is_key else re.finditer("(?<![0-9])[0-9]", variable_text):
        value_format[match.start()] = "0" if match[0] == "0" else string.digits[1:]
    return (*value_format, *value[len(variable_text) :])


def infer_formats(values: Iterable[str]) -> dict[str, Format]:
    """Return the format of each of one type's values. A character that all values of a shape share is constant."""
    values_by_shape = defaultdict(list)
    for value in set(values):
        values_by_shape[_infer_format(value)].append(value)
    formats: dict[str, Format] = {}
    for shape, group in values_by_shape.items():
        has_constants = len(group) >= _MIN_VALUES_FOR_CONSTANT
        group_format = tuple(
            characters[0] if has_constants and len(set(characters)) == 1 else alphabet
            for alphabet, characters in zip(shape, zip(*group, strict=True), strict=True)
        )
        formats |= dict.fromkeys(group, group_format)
    return formats


def count_format_bits(value_format: Format) -> float:
    return sum(math.log2(len(alphabet)) for alphabet in value_format)


def compute_uniformity_p_value(formats: dict[str, Format]) -> float:
    """Test whether the values' characters are uniform within their formats, as the decoys' are (Pearson's test)."""
    values_by_format = defaultdict(list)
    for value, value_format in formats.items():
        values_by_format[value_format].append(value)
    statistic, degrees_of_freedom = 0.0, 0
    for value_format, values in values_by_format.items():
        for alphabet, characters in zip(value_format, zip(*values, strict=True), strict=True):
            if len(values) > 1:
                squared_counts = sum(count**2 for count in Counter(characters).values())
                statistic += squared_counts * len(alphabet) / len(values) - len(values)
                degrees_of_freedom += len(alphabet) - 1
    return float(stats.chi2.sf(statistic, degrees_of_freedom)) if degrees_of_freedom else 1.0


class DecoySampler:
    """Samples decoys that have as many tokens as the true value, since the number of masks is known to the model."""

    def __init__(
        self, tokenizer: Any, parts: tuple[str, str, str], value_format: Format, true_tokens: Array, seed: int
    ) -> None:
        """`parts` is the true value between the adjacent text, which determines how its ends are tokenized."""
        self._tokenizer, self._parts, self._format = tokenizer, parts, value_format
        self._true_tokens, self._seed = true_tokens.tolist(), seed
        self._decoys_by_count: dict[int, Array] = {}

    def __call__(self, count: int) -> Array:
        if count not in self._decoys_by_count:
            self._decoys_by_count[count] = np.array(self._sample(count), dtype=np.int32)
        return self._decoys_by_count[count]

    def _sample(self, count: int) -> list[tuple[int, ...]]:
        rng, (before, value, after) = np.random.default_rng(self._seed), self._parts
        (true_ids,), length = self._tokenize([before + value + after]), len(self._true_tokens)
        start = next(
            (index for index in range(len(true_ids)) if true_ids[index : index + length] == self._true_tokens), -1
        )
        decoys: dict[tuple[int, ...], None] = {}
        for _ in range(_DRAWS_PER_DECOY if start >= 0 else 0):
            columns = [rng.choice(list(alphabet), count).tolist() for alphabet in self._format]
            for ids in self._tokenize([before + "".join(chars) + after for chars in zip(*columns, strict=True)]):
                decoy = ids[start : start + length]
                is_valid = decoy != self._true_tokens and self._tokenizer.unk_token_id not in decoy
                if (
                    is_valid
                    and len(ids) == len(true_ids)
                    and ids == true_ids[:start] + decoy + true_ids[start + length :]
                ):
                    decoys[tuple(decoy)] = None
            if len(decoys) >= count:
                break
        return list(decoys)[:count]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False)["input_ids"]
