"""Hypothesis configuration for the property tests."""

from hypothesis import HealthCheck, settings


def limit_examples(example_count):
    """Return a decorator with deterministic settings. No check depends on timing, because workers share the cores."""
    return settings(
        max_examples=example_count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
