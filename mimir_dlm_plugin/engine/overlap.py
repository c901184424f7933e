"""Runs the host's work while a GPU computes. No thread is used: it would hold the GIL when kernels must be launched."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

# Less than a batch of a large model takes, so that the next batch is queued in time.
_MAX_HOST_SECONDS = 0.1

type HostStep = Callable[[], bool]
"""Does a small piece of work. Returns False if there was none."""


@dataclass
class Pipeline:
    """The state that the scheduler and the executor share."""

    is_swapping: Callable[[], bool] = lambda: False
    run_host_step: HostStep = lambda: False


def is_asynchronous(device: torch.device) -> bool:
    return device.type == "cuda"


def run_while_busy(device: torch.device, run_host_step: HostStep) -> None:
    """Call `run_host_step` until the kernels that are now queued on `device` have finished."""
    if is_asynchronous(device):
        event, deadline = torch.cuda.current_stream(device).record_event(), time.monotonic() + _MAX_HOST_SECONDS
        while not event.query() and time.monotonic() < deadline and run_host_step():
            pass
