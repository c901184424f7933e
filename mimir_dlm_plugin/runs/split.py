"""Divides a data set for any trainer: a training file, members and non-members to audit, and canaries."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from mimir_dlm_plugin.core.document import derive_seed
from mimir_dlm_plugin.core.errors import AuditError, OutputDirectoryConflictError
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, Passage, Record, compute_set_fingerprint, create_records
from mimir_dlm_plugin.data.canaries import CanaryFactory, partition_words
from mimir_dlm_plugin.data.layouts import parse_passage
from mimir_dlm_plugin.data.passage_text import collect_strings
from mimir_dlm_plugin.data.row_writer import RowWriter
from mimir_dlm_plugin.data.rows import Row
from mimir_dlm_plugin.data.sources import Source, iterate_rows
from mimir_dlm_plugin.data.split_record import (
    CANARIES,
    MEMBERS,
    NONMEMBERS,
    TRAIN,
    SplitRecord,
    compute_canaries_id,
    compute_set_id,
)
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.settings.extraction import SplitSettings
from mimir_dlm_plugin.tokenization.duplicates import find_duplicate_groups
from mimir_dlm_plugin.utils.files import check_writable, lock_directory
from mimir_dlm_plugin.utils.key_derivation import derive_key
from mimir_dlm_plugin.utils.stored_formats import SPLIT_FORMAT

type _Entry = tuple[Any, Record]
"""A row with all its columns, and the record that it is read as."""


def split_source(
    source: Source, output_directory: Path, columns: ColumnSettings, settings: SplitSettings
) -> SplitRecord:
    check_writable(output_directory)
    rows = list(iterate_rows(source, columns, "input"))
    if not rows:
        raise AuditError("--texts has no texts; at least 1 is required.")
    passages = [parse_passage(row, columns) for row in rows]
    if not any("".join(_join_text(passage)).strip() for passage in passages):
        raise AuditError(
            f"All {len(rows)} texts of --texts are empty; at least 1 must have content. Check the file, or name the "
            "column of the texts with --text_column."
        )
    records = create_records(MEMBER, passages)
    # split.json has the assignment, which would otherwise be a fast hash of the texts.
    rng = np.random.default_rng(derive_seed(settings.random_seed, derive_key(compute_set_fingerprint(records))))
    groups = find_duplicate_groups([record.sha256 for record in records], *zip(*map(_join_text, passages), strict=True))
    assignment = _assign_rows(len(rows), groups, settings, rng)
    repetitions = np.resize(settings.repetitions, settings.canaries).tolist()
    canaries = _create_canaries(rows, passages, columns, repetitions, rng)
    canary_sides = [MEMBER if is_member else NONMEMBER for is_member in rng.integers(2, size=len(canaries))]

    def select_entries(*sides: str) -> list[_Entry]:
        return [
            (row.value, record) for row, record, side in zip(rows, records, assignment, strict=True) if side in sides
        ]

    canary_copies = [
        canary
        for canary, side, count in zip(canaries, canary_sides, repetitions, strict=True)
        for _ in range(count if side == MEMBER else 0)
    ]
    entries_by_role = {
        TRAIN: _insert_randomly(select_entries(MEMBER, TRAIN), canary_copies, rng),
        MEMBERS: select_entries(MEMBER),
        NONMEMBERS: select_entries(NONMEMBER),
        CANARIES: canaries,
    }
    entries_by_role = {role: entries for role, entries in entries_by_role.items() if entries}
    writer = RowWriter(source, columns.encoding)
    split_record = SplitRecord(
        random_seed=settings.random_seed,
        holdout_fraction=settings.holdout_fraction,
        files={role: role + writer.suffix for role in entries_by_role},
        set_ids={
            role: (compute_canaries_id if role == CANARIES else compute_set_id)([record for _, record in entries])
            for role, entries in entries_by_role.items()
        },
        assignment=assignment,
        duplicate_groups=[[index + 1 for index in group] for group in groups],
        canary_sides=canary_sides,
        canary_repetitions=repetitions,
    )
    with lock_directory(output_directory, wait=False):
        _check_output_directory(output_directory, split_record)
        # Written first, so that the same command completes an interrupted one.
        SPLIT_FORMAT.write(output_directory, asdict(split_record))
        for role, entries in entries_by_role.items():
            if not (path := output_directory / split_record.files[role]).exists():
                writer.write(path, [value for value, _ in entries])
    return split_record


def _join_text(passage: Passage) -> tuple[str, str]:
    prompts, responses = collect_strings(passage)
    return "\n".join(prompts), "\n".join(responses) or " ".join(map(str, passage.tokens))


def _assign_rows(
    row_count: int, groups: list[list[int]], settings: SplitSettings, rng: np.random.Generator
) -> list[str]:
    """Select the audited groups, and assign each by an independent fair coin, as the bound on epsilon requires."""
    if not settings.holdout_fraction:
        return [MEMBER] * row_count
    draws = rng.random(row_count) / settings.holdout_fraction
    for group in groups:
        draws[group] = draws[group[0]]
    assignment = [NONMEMBER if draw < 1 else MEMBER if draw < 2 else TRAIN for draw in draws]
    if not {MEMBER, NONMEMBER} <= set(assignment):
        distinct_count = row_count - sum(len(group) - 1 for group in groups)
        raise AuditError(
            f"The split of {distinct_count} distinct texts (--holdout_fraction {settings.holdout_fraction}) gave "
            f"{assignment.count(MEMBER)} members and {assignment.count(NONMEMBER)} non-members; both must be at least "
            "1. Provide more texts."
        )
    return assignment


def _create_canaries(
    rows: Sequence[Row],
    passages: Sequence[Passage],
    columns: ColumnSettings,
    repetitions: list[int],
    rng: np.random.Generator,
) -> list[_Entry]:
    if not repetitions:
        return []
    factory = CanaryFactory(rows, passages, columns)
    words_by_count = partition_words(repetitions)
    values = [factory.create_row(words_by_count[count], rng) for count in repetitions]
    records = create_records(MEMBER, (parse_passage(Row("A canary", value), columns) for value in values))
    return list(zip(values, records, strict=True))


def _insert_randomly(entries: list[_Entry], additions: list[_Entry], rng: np.random.Generator) -> list[_Entry]:
    """Keep the order of `entries`, and spread `additions` among them for a trainer that does not shuffle."""
    sort_keys = np.concatenate([np.arange(len(entries)), rng.uniform(-1, len(entries), len(additions))])
    combined = entries + additions
    return [combined[index] for index in np.argsort(sort_keys)]


def _check_output_directory(directory: Path, split_record: SplitRecord) -> None:
    """A model may have been trained on an earlier split, so only an identical split is accepted."""
    if (directory / SPLIT_FORMAT.filename).exists():
        if SplitRecord.read(directory) != split_record:
            raise OutputDirectoryConflictError("it contains a split of other texts or with other options", directory)
    elif existing_names := [name for name in split_record.files.values() if (directory / name).exists()]:
        raise OutputDirectoryConflictError(
            f"it contains a {' and a '.join(existing_names)} that `split` did not write",
            directory,
            "Pass another --out.",
        )
