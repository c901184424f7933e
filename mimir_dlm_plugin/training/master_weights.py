"""The form of the weights during training: float32 where trainable, and sharded by FSDP2 over several processes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
lazy from torch.distributed.device_mesh import init_device_mesh
lazy from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from mimir_dlm_plugin.training.objective import Objective
from mimir_dlm_plugin.utils.distributed import get_distributed_context


@contextlib.contextmanager
def use_master_weights(objective: Objective, *, is_replicated: bool = False) -> Iterator[None]:
    """Half precision would round small updates to zero. Afterwards, rank 0 has whole weights of the original dtypes."""
    dtypes = {name: weight.dtype for name, weight in objective.named_parameters()}
    for weight in objective.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    if get_distributed_context().world_size > 1 and not is_replicated:
        _shard_weights(objective)
    yield
    restored = {weight: _restore_weight(weight, dtypes[name]) for name, weight in objective.named_parameters()}
    for module in objective.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, restored[weight])


def get_local_shard(tensor: Any) -> torch.Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def _shard_weights(objective: Objective) -> None:
    """Each packed layer is gathered when it runs, and the remaining weights for a whole step."""
    mesh = init_device_mesh(objective.model.weights_handle.device.type, (get_distributed_context().world_size,))
    policy = MixedPrecisionPolicy(objective.model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in (*(objective.packed_model.layers if objective.packed_model else ()), objective):
        # These are quantised, or already sharded with their layer.
        ignored = {weight for weight in module.parameters() if type(weight) is not nn.Parameter}
        sharded = fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=ignored)
        # An expert may get tokens in only some of the processes.
        sharded.set_reduce_scatter_unused_params(True, recurse=False)


def _restore_weight(weight: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    if not hasattr(weight, "full_tensor"):
        weight.data = weight.data.to(dtype)
        return weight
    device = "cpu" if get_distributed_context().rank == 0 else "meta"
    return nn.Parameter(weight.full_tensor().detach().to(device, dtype), weight.requires_grad)
