"""A lower bound on epsilon from one training run (Steinke, Nasr and Jagielski, 2023).

The bound is valid only if each text was assigned to the members independently with probability 1/2.
"""

import numpy as np
from scipy import optimize, special, stats

from mimir_dlm_plugin.core.types import Array

DELTA = 1e-5
# Pairs of the fractions of all texts that are guessed to be members and non-members. They are fixed in advance, and
# the significance level is divided equally among them.
_GUESS_FRACTIONS = ((0.02, 0.0), (0.1, 0.0), (0.25, 0.0), (0.1, 0.1), (0.25, 0.25), (0.5, 0.5))
_MAX_EPSILON = 20.0


def compute_p_value(
    text_count: int, guess_count: int, correct_count: int, epsilon: float, delta: float = DELTA
) -> float:
    """Return an upper bound on P(at least `correct_count` correct guesses) under (epsilon, delta)-DP."""
    distribution = stats.binom(guess_count, special.expit(epsilon))
    tail_probability = distribution.sf(correct_count - 1)
    offsets = np.arange(1, correct_count + 1)
    delta_coefficient = np.max((distribution.sf(correct_count - offsets - 1) - tail_probability) / offsets, initial=0)
    return float(min(1, tail_probability + 2 * text_count * delta * delta_coefficient))


def compute_bound_from_guesses(
    text_count: int, guess_count: int, correct_count: int, level: float, delta: float = DELTA
) -> float:
    def compute_p_value_margin(epsilon: float) -> float:
        return compute_p_value(text_count, guess_count, correct_count, epsilon, delta) - level

    if compute_p_value_margin(0) >= 0:
        return 0.0
    return float(optimize.brentq(compute_p_value_margin, 0, _MAX_EPSILON, xtol=1e-4))


def list_guesses(members: Array, nonmembers: Array) -> list[tuple[int, int]]:
    """Return the number of guesses and the number of correct ones, for each of the fixed thresholds."""
    sorted_scores = np.sort(np.concatenate([members, nonmembers]))
    text_count, guesses = len(sorted_scores), []
    for member_fraction, nonmember_fraction in _GUESS_FRACTIONS:
        # Strict comparisons abstain on scores that equal a threshold.
        upper_threshold = sorted_scores[text_count - 1 - int(member_fraction * text_count)]
        lower_threshold = sorted_scores[int(nonmember_fraction * text_count)]
        guess_count = int(np.sum(sorted_scores > upper_threshold) + np.sum(sorted_scores < lower_threshold))
        correct_count = int(np.sum(members > upper_threshold) + np.sum(nonmembers < lower_threshold))
        guesses.append((guess_count, correct_count))
    return guesses


def compute_lower_bound(members: Array, nonmembers: Array, level: float = 0.05) -> float:
    """Return a lower bound on epsilon that holds with probability 1 - `level`."""
    guesses, text_count = list_guesses(members, nonmembers), len(members) + len(nonmembers)
    return max(compute_bound_from_guesses(text_count, *counts, level / len(guesses)) for counts in guesses)


def compute_max_bound(member_count: int, nonmember_count: int, level: float) -> float:
    """Return the bound that perfectly separated scores would give."""
    return compute_lower_bound(np.arange(member_count) + 1, -np.arange(nonmember_count), level)
