"""Runs an optimised kernel only for as long as it agrees with the plain implementation."""

import logging
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from mimir_dlm_plugin.core.errors import summarize_exception

log = logging.getLogger("mimir_dlm")
# Relative to a token's norm. In half precision this is several times the error of rounding each element.
_TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.005, torch.float32: 0.001}


class VerifiedKernel:
    """After one error or mismatch, the plain implementation is used for the rest of the process."""

    def __init__(self, name: str) -> None:
        self.name, self.is_enabled = name, True
        self.verified_cases: set[Hashable] = set()

    def run(self, case: Hashable, run_optimised: Callable[[], Any], run_plain: Callable[[], Any]) -> Any:
        """Compare the results of the two functions, each a tensor or a tuple of them, once for each `case`."""
        if not self.is_enabled:
            return run_plain()
        try:
            actual = run_optimised()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # If the input is at fault, this raises too, and the kernel stays enabled.
            expected = run_plain()
            self._disable(summarize_exception(error))
            return expected
        if case in self.verified_cases:
            return actual
        expected = run_plain()
        pairs = zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]
        if all(_is_close(*pair) for pair in pairs):
            self.verified_cases.add(case)
            return actual
        self._disable("its result differs from the plain one")
        return expected

    def _disable(self, cause: str) -> None:
        self.is_enabled = False
        log.warning("%s is disabled (%s). The plain implementation is used instead.", self.name, cause)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Compare each row of the last dimension, so that one wrong token is not hidden by many correct ones."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    errors, norms = (
        torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32) for rows in (actual - expected, expected)
    )
    return bool((errors <= _TOLERANCES[expected.dtype] * norms.clamp_min(norms.mean())).all())
