"""Tells a trained change of a weight from the rounding error of a half-precision checkpoint."""

lazy from torch import Tensor


def are_equal_after_rounding(matrix: Tensor, reference_matrix: Tensor) -> bool:
    return matrix.float().allclose(reference_matrix.to(matrix.device).float(), rtol=2**-8, atol=1e-7)
