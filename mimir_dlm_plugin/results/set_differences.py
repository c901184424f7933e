"""Describes how two sets of texts differ, for the verdict "The data differ"."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
from scipy import stats

from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER
from mimir_dlm_plugin.core.token_scores import WHOLE_TEXT
from mimir_dlm_plugin.results.analysis import Analysis
from mimir_dlm_plugin.tokenization.corpus import Corpus

_LENGTH_LEVEL, _WORD_LEVEL, _MAX_LISTED_WORDS = 0.01, 0.05, 8


def find_distinctive_words(corpus: Corpus) -> dict[str, list[str]]:
    """Return the words that significantly more records of one side have. `MEMBER` stands for `score`'s texts too."""
    words_by_record: dict[tuple[str, str], set[str]] = {}
    for document, index in zip(corpus.documents, corpus.record_indices, strict=True):
        text = " ".join(segment.text for segment in document.segments if not segment.markup)
        side = NONMEMBER if corpus.records[index].side == NONMEMBER else MEMBER
        words_by_record.setdefault((side, corpus.group_keys[index]), set()).update(re.findall(r"\w+", text.casefold()))
    record_counts = Counter(side for side, _ in words_by_record)
    counts = Counter((side, word) for (side, _), words in words_by_record.items() for word in words)
    words = sorted({word for (_, word), count in counts.items() if count > 1})
    totals, words_by_side = [counts[MEMBER, word] + counts[NONMEMBER, word] for word in words], {}
    for side in (MEMBER, NONMEMBER):
        side_counts = np.array([counts[side, word] for word in words])
        p_values = stats.hypergeom.sf(side_counts - 1, len(words_by_record), totals, record_counts[side])
        indices = np.argsort(p_values, kind="stable")[:_MAX_LISTED_WORDS]
        words_by_side[side] = [words[index] for index in indices if p_values[index] * len(words) < _WORD_LEVEL]
    return words_by_side


def format_set_differences(analysis: Analysis) -> Iterator[str]:
    run = analysis.run
    name_by_side = {MEMBER: "members" if run.labelled else "texts in question", NONMEMBER: "non-members"}
    for scope, token_counts in run.token_counts.items():
        first, second = analysis.split_included_scores(np.array(token_counts[WHOLE_TEXT], dtype=float))
        if len(first) and len(second) and stats.mannwhitneyu(first, second).pvalue < _LENGTH_LEVEL:
            scope_note = f" (scope {scope})" if len(run.token_counts) > 1 else ""
            yield (
                f"The sets differ in length: the {name_by_side[MEMBER]} have a mean of {first.mean():.1f} scored "
                f"tokens and the non-members {second.mean():.1f}{scope_note}."
            )
    for side, words in run.distinctive_words.items():
        if words:
            yield f"Words that the {name_by_side[side]} have far more often: {', '.join(words)}."
    if not run.distinctive_words:
        yield "--show_texts lists any words that tell the sets apart."
    elif not any(run.distinctive_words.values()):
        yield "No single word tells the sets apart."
