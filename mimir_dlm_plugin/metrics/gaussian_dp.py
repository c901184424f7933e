"""An estimate of epsilon from one training run under f-DP (Mahloujifar, Melis and Chaudhuri, 2024).

It assumes that the trade-off curve is Gaussian, so it may overstate epsilon and is not a bound.
"""

import math

from scipy import optimize, special

from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.metrics.epsilon import DELTA, list_guesses

_MAX_MU, _MAX_EPSILON = 10.0, 200.0


def _is_rejected(text_count: int, guess_count: int, correct_count: int, mu: float, level: float) -> bool:
    """Whether the guesses reject the claim that training is mu-GDP."""
    correct_mass, wrong_mass = level * correct_count / text_count, level * (guess_count - correct_count) / text_count
    for index in reversed(range(correct_count)):
        increase = special.ndtr(special.ndtri(correct_mass) - mu) - wrong_mass
        if increase <= 0:
            break
        correct_mass, wrong_mass = (
            min(1, correct_mass + increase * index / (guess_count - index)),
            wrong_mass + increase,
        )
    return bool(correct_mass + wrong_mass > guess_count / text_count)


def compute_mu_from_guesses(text_count: int, guess_count: int, correct_count: int, level: float) -> float:
    """Return the largest mu that the guesses reject."""

    def get_sign(mu: float) -> float:
        return 1.0 if _is_rejected(text_count, guess_count, correct_count, mu, level) else -1.0

    return float(optimize.bisect(get_sign, 0, _MAX_MU, xtol=1e-4)) if get_sign(0) > 0 else 0.0


def convert_mu_to_epsilon(mu: float, delta: float = DELTA) -> float:
    def compute_delta_margin(epsilon: float) -> float:
        subtrahend = math.exp(epsilon + special.log_ndtr(-epsilon / mu - mu / 2))
        return float(special.ndtr(-epsilon / mu + mu / 2) - subtrahend - delta)

    return float(optimize.brentq(compute_delta_margin, 0, _MAX_EPSILON)) if mu and compute_delta_margin(0) > 0 else 0.0


def estimate_epsilon(members: Array, nonmembers: Array, level: float = 0.05) -> float:
    guesses, text_count = list_guesses(members, nonmembers), len(members) + len(nonmembers)
    return convert_mu_to_epsilon(
        max(compute_mu_from_guesses(text_count, *counts, level / len(guesses)) for counts in guesses)
    )
