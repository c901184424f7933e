"""Finds the unread columns that a trainer may have used. A run with such a column cannot clear the model."""

import re
from collections import defaultdict
from collections.abc import Iterable

from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.data import column_names

_MAX_CATEGORY_FRACTION = 0.1
_MIN_PROSE_FRACTION = 0.1
_MIN_PROSE_WORDS = 3
# Scripts without spaces have about one word in two characters.
_UNSPACED_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{2}")
_TRAINING_COLUMNS = {
    *column_names.TEXT_COLUMNS,
    *column_names.PROMPT_COLUMNS,
    *column_names.RESPONSE_COLUMNS,
    *column_names.OTHER_RESPONSE_COLUMNS,
    "assistant",
    "user",
}


def is_prose(text: str) -> bool:
    return len(text.split(maxsplit=_MIN_PROSE_WORDS)) + len(_UNSPACED_WORD.findall(text[:200])) > _MIN_PROSE_WORDS


def find_possibly_trained_columns(passages: Iterable[Passage]) -> list[str]:
    texts_by_column = defaultdict(list)
    for passage in passages:
        for name, text in () if passage.has_selected_column else passage.unused_columns.items():
            texts_by_column[name].append(text)
    return sorted(name for name, texts in texts_by_column.items() if _may_be_trained_on(name, texts))


def _may_be_trained_on(name: str, texts: list[str]) -> bool:
    # `source` is the input of a translation or a summary as often as it is a provenance.
    is_metadata = column_names.METADATA_COLUMN.fullmatch(name) and name != "source"
    is_categorical = len(set(texts)) <= _MAX_CATEGORY_FRACTION * len(texts)
    if is_metadata or is_categorical or name in column_names.REJECTED_COLUMNS:
        return False
    return name.removesuffix("s") in _TRAINING_COLUMNS or sum(map(is_prose, texts)) >= _MIN_PROSE_FRACTION * len(texts)
