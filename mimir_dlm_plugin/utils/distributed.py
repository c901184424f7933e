"""Communication between the processes that `accelerate launch` or `torchrun` started."""

import contextlib
import datetime
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

lazy import torch.distributed
lazy from accelerate import PartialState

from mimir_dlm_plugin.core.errors import AuditError, summarize_exception

# A process may finish long before another. A failed process is detected by its closed connection.
_COLLECTIVE_TIMEOUT = datetime.timedelta(days=7)


def is_main_process() -> bool:
    """Return whether this process writes results. A scheduler may set RANK for a non-distributed process too."""
    return not is_distributed() or int(os.environ.get("RANK", "0")) == 0


def is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


class _PeerError(AuditError):
    """The failure of another process. Every process has received it, or has lost its connection."""


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1
    group: Any = None

    def gather[T](self, local_value: T) -> list[T]:
        """Return the `local_value` of every process, in rank order, on every process."""
        if self.world_size == 1:
            return [local_value]
        values: list[Any] = [None] * self.world_size
        try:
            torch.distributed.all_gather_object(values, local_value, group=self.group)
        except RuntimeError as error:
            raise _PeerError(
                f"Another process of this run died ({summarize_exception(error)}). Completed queries are cached: "
                "run the same command again."
            ) from error
        if not isinstance(local_value, _PeerError):
            for value in values:
                if isinstance(value, _PeerError):
                    raise value
        return values

    @contextlib.contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """If the block raises in one process, raise in all, so that none waits for a process that is still alive.

        The error takes the place of this process's value in whichever `gather` the others reach next.
        """
        try:
            yield
        except _PeerError:
            raise
        except Exception as error:
            self.gather(_PeerError(f"Process {self.rank} failed: {summarize_exception(error)}"))
            raise
        self.gather(None)


@functools.cache
def get_distributed_context() -> DistributedContext:
    """Initialize the process group if the run is distributed, and make this process's GPU the current device."""
    if not is_distributed():
        return DistributedContext()
    state = PartialState(cpu=not torch.cuda.is_available())
    # Use Gloo even on GPUs: it raises an error when a peer exits, whereas NCCL blocks.
    group = torch.distributed.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
    return DistributedContext(state.process_index, state.num_processes, group)
