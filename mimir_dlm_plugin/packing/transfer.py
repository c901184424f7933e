"""Copies between NumPy arrays and tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mimir_dlm_plugin.core.types import Array


def copy_to_device(array: Array, device: torch.device) -> Tensor:
    """A copy from pinned memory does not wait for the kernels that are queued on a GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class HostCopy:
    """Queues a copy to the host. Waiting for it does not wait for kernels that are queued later, as `cpu()` would."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._event = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait_for_tensor(self) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
        return self._tensor


def convert_to_array(values: Any) -> Array:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.is_floating_point() else values).detach().cpu().numpy()
