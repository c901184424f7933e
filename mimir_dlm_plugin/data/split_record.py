"""split.json, which `split` writes beside its files so that `run` and `extract` recognise them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, Record, Texts, compute_digest, compute_set_fingerprint
from mimir_dlm_plugin.data.sources import read_texts
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.utils.key_derivation import compute_key_id, derive_key
from mimir_dlm_plugin.utils.stored_formats import SPLIT_FORMAT

log = logging.getLogger("mimir_dlm")
TRAIN, MEMBERS, NONMEMBERS, CANARIES = "train", "members", "nonmembers", "canaries"


def compute_set_id(records: Sequence[Record]) -> str:
    """Return an identifier that is invariant to the order of `records` and to their copies."""
    return compute_key_id(derive_key(compute_set_fingerprint(records)))


@dataclass(frozen=True)
class SplitRecord:
    random_seed: int
    holdout_fraction: float
    files: dict[str, str]
    """The name of each file, by its role: train, members, nonmembers or canaries."""
    set_ids: dict[str, str]
    """An identifier of each file's texts, by its role."""
    assignment: list[str]
    """For each row of the source: member, nonmember, or train for a row that is trained on and not audited."""
    duplicate_groups: list[list[int]]
    """The 1-based source rows of each group of copies and near-duplicates. A group has one assignment."""
    canary_sides: list[str]
    canary_repetitions: list[int]
    """For each canary, its number of copies in the training file if it is a member."""

    def __repr__(self) -> str:
        rows = ", ".join(f"{self.assignment.count(side)} {side}" for side in (MEMBER, NONMEMBER, TRAIN))
        return f"<SplitRecord: {rows} rows; {len(self.canary_sides)} canaries>"

    @classmethod
    def read(cls, directory: Path) -> Self:
        with SPLIT_FORMAT.read(directory) as content:
            return cls(**content)


@dataclass(frozen=True)
class RecognizedSplit:
    is_random_assignment: bool
    """Whether the members and non-members are exactly those that `split` assigned."""
    canaries: list[Record]
    """The canaries with their sides. Row n has `repetitions[n - 1]` copies if it is a member."""
    repetitions: list[int]


def recognize_split(texts: Texts) -> RecognizedSplit | None:
    """Return the split whose split.json is in the directory of the members' file, if it describes those members."""
    members_path = Path(texts.source.get("files", {}).get(MEMBER, ""))
    directory = members_path.parent
    if not (members_path.is_file() and (directory / SPLIT_FORMAT.filename).is_file()):
        return None
    try:
        record = SplitRecord.read(directory)
    except AuditError as error:
        log.warning("%s It is ignored.", error)
        return None
    members_id, nonmembers = compute_set_id(texts.select_records(MEMBER)), texts.select_records(NONMEMBER)
    if members_id not in (record.set_ids[MEMBERS], record.set_ids[TRAIN]):
        log.warning(
            "%s is ignored, with its canaries: %s has other texts than `split` wrote, or other column flags.",
            directory / SPLIT_FORMAT.filename,
            members_path.name,
        )
        return None
    is_random_assignment = (
        members_id == record.set_ids[MEMBERS]
        and bool(nonmembers)
        and compute_set_id(nonmembers) == record.set_ids.get(NONMEMBERS)
    )
    canaries = _read_canaries(directory, record, ColumnSettings(**texts.source["columns"]))
    return RecognizedSplit(is_random_assignment, canaries, record.canary_repetitions)


def _read_canaries(directory: Path, record: SplitRecord, columns: ColumnSettings) -> list[Record]:
    if CANARIES not in record.files:
        return []
    path = directory / record.files[CANARIES]
    canaries = read_texts({MEMBER: path}, replace(columns, id_column=None)).records
    if compute_canaries_id(canaries) != record.set_ids[CANARIES]:
        raise AuditError(
            f"{path} has changed since `split` wrote it. Restore it, or move {SPLIT_FORMAT.filename} away."
        )
    return [replace(canary, side=side) for canary, side in zip(canaries, record.canary_sides, strict=True)]


def compute_canaries_id(canaries: Sequence[Record]) -> str:
    """Canaries contain nothing private, so a fast hash is safe. It depends on their order, as their sides do."""
    return compute_digest(canary.sha256 for canary in canaries)
