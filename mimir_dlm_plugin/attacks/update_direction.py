"""Whitens one layer's weight update, so that the directions which single texts wrote count as much as shared ones."""

import functools
import math

lazy import torch
lazy from torch import Tensor
lazy from torch.nn import functional
lazy from torch.utils.weak import WeakTensorKeyDictionary

from mimir_dlm_plugin.derivatives import Direction, SecondMoments, multiply_blocks

# Added to eigenvalues whose mean is 1.
_DAMPING = 0.01
_MAX_RANK = 256
# A ratio of adjacent singular values that marks a LoRA's rank. A full update can have one after its first few values.
_MIN_RANK_GAP, _MIN_LEADING_RANK_GAP, _LEADING_VALUE_COUNT = 2, 100, 3
_SHARED_RANK_FRACTION = 1 / 8
_IMPRINT_OFFSET, _IMPRINT_WEIGHT = 1.0, 0.6
_BALANCING_ROUNDS, _EIGENVALUE_BIN_COUNT = 3, 12


def whiten_update(update: Tensor, matrix: Tensor, moments: SecondMoments) -> Direction:
    """`matrix` is the layer before training."""
    factors = factorize_update(update)
    if factors is not None:
        return _whiten_low_rank(*factors, moments)
    return Direction(_whiten_full_rank(_remove_weight_decay(update, matrix), moments))


def whiten_head_update(update: Tensor, matrix: Tensor, moments: SecondMoments) -> Direction:
    """A token's row of the update is a sum of the hidden states at which training predicted that token.

    The row's whitened form identifies those contexts, and its imprint shows whether there were any.
    """
    update, inputs = _remove_weight_decay(update, matrix), _get_eigenbasis(moments.inputs)
    rotated = inputs.normalize_rows(inputs.rotate((update - update.mean(0)).T))
    rows = _Eigenbasis((rotated @ rotated.T)[None])
    flattened = functional.normalize(rows.whiten_from_basis(rows.rotate(rotated)), dim=0)
    contexts = normalize_direction(Direction(inputs.whiten_from_basis(flattened).T), moments).left
    imprint = normalize_direction(_compute_imprint(update, moments), moments, _IMPRINT_WEIGHT)
    return Direction(contexts.addr_(imprint.left[:, 0], moments.mean_input))


def _compute_imprint(update: Tensor, moments: SecondMoments) -> Direction:
    """Training lowers the logit of a token that is never the label. Bounding the change keeps only that evidence."""
    logit_changes, frequencies = update @ moments.mean_input, moments.gradients.flatten()
    imprints = ((logit_changes - logit_changes.mean()) / logit_changes.std().clamp_min(1e-30) + _IMPRINT_OFFSET).tanh()
    return Direction((imprints - imprints @ frequencies / frequencies.sum())[:, None], moments.mean_input[None])


def normalize_direction(direction: Direction, moments: SecondMoments, scale: float = 1) -> Direction:
    """Scale `direction` so that the predicted standard deviation of a derivative along it is `scale`."""
    return direction._replace(left=direction.left * (scale / math.sqrt(moments.predict_variance(direction) or 1)))


