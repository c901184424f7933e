"""The state from which an interrupted fine-tune continues. Each process writes its own shard."""

import contextlib
import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
lazy from torch.distributed.tensor import DTensor

from mimir_dlm_plugin.core.errors import AuditError, summarize_exception
from mimir_dlm_plugin.training.master_weights import get_local_shard
from mimir_dlm_plugin.utils.distributed import get_distributed_context
from mimir_dlm_plugin.utils.files import replace_atomically

log = logging.getLogger("mimir_dlm")
CHECKPOINT_DIRECTORY_NAME = ".checkpoint"


class Checkpointer:
    """`compute_identity` returns a digest of everything that determines the result of the training."""

    def __init__(self, output_directory: Path, interval_minutes: float, compute_identity: Callable[[], str]) -> None:
        self._directory, self._compute_identity = output_directory / CHECKPOINT_DIRECTORY_NAME, compute_identity
        self._context, self._interval_seconds = get_distributed_context(), 60 * interval_minutes
        self._last_save_time = time.monotonic()

    def restore_state(self, schedule: Any, validation_state: dict[str, Any]) -> list[float]:
        """Load the weights, the optimizer and both arguments. Return this process's loss at each finished update."""
        update_counts = self._context.gather({int(path.stem) for path in self._list_files()})
        # A process that was killed while it saved has only the previous checkpoint. One that was added has none.
        update_count = max(set.intersection(*filter(None, update_counts)), default=0) if any(update_counts) else 0
        if not update_count:
            return []
        state = self._read_state(update_count) if all(update_counts) else {}
        if not all(self._context.gather(state.get("identity") == self._compute_identity())):
            raise AuditError(
                f"{self._directory} holds an interrupted fine-tune with another base model, texts, options or number "
                "of processes. Repeat that command to continue it, or delete that directory."
            )
        for index, weight in enumerate(_list_weights(schedule.optimizer)):
            get_local_shard(weight).copy_(state["weights"][index])
            moments = state["optimizer"]["state"].get(index, {})
            for name in moments.keys() - {"step"}:
                moments[name] = _shard_like(moments[name], weight)
        schedule.optimizer.load_state_dict(state["optimizer"])
        schedule.load_state_dict(state["schedule"])
        validation_state |= state.get("validation", {})
        log.info("Continuing the fine-tune after update %d.", update_count)
        return list(state["losses"])

    def save_if_due(self, schedule: Any, validation_state: dict[str, Any], losses: list[float]) -> None:
        """A checkpoint that cannot be written does not stop the training, and the previous one is kept."""
        if not any(self._context.gather(time.monotonic() - self._last_save_time >= self._interval_seconds)):
            return
        optimizer_state = schedule.optimizer.state_dict()
        optimizer_state["state"] = {
            index: {name: get_local_shard(tensor) for name, tensor in moments.items()}
            for index, moments in optimizer_state["state"].items()
        }
        state = {
            "identity": self._compute_identity(),
            "weights": list(map(get_local_shard, _list_weights(schedule.optimizer))),
            "optimizer": optimizer_state,
            "schedule": schedule.state_dict(),
            "losses": losses,
            "validation": validation_state,
        }
        path, is_saved = self._get_path(len(losses)), True
        try:
            with replace_atomically(path) as temporary_path:
                torch.save(state, temporary_path)
        except (AuditError, RuntimeError) as error:
            log.warning("Training continues without a new checkpoint (%s).", summarize_exception(error))
            is_saved = False
        for obsolete_path in set(self._list_files()) - {path} if all(self._context.gather(is_saved)) else {path}:
            obsolete_path.unlink(missing_ok=True)
        self._last_save_time = time.monotonic()

    def delete_files(self) -> None:
        shutil.rmtree(self._get_path(0).parent, ignore_errors=True)
        # This succeeds in the last process.
        with contextlib.suppress(OSError):
            self._directory.rmdir()

    def _read_state(self, update_count: int) -> dict[str, Any]:
        try:
            return dict(torch.load(self._get_path(update_count), "cpu", weights_only=True))
        except Exception as error:
            raise AuditError(
                f"{self._get_path(update_count)} is damaged ({summarize_exception(error)}). Delete "
                f"{self._directory} to train from the start."
            ) from error

    def _get_path(self, update_count: int) -> Path:
        return self._directory / f"rank-{self._context.rank}" / f"{update_count}.pt"

    def _list_files(self) -> list[Path]:
        return list(self._get_path(0).parent.glob("[0-9]*.pt"))


def _list_weights(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _shard_like(local_shard: torch.Tensor, weight: Any) -> torch.Tensor:
    if not hasattr(weight, "to_local"):
        return local_shard
    return DTensor.from_local(
        local_shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )
