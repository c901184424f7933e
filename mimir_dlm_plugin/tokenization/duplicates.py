"""Finds records that are copies or near-copies of each other, by the Jaccard similarity of their word pairs.

A shared system prompt or form makes distinct records similar, so two records must also agree on their rare word
pairs. Each rare pair occurs in a bounded number of records. The sparse join on them is therefore exact and takes
linear time, with none of the missed pairs or per-record hash tables of a MinHash index.
"""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from xxhash import xxh3_64_intdigest

from mimir_dlm_plugin.core.types import Array

MIN_SIMILARITY = 0.6
_MAX_RARE_RECORD_COUNT = 24
_RECORDS_PER_CHUNK = 2048
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def find_duplicate_groups(keys: Sequence[str], prompts: Sequence[str], responses: Sequence[str]) -> list[list[int]]:
    """Return each group of two or more indices. Records with equal `keys` have the same tokens."""
    prompt_shingles, response_shingles = (
        list(map(functools.cache(_hash_word_pairs), prompts)),
        list(map(_hash_word_pairs, responses)),
    )
    first_index_by_key: dict[str, int] = {}
    first_index_by_content: dict[int, int] = {}
    edges = []
    for index, key in enumerate(keys):
        content_hash = xxh3_64_intdigest(prompt_shingles[index].tobytes() + b"/" + response_shingles[index].tobytes())
        edges += [
            (index, first_index_by_key.setdefault(key, index)),
            (index, first_index_by_content.setdefault(content_hash, index)),
        ]
    distinct_indices = list(first_index_by_content.values())
    shingles = [
        np.union1d(prompt_shingles[index], response_shingles[index]) if prompts[index] else response_shingles[index]
        for index in distinct_indices
    ]
    for first, second in _find_similar_pairs(shingles):
        pair = distinct_indices[first], distinct_indices[second]
        # Different answers about one long document are different records.
        if _compute_similarity(*(response_shingles[index] for index in pair)) >= MIN_SIMILARITY:
            edges.append(pair)
    graph = sparse.coo_array((np.ones(len(edges)), tuple(np.array(edges).T)), shape=(len(keys), len(keys)))
    groups = defaultdict(list)
    for index, component in enumerate(connected_components(graph, directed=False)[1].tolist()):
        groups[component].append(index)
    return [group for group in groups.values() if len(group) > 1]


def _hash_word_pairs(text: str) -> Array:
    """Return the sorted, distinct hashes of adjacent words, ignoring case, spacing and punctuation."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold()) or text.split()
    hashes = np.array([0, *map(xxh3_64_intdigest, map(str.encode, words))], dtype=np.uint64)
    return np.sort(np.unique_values(hashes[:-1] * np.uint64(0x9E3779B97F4A7C15) + hashes[1:]))


def _compute_similarity(first: Array, second: Array) -> float:
    shared_count = len(np.intersect1d(first, second, assume_unique=True))
    union_count = len(first) + len(second) - shared_count
    return shared_count / union_count if union_count else 1.0


def _find_similar_pairs(shingles: list[Array]) -> Iterator[tuple[int, int]]:
    rows = np.repeat(np.arange(len(shingles), dtype=np.int32), list(map(len, shingles)))
    _, columns, record_counts = np.unique(np.concatenate(shingles), return_inverse=True, return_counts=True)
    is_rare = (record_counts <= min(_MAX_RARE_RECORD_COUNT, max(3, len(shingles) // 4)))[columns]
    rare_counts = np.bincount(rows[is_rare], minlength=len(shingles))
    is_shared = is_rare & (record_counts > 1)[columns]
    incidence = sparse.csr_array(
        (np.ones(is_shared.sum(), dtype=np.int32), (rows[is_shared], columns[is_shared])),
        shape=(len(shingles), len(record_counts)),
    )
    transposed = incidence.T.tocsr()
    for start in range(0, len(shingles), _RECORDS_PER_CHUNK):
        overlaps = (incidence[start : start + _RECORDS_PER_CHUNK] @ transposed).tocoo()
        first_indices, second_indices = overlaps.row + start, overlaps.col
        similarities = overlaps.data / (rare_counts[first_indices] + rare_counts[second_indices] - overlaps.data)
        is_candidate = (first_indices < second_indices) & (similarities >= MIN_SIMILARITY)
        for first, second in zip(
            first_indices[is_candidate].tolist(), second_indices[is_candidate].tolist(), strict=True
        ):
            if _compute_similarity(shingles[first], shingles[second]) >= MIN_SIMILARITY:
                yield first, second
