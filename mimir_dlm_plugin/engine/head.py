"""Evaluates a model's head on a few rows at a time. It stays usable after the other weights are released."""

import contextlib
import threading
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional
lazy from accelerate.utils import align_module_device

from mimir_dlm_plugin.core.readout import at_tokens
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.models.inference_copy import create_inference_copy
from mimir_dlm_plugin.packing import OutputHead

# This many rows of the output matrix fit a CPU's cache.
_TILE_SIZE = 2048
_precision_lock = threading.RLock()


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """TF32's 10-bit mantissa would distort a comparison over the vocabulary. The setting is process-wide."""
    backend = torch.backends.cuda.matmul
    with _precision_lock:
        previous_precision, backend.fp32_precision = backend.fp32_precision, "ieee"
        try:
            yield
        finally:
            backend.fp32_precision = previous_precision


class Head:
    def __init__(self, module: nn.Module, device: torch.device, limits: BatchLimits) -> None:
        self.limits, self._device = limits, device
        self._module = module if isinstance(module, OutputHead) else OutputHead(nn.Identity(), module)
        self._weight: Tensor | None = None
        self._bias: Tensor | None = None
        if type(projection := self._module.projection) is nn.Linear:
            with align_module_device(projection):
                self._weight = projection.weight[: self._module.vocabulary_size]
                self._bias = None if projection.bias is None else projection.bias[: self._module.vocabulary_size]
        self._buffer = torch.empty(0, 0, device="cpu")

    def get_output_matrices(self) -> list[Tensor]:
        """Return the (vocabulary, width) output matrix, followed by the second factor of any LoRA on it.

        Return no matrix if the logits are soft-capped, since they are then not a linear function of it.
        """
        if self._module.soft_cap:
            return []
        linears = [module for module in self._module.projection.modules() if isinstance(module, nn.Linear)]
        vocabulary_size = max((linear.out_features for linear in linears), default=0)
        matrices = []
        for linear in linears:
            with align_module_device(linear):
                matrices += [linear.weight.detach()] if linear.out_features == vocabulary_size else []
        return matrices

    def iterate_log_probs(self, rows: Tensor) -> Iterator[Tensor]:
        """Yield float32 log probabilities for `rows` in chunks. Exhaust one iterator before creating the next."""
        for chunk in rows.tensor_split(-(-len(rows) // self.limits.max_head_rows)):
            uses_module_forward = self._weight is None or torch.is_grad_enabled()
            logits = (
                self._module(chunk.to(self._device)) if uses_module_forward else self._compute_logits(chunk, rows.dtype)
            )
            for logit_rows in logits.split(self.limits.max_readout_rows):
                yield logit_rows.log_softmax(-1, dtype=torch.float32)

    def iterate_token_log_probs(self, rows: Tensor, target_ids: Tensor) -> Iterator[Tensor]:
        """Yield the log probability of each row's target token, in chunks. On a CPU the logits are not stored."""
        if self._weight is None or not self._weight.is_cpu:
            for log_probs in self.iterate_log_probs(rows):
                yield at_tokens(log_probs, target_ids[: len(log_probs)].to(log_probs.device))
                target_ids = target_ids[len(log_probs) :]
            return
        chunk_count = -(-len(rows) // self.limits.max_head_rows)
        for chunk, ids in zip(rows.tensor_split(chunk_count), target_ids.cpu().tensor_split(chunk_count), strict=True):
            statistics, chunk = [], self._transform(chunk)
            for _, logits in self._iterate_tiles(chunk, rows.dtype):
                logits = self._module.apply_soft_cap(logits).float()
                target_logits = at_tokens(logits, (ids % _TILE_SIZE).clamp_max(logits.shape[1] - 1))
                maxima = logits.amax(1).clamp_min(torch.finfo(torch.float32).min)
                statistics.append((target_logits, maxima, logits.sub_(maxima[:, None]).exp_().sum(1)))
            target_logits, maxima, sums = (torch.stack(columns, dim=1) for columns in zip(*statistics, strict=True))
            maximum = maxima.amax(1)
            normalizers = (sums * (maxima - maximum[:, None]).exp()).sum(1).log()
            yield at_tokens(target_logits, ids // _TILE_SIZE) - maximum - normalizers

    @torch.no_grad()
    def compute_exact_log_probs(self, rows: Tensor) -> Tensor:
        """The logits are not rounded to half precision. The next call may overwrite the result."""
        if self._weight is None:
            transformed = self._module.transform(rows.to(self._device)).float()
            logits = self._float32_projection(transformed)[..., : self._module.vocabulary_size].float()
            logits = self._module.apply_soft_cap(logits)
        else:
            logits = self._compute_logits(rows, torch.float32)
        # In place on a CPU, where paging in new memory costs more than the arithmetic.
        return torch.log_softmax(logits, -1, out=logits if logits.is_cpu and logits.is_contiguous() else None)

    @cached_property
    def _float32_projection(self) -> nn.Module:
        return create_inference_copy(self._module.projection).float()

    def _compute_logits(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return self._module.apply_soft_cap(self._project(rows, dtype))

    def _project(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        weight, bias = self._weight, self._bias
        assert weight is not None
        rows = self._transform(rows)
        if rows.is_cuda and dtype == torch.float32 != weight.dtype:
            logits = torch.mm(rows.to(weight.dtype), weight.T, out_dtype=dtype)
            return logits if bias is None else logits.add_(bias)
        if not (rows.is_cpu and dtype == torch.float32):
            return functional.linear(rows.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype))
        if len(self._buffer) < len(rows):
            self._buffer = torch.empty(len(rows), len(weight), dtype=dtype, device="cpu")
        logits = self._buffer[: len(rows)]
        for tile, tile_logits in self._iterate_tiles(rows, dtype):
            logits[:, tile] = tile_logits
        return logits

    def _transform(self, rows: Tensor) -> Tensor:
        assert self._weight is not None
        return self._module.transform(rows.to(self._device)).to(self._weight.device)

    def _iterate_tiles(self, rows: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Yield ranges of the vocabulary and their logits, which are not soft-capped."""
        assert self._weight is not None
        rows = rows.to(dtype)
        for start in range(0, len(self._weight), _TILE_SIZE):
            tile = slice(start, start + _TILE_SIZE)
            bias = None if self._bias is None else self._bias[tile].to(dtype)
            yield tile, functional.linear(rows, self._weight[tile].to(dtype), bias)
