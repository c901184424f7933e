"""Assertions that several test modules use."""

import numpy as np


def assert_same_scores(actual_run, expected_run, atol=1e-3):
    assert list(actual_run.attacks) == list(expected_run.attacks)
    for key in actual_run.attacks:
        np.testing.assert_allclose(actual_run.attacks[key].values, expected_run.attacks[key].values, atol=atol)