def factorize_update(update: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return (outputs, rank) and orthonormal (rank, inputs) factors, if the update has low rank up to rounding."""
    width = min(2 * _MAX_RANK, *update.shape)
    basis = torch.randn(len(update), width, generator=torch.Generator().manual_seed(0), device="cpu").to(update)
    for _ in range(2):
        basis = torch.linalg.qr(update @ torch.linalg.qr(update.T @ basis).Q).Q
    _, values, right = torch.linalg.svd(basis.T @ update, full_matrices=False)
    values = values[: width // 2 + 1].clamp_min(1e-4 * values[0])
    min_gaps = torch.full_like(values[1:], _MIN_RANK_GAP)
    min_gaps[:_LEADING_VALUE_COUNT] = _MIN_LEADING_RANK_GAP
    gap_indices = (values[:-1] > min_gaps * values[1:]).nonzero()
    if not len(gap_indices):
        return None
    right = right[: int(gap_indices[-1]) + 1]
    return update @ right.T, right


def _whiten_low_rank(left: Tensor, right: Tensor, moments: SecondMoments) -> Direction:
    """A LoRA's first factor stays near its random initial value, so its second factor is a sum of gradients."""
    outputs = _get_eigenbasis(moments.gradients)
    whitened = outputs.scales[:, None] * outputs.rotate(_get_standard_deviations(moments.gradients)[:, None] * left)
    basis, _, rotation = torch.linalg.svd(whitened, full_matrices=False)
    shared_count = int(_SHARED_RANK_FRACTION * len(right))
    flattened = basis[:, shared_count:] @ rotation[shared_count:]
    features = _Eigenbasis((right @ multiply_blocks(moments.inputs, right.T))[None])
    return Direction(outputs.whiten_from_basis(flattened), features.whiten_from_basis(features.rotate(right)))


def _whiten_full_rank(update: Tensor, moments: SecondMoments) -> Tensor:
    outputs, inputs = _get_eigenbasis(moments.gradients), _get_eigenbasis(moments.inputs)
    # Adam divides each weight's gradient by its standard deviation.
    update = update * _get_standard_deviations(moments.gradients)[:, None] * _get_standard_deviations(moments.inputs)
    rotated = inputs.rotate(outputs.rotate(update).T).T
    for _ in range(_BALANCING_ROUNDS):
        rotated = inputs.normalize_rows(outputs.normalize_rows(rotated).T).T
    return inputs.whiten_from_basis(outputs.whiten_from_basis(rotated).T).T


def _remove_weight_decay(update: Tensor, matrix: Tensor) -> Tensor:
    return update - matrix * ((update * matrix).sum() / matrix.square().sum().clamp_min(1e-30))


def _get_standard_deviations(blocks: Tensor) -> Tensor:
    """Relative to their root mean square, and damped."""
    variances = blocks.diagonal(dim1=1, dim2=2).flatten()
    return (variances / variances.mean() + _DAMPING).sqrt()


@functools.cache
def _get_eigenbasis_cache() -> WeakTensorKeyDictionary:
    return WeakTensorKeyDictionary()


def _get_eigenbasis(blocks: Tensor) -> _Eigenbasis:
    """The basis is kept as long as `blocks` is. A session keeps the reference's moments for all its targets."""
    cache = _get_eigenbasis_cache()
    if blocks not in cache:
        cache[blocks] = _Eigenbasis(blocks)
    return cache[blocks]


class _Eigenbasis:
    """The eigenvectors of a block-diagonal second moment. `scales` are the damped eigenvalues to the power -1/2."""

    def __init__(self, blocks: Tensor) -> None:
        # In float32 the solver may not converge on a singular moment.
        values, vectors = torch.linalg.eigh((blocks / blocks.diagonal(dim1=1, dim2=2).mean()).double())
        self._vectors, self.scales = vectors.float(), (values.flatten().clamp_min(0) + _DAMPING).rsqrt().float()

    def rotate(self, matrix: Tensor) -> Tensor:
        return multiply_blocks(self._vectors.mT, matrix)

    def whiten_from_basis(self, rotated: Tensor) -> Tensor:
        return multiply_blocks(self._vectors, self.scales[:, None] * rotated)

    def normalize_rows(self, rotated: Tensor) -> Tensor:
        """Divide each row by the root mean square of the rows with similar eigenvalues.

        A row's own norm would depend on the choice among eigenvectors whose eigenvalues are nearly equal.
        """
        levels = self.scales.log()
        levels = (levels - levels.min()) / (levels.max() - levels.min() + 1e-3) * (_EIGENVALUE_BIN_COUNT - 1)
        memberships = (-2 * (levels[:, None] - torch.arange(_EIGENVALUE_BIN_COUNT).to(levels)).square()).softmax(1)
        bin_means = rotated.square().mean(1) @ memberships / memberships.sum(0).clamp_min(1e-30)
        return rotated * (memberships @ bin_means.clamp_min(1e-30).log() / -2).exp()[:, None]
