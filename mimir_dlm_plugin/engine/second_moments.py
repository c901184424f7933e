"""Computes the second moments of linear layers' inputs and output gradients. No weight gets a gradient."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mimir_dlm_plugin.derivatives import LinearLayer, SecondMoments
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.runner import Runner
from mimir_dlm_plugin.engine.windowing import Window
from mimir_dlm_plugin.models.linear_layers import get_layer_shape, iterate_linear_layers
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.packing.transfer import copy_to_device
from mimir_dlm_plugin.utils.out_of_memory import run_with_oom_retry

# A backward pass keeps the activations of several layers, so its batches are smaller than the engine's.
_MAX_BATCH_TOKENS = 4096


class MomentCollector:
    """Differentiates the sum of the log probabilities that some windows read, on a loaded model."""

    def __init__(self, model: Model, limits: BatchLimits) -> None:
        self._runner, self._head = Runner(model, limits), model.adapter.head(model.network)
        self._modules, self._vocabulary_size = dict(iterate_linear_layers(model.network)), model.encoder.size
        self._max_tokens = min(limits.max_tokens, _MAX_BATCH_TOKENS) if model.adapter.packs else 1
        self._limits = limits

    def list_layers(self, window: Window) -> list[LinearLayer]:
        """Return the linear layers that a pass calls, in the order of the calls."""
        names = []
        with _register_hooks(self._modules, lambda name, *_: names.append(name)):
            self._differentiate([window], None)
        shapes = {name: get_layer_shape(self._modules[name]) for name in names}
        return [
            LinearLayer(name, *shape, is_head=name == names[-1] and shape[0] >= self._vocabulary_size)
            for name, shape in shapes.items()
        ]

    def collect(
        self, windows: Sequence[Window], layers: Sequence[LinearLayer], max_block_width: int
    ) -> dict[str, SecondMoments]:
        def halve_batch() -> bool:
            self._max_tokens //= 2
            return self._max_tokens > 0

        return run_with_oom_retry(lambda: self._collect(windows, layers, max_block_width), halve_batch)

    def _collect(
        self, windows: Sequence[Window], layers: Sequence[LinearLayer], max_block_width: int
    ) -> dict[str, SecondMoments]:
        accumulators = {layer.name: _Accumulator(layer, max_block_width) for layer in layers}
        # The graph starts at the first of the layers: nothing before it is stored or differentiated.
        anchor = torch.zeros((), requires_grad=True, device="cpu")

        def watch_output(name: str, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
            # The hook releases the input, so that it does not outlive the layer's backward step.
            pending_inputs = [arguments[0].detach()]
            output = output + anchor
            output.register_hook(lambda gradient: accumulators[name].add(pending_inputs.pop(), gradient))
            return output

        with _register_hooks({name: self._modules[name] for name in accumulators}, watch_output):
            for batch in self._iterate_batches(windows):
                self._differentiate(batch, anchor)
        read_count = sum(len(window.rows) for window in windows)
        return {name: accumulator.finish(read_count) for name, accumulator in accumulators.items()}

    def _iterate_batches(self, windows: Sequence[Window]) -> Iterator[list[Window]]:
        batch: list[Window] = []
        token_count = 0
        for window in sorted(windows, key=lambda window: -len(window.sequence.tokens)):
            token_count += len(window.sequence.tokens)
            if batch and (token_count > self._max_tokens or len(batch) == self._limits.max_sequences):
                yield batch
                batch, token_count = [], len(window.sequence.tokens)
            batch.append(window)
        yield batch

    @torch.enable_grad()
    def _differentiate(self, windows: Sequence[Window], anchor: Tensor | None) -> None:
        # A shared prefix would add up the gradients of different texts.
        sequences = [replace(window.sequence, shared_prefix_length=0) for window in windows]
        states = self._runner.run_sequences(sequences, [window.rows for window in windows], [None] * len(windows))
        target_ids = copy_to_device(np.concatenate([window.target_ids for window in windows]), states.device)
        gradients: list[Tensor] = []
        # Logits exist for one chunk of rows at a time.
        for rows, ids in zip(
            *(x.split(self._limits.max_head_rows) for x in (states.detach(), target_ids)), strict=True
        ):
            logits = self._head(rows.requires_grad_()).float()
            loss = functional.cross_entropy(logits, ids.to(logits.device), reduction="sum")
            gradients += torch.autograd.grad(loss, rows)
        if anchor is not None and states.requires_grad:
            states.backward(torch.cat(gradients), inputs=[anchor])


class _Accumulator:
    def __init__(self, layer: LinearLayer, max_block_width: int) -> None:
        self._input_shape = _divide_into_blocks(layer.input_width, max_block_width)
        self._gradient_shape = _divide_into_blocks(layer.output_width, 1 if layer.is_head else max_block_width)
        self._sums: list[Any] = [0, 0, 0, 0]

    @torch.no_grad()
    def add(self, inputs: Tensor, gradients: Tensor) -> None:
        inputs, gradients = inputs.flatten(0, -2).float(), gradients.flatten(0, -2).float()
        weights = gradients.norm(dim=1, keepdim=True).to(inputs.device)
        self._sums[0] += _sum_outer_products(inputs * weights.sqrt(), self._input_shape)
        self._sums[1] += _sum_outer_products(gradients, self._gradient_shape)
        self._sums[2] += weights[:, 0] @ inputs
        self._sums[3] += weights.sum()

    def finish(self, read_count: int) -> SecondMoments:
        """The moments of a layer that does not affect the log probabilities are zero."""
        inputs, gradients, input_sum, total_weight = self._sums
        if total_weight == 0:
            return SecondMoments(*(torch.zeros(1, device="cpu") for _ in SecondMoments._fields))
        moments = (inputs / total_weight, gradients / read_count, input_sum / total_weight)
        return SecondMoments(*map(Tensor.cpu, moments))


def _divide_into_blocks(width: int, max_block_width: int) -> tuple[int, int]:
    """Return the number and the width of the widest equal blocks."""
    block_width = next(divisor for divisor in range(max_block_width, 0, -1) if width % divisor == 0)
    return width // block_width, block_width


def _sum_outer_products(rows: Tensor, shape: tuple[int, int]) -> Tensor:
    if shape[1] == 1:
        return rows.square().sum(0)[:, None, None]
    blocks = rows.unflatten(1, shape).transpose(0, 1)
    return blocks.mT @ blocks


@contextlib.contextmanager
def _register_hooks(modules: Mapping[str, nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(functools.partial(hook, name)))
        yield
