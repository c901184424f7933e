"""Selects the records that `finetune` trains and validates on, and splits them into windows."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.records import RecordNote
from mimir_dlm_plugin.core.texts import Record
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.settings import ModelSettings
from mimir_dlm_plugin.settings.defences import DefenceSettings
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.training.objective import reseed_copies
from mimir_dlm_plugin.training.tokens import create_training_plan

log = logging.getLogger("mimir_dlm")
VALIDATION = "validation"


class TrainingData:
    """`records` has the training records first, and then any whose side is `VALIDATION`."""

    def __init__(
        self, records: Sequence[Record], model: Model, settings: ModelSettings, defences: DefenceSettings
    ) -> None:
        training_records = [record for record in records if record.side != VALIDATION]
        plan = create_training_plan(settings, training_records, model.encoder)
        self.corpus = corpus = Corpus(records, model.encoder, plan, settings.random_seed)
        corpus.log_exclusions()
        is_validation = [record.side == VALIDATION for record in corpus.records]
        needs_groups = defences.deduplicate or defences.dp_epsilon or any(is_validation)
        first_copies = {
            index: group[0] for group in (corpus.duplicate_groups if needs_groups else ()) for index in group[1:]
        }
        training_copies = {index: first for index, first in first_copies.items() if not is_validation[index]}
        omitted_copies = {
            index: first for index, first in first_copies.items() if is_validation[index] and not is_validation[first]
        }
        self._check_validation_overlap(omitted_copies, sum(is_validation), defences)
        if defences.deduplicate:
            log.info("Deduplication removed %d of %d records.", len(training_copies), is_validation.count(False))
            omitted_copies |= training_copies
        elif defences.dp_epsilon and training_copies:
            log.warning(
                "%d records repeat another record. k copies of a text have k times the epsilon; add --deduplicate.",
                len(training_copies),
            )
        self.excluded_records: list[RecordNote] = corpus.excluded_records + [
            corpus.records[index].create_note(f"it duplicates {corpus.records[first]}")
            for index, first in sorted(omitted_copies.items())
        ]
        self.examples_by_record: list[list[Document]] = []
        self.validation_examples: list[Document] = []
        for index, examples in enumerate(_split_into_examples(corpus, model.traits.max_text_length)):
            if index in omitted_copies:
                continue
            if is_validation[index]:
                self.validation_examples += examples
            elif examples:
                self.examples_by_record.append(examples)
        self.examples = [example for examples in self.examples_by_record for example in examples]

    def _check_validation_overlap(
        self, first_copies: dict[int, int], validation_count: int, defences: DefenceSettings
    ) -> None:
        """A training record's loss keeps falling, so it would delay the stop."""
        if not first_copies:
            return
        duplicate, original = (self.corpus.records[index] for index in min(first_copies.items()))
        message = (
            f"{len(first_copies)} of {validation_count} --validation records duplicate a training record (the first: "
            f"{duplicate} and {original})"
        )
        # Under DP-SGD, the selected update must not depend on which records were trained on.
        if len(first_copies) == validation_count or defences.dp_epsilon:
            raise AuditError(f"{message}. Use held-out records only.")
        log.warning("%s. They are excluded from the validation loss.", message)


def _split_into_examples(corpus: Corpus, max_length: int) -> list[list[Document]]:
    """Return the windows of each record."""
    indexed_windows = [
        (record_index, window)
        for record_index, document in zip(corpus.record_indices, corpus.documents, strict=True)
        for window in (_include_prompt(document) if corpus.plan.includes_prompts else document).split_into_windows(
            max_length
        )
    ]
    examples_by_record: list[list[Document]] = [[] for _ in corpus.records]
    examples = reseed_copies(window for _, window in indexed_windows)
    for (record_index, _), example in zip(indexed_windows, examples, strict=True):
        examples_by_record[record_index].append(example)
    return examples_by_record


def _include_prompt(document: Document) -> Document:
    return replace(document, scorable_positions=np.union1d(document.scorable_positions, document.prompt_positions))
