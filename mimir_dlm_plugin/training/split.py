"""Assigns each text to a side at random, which an audit's comparison and its bound on epsilon require."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mimir_dlm_plugin.core.document import derive_seed
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, Record
from mimir_dlm_plugin.utils.files import lock_directory, write_text


def split_randomly(records: Sequence[Record], seed: int, stream: str = "split") -> dict[str, list[Record]]:
    """The side depends on the content, so duplicates are assigned to the same side."""
    records_by_side: dict[str, list[Record]] = {MEMBER: [], NONMEMBER: []}
    for record in records:
        side = MEMBER if derive_seed(seed, f"{stream}/{record.sha256}".encode()) % 2 else NONMEMBER
        records_by_side[side].append(replace(record, side=side))
    if not all(records_by_side.values()):
        raise AuditError(
            f"The random split (random_seed={seed}) gave {len(records_by_side[MEMBER])} members and "
            f"{len(records_by_side[NONMEMBER])} non-members; both must be at least 1. Provide more texts."
        )
    return records_by_side


def write_split(directory: Path, records_by_side: dict[str, list[Record]], flag: str) -> None:
    """`flag` is the option that names `directory`."""
    contents = {}
    for side, records in records_by_side.items():
        rows = (record.passages[0].to_json() for record in records)
        lines = (json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows)
        contents[directory / f"{side}s.jsonl"] = "".join(lines)
    with lock_directory(directory, wait=True):
        for path, content in contents.items():
            if path.exists() and path.read_bytes() != content.encode():
                raise AuditError(f"{path} exists with other texts. Pass another directory for {flag}.")
        for path, content in contents.items():
            write_text(path, content, private=True)
