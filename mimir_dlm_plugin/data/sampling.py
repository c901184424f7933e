"""Selects the texts that --max_texts keeps."""

from dataclasses import replace

from mimir_dlm_plugin.core.document import derive_seed
from mimir_dlm_plugin.core.texts import Texts


def sample_texts(texts: Texts, max_count: int | None, seed: int) -> Texts:
    """Keep at most `max_count` records of each side, with their order and row numbers.

    The choice depends on the seed and the content, but not on the order. A larger sample contains a smaller one.
    """
    sides = [texts.select_records(side) for side in dict.fromkeys(record.side for record in texts.records)]
    if max_count is None or max(map(len, sides)) <= max_count:
        return texts
    kept = []
    for records in sides:
        ranks = [derive_seed(seed, f"sample/{record.sha256}".encode()) for record in records]
        kept += [records[index] for index in sorted(sorted(range(len(records)), key=ranks.__getitem__)[:max_count])]
    return replace(texts, records=kept)
