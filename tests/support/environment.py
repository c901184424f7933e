"""Handling of optional test resources."""

import os

import pytest


def skip_or_fail(reason):
    """Skip the test because a resource is missing. In CI, where every resource is required, fail it."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
