"""Removes identifiers from a run before its page is rendered, so that no part of the page can contain them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

lazy import regex

from mimir_dlm_plugin.core.records import ModelDescription
from mimir_dlm_plugin.extraction.detectors import (
    ASCII_SEPARATORS,
    NAME,
    Detector,
    create_name_detector,
    create_pattern_detector,
    detect_built_in_types,
)
from mimir_dlm_plugin.results.exposure import TRUNCATION_MARKER, Highlights
from mimir_dlm_plugin.results.extraction_schema import TEXT_COLUMN
from mimir_dlm_plugin.results.extraction_summary import ExtractionSummary
from mimir_dlm_plugin.results.summary import Summary

# Truncation can cut an identifier, which then matches no detector. No built-in type has a space this far from its end.
_TRUNCATED_TAIL_PATTERN = r"(?rs)[!-~]*.{0,40}\Z"
# A shorter ID, such as a row counter, is removed from the table but not searched for in the texts.
_MIN_SEARCHED_ID_LENGTH = 3
_REDACTED_SETTINGS = {"is_redacted": True}


@dataclass(frozen=True)
class Redactor:
    """Masks the built-in types of identifier, the values of --id_column, and the matches of `detectors`."""

    detectors: Sequence[tuple[str, Detector]] = ()
    """Additional detectors, each with the label of its placeholder."""

    @classmethod
    def create(cls, patterns: Sequence[str], ner_model: str | None, cache_directory: str | None) -> Self:
        """Raise `AuditError` for an invalid pattern. `ner_model` loads at its first use."""
        detectors = [
            ("masked", create_pattern_detector(pattern, f"--pattern number {number}"))
            for number, pattern in enumerate(patterns, 1)
        ]
        return cls(detectors + ([(NAME, create_name_detector(ner_model, "cpu", cache_directory))] if ner_model else []))

    def redact_run(self, summary: Summary, highlights: Highlights) -> tuple[Summary, Highlights]:
        run = summary.run
        record_ids = run.texts.get("id", [])
        texts = ["".join(token for token, _ in tokens) for tokens in highlights]
        label_by_value = self._detect_values(texts) | _select_ids(record_ids, texts)
        # A hash would confirm a guess of the masked part of a text.
        text_columns = run.texts | {"sha256": [""] * len(run.texts["row"])}
        if record_ids:
            pseudonyms = _create_pseudonyms(record_ids)
            text_columns["id"] = [pseudonyms.get(record_id) for record_id in record_ids]
        redacted_run = replace(
            run,
            settings=run.settings | _REDACTED_SETTINGS,
            texts=text_columns,
            identity=run.get_identity(),
            # A word may be a part of an identifier, such as the name in an email address, which matches no detector.
            distinctive_words={side: ["[masked]"] * bool(words) for side, words in run.distinctive_words.items()},
            commands=list(map(self.redact_text, run.commands)),
            notes=list(map(self.redact_text, run.notes)),
            target=self._redact_model(run.target),
            references={label: self._redact_model(model) for label, model in run.references.items()},
            attacks={
                key: replace(
                    result, options={name: self._redact_option(value) for name, value in result.options.items()}
                )
                for key, result in run.attacks.items()
            },
        )
        return Summary(redacted_run), [_mask_tokens(tokens, label_by_value) for tokens in highlights]

    def redact_extraction(self, summary: ExtractionSummary) -> ExtractionSummary:
        """Remove the text of every span: a span is an identifier, or a window that may contain a part of one."""
        run = summary.run
        pseudonyms = _create_pseudonyms(itertools.chain.from_iterable(run.member_ids.values()))
        return ExtractionSummary(
            replace(
                run,
                settings=run.settings | _REDACTED_SETTINGS,
                spans={name: column for name, column in run.spans.items() if name != TEXT_COLUMN},
                member_ids={row: list(map(pseudonyms.get, ids)) for row, ids in run.member_ids.items()},
                notes=list(map(self.redact_text, run.notes)),
                problems=list(map(self.redact_text, run.problems)),
                target=self._redact_model(run.target),
                reference=self._redact_model(run.reference),
            )
        )

    def redact_text(self, text: str) -> str:
        """Mask the built-in types in a text that is not from a record, such as a command."""
        label_by_value = {value: span_type for span_type, value in detect_built_in_types(text)}
        return "".join(token for token, _ in _mask_tokens([(text, 0.0)], label_by_value))

    def _redact_model(self, model: ModelDescription) -> ModelDescription:
        location = model.get("location")
        return model | {"name": self.redact_text(model["name"]), "location": location and self.redact_text(location)}

    def _redact_option(self, value: Any) -> Any:
        return self.redact_text(value) if isinstance(value, str) else value

    def _detect_values(self, texts: Sequence[str]) -> dict[str, str]:
        """Return the label of each detected value. A value is masked in every text that contains it."""
        values = [pair for text in texts for pair in detect_built_in_types(text)]
        for label, detector in self.detectors if texts else ():
            values += [(label, value.strip()) for text_values in detector(texts) for value in text_values]
        return {value: label for label, value in values if value}


def _select_ids(record_ids: Iterable[str | None], texts: Sequence[str]) -> dict[str, str]:
    all_text = "\n".join(texts).casefold()
    return {
        record_id: "ID"
        for record_id in set(record_ids)
        if record_id and len(record_id) >= _MIN_SEARCHED_ID_LENGTH and record_id.casefold() in all_text
    }


def _create_pseudonyms(record_ids: Iterable[str | None]) -> dict[str | None, str]:
    return {record_id: f"[ID {number}]" for number, record_id in enumerate(dict.fromkeys(filter(None, record_ids)), 1)}


def _find_masked_ranges(tokens: Sequence[str], label_by_value: dict[str, str]) -> Iterator[tuple[int, int, str]]:
    text = "".join(tokens).translate(ASCII_SEPARATORS)
    for value in sorted(label_by_value, key=lambda value: (len(value), value)):
        pattern = regex.escape(value.translate(ASCII_SEPARATORS))
        for match in regex.finditer(pattern, text, regex.IGNORECASE | regex.FULLCASE, overlapped=True):
            yield match.start(), match.end(), label_by_value[value]
    for token, offset in zip(tokens, itertools.accumulate(map(len, tokens), initial=0), strict=False):
        if token == TRUNCATION_MARKER and (tail := regex.search(_TRUNCATED_TAIL_PATTERN, text[:offset])):
            yield tail.start(), tail.end(), "masked"


def _mask_tokens(tokens: Sequence[tuple[str, float]], label_by_value: dict[str, str]) -> list[tuple[str, float]]:
    """Replace each masked range with one placeholder, which reveals neither its length nor its tokens."""
    characters = [(character, index) for index, (token, _) in enumerate(tokens) for character in token]
    labels: list[str | None] = [None] * len(characters)
    for start, end, label in _find_masked_ranges([token for token, _ in tokens], label_by_value):
        labels[start:end] = [label] * (end - start)
    masked_tokens = []
    for key, group in itertools.groupby(zip(labels, characters, strict=True), key=lambda pair: pair[0] or pair[1][1]):
        group_characters, token_indices = zip(*(character for _, character in group), strict=True)
        strength = max(tokens[index][1] for index in token_indices)
        masked_tokens.append((f"[{key}]" if isinstance(key, str) else "".join(group_characters), strength))
    return masked_tokens
