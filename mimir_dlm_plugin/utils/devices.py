"""Device selection and memory queries."""

import os

import psutil
import torch
lazy from accelerate.utils import has_offloaded_params

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.utils.distributed import is_distributed

_HOST_BUFFER_FRACTION = 1 / 8


def choose_device(requested_device: str | None, fallback: torch.device | None = None) -> torch.device:
    """Return `requested_device` if set, or else `fallback`, or else this process's GPU, or else the CPU."""
    # In a distributed run each process uses its assigned GPU, regardless of the index on the command line.
    if requested_device is None or (
        is_distributed() and requested_device.startswith("cuda") and torch.cuda.is_available()
    ):
        gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
        return fallback or gpu or torch.device("cpu")
    try:
        device = torch.device(requested_device)
    except RuntimeError as error:
        raise AuditError(f"The device must be cpu, cuda or cuda:N, not {requested_device!r}.") from error
    if not is_device_available(device):
        raise AuditError(f"This machine has no device {requested_device}. Omit the option, or pass cpu.")
    return choose_device(None) if device.type == "cuda" and device.index is None else device


def is_device_available(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return (
        accelerator is not None
        and accelerator.type == device.type
        and (device.index or 0) < torch.accelerator.device_count()
    )


def get_free_memory_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def get_host_buffer_bytes() -> int:
    """Return the size limit of one buffer of results in host memory. The host's processes divide it among them."""
    process_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return int(get_free_memory_bytes(torch.device("cpu")) * _HOST_BUFFER_FRACTION / process_count)


def get_execution_device(module: torch.nn.Module) -> torch.device:
    """Return the device that `module` computes on, even if Accelerate has offloaded its weights."""
    for submodule in module.modules():
        if has_offloaded_params(submodule):
            return torch.device(submodule._hf_hook.execution_device)  # type: ignore[union-attr, arg-type]
    return next(module.parameters()).device
