"""Duplicate handling: every statistic counts a record once, and excludes a record that is in both sets."""

from dataclasses import dataclass

import numpy as np

from mimir_dlm_plugin.core.types import Array


@dataclass(frozen=True)
class Duplicates:
    """Each array has one element for each text of the run."""

    representatives: Array
    """The index of the record's first copy in the same set."""
    copy_counts: Array
    """The number of copies of the record in the same set."""
    is_in_both_sets: Array

    @classmethod
    def from_groups(cls, groups: list[list[int]], candidate_mask: Array) -> Duplicates:
        representatives, is_in_both_sets = np.arange(len(candidate_mask)), np.zeros(len(candidate_mask), dtype=bool)
        for group in map(np.array, groups):
            unique_labels, first_indices, label_indices = np.unique(
                candidate_mask[group], return_index=True, return_inverse=True
            )
            representatives[group] = group[first_indices][label_indices]
            is_in_both_sets[group] = len(unique_labels) > 1
        return cls(representatives, np.bincount(representatives)[representatives], is_in_both_sets)

    @property
    def is_first_copy(self) -> Array:
        return self.representatives == np.arange(len(self.representatives))

    @property
    def is_counted(self) -> Array:
        return self.is_first_copy & ~self.is_in_both_sets
