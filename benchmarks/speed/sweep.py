"""Times a whole sweep, from reading its files to writing its report, against the forward passes inside it."""

import contextlib
import importlib
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file, save_file

import mimir_dlm_plugin as dlm
from benchmarks.common import MAX_LENGTH, get_or_train_target, read_corpus
from mimir_dlm_plugin.engine.head import Head
from mimir_dlm_plugin.engine.runner import Runner
from mimir_dlm_plugin.engine.second_moments import MomentCollector

CHECKPOINT_COUNT, SIDE_SIZE = 2, 5
# The layers and the head: for a batch, for a pair readout, and with the backward pass of `update`'s second moments.
PASS_METHODS = ((Runner, "_launch_batch"), (Head, "compute_exact_log_probs"), (MomentCollector, "_differentiate"))


def create_checkpoints(lora_directory, output_directory):
    """Scale one LoRA's update, as earlier steps of its training would have it."""
    for step in range(1, CHECKPOINT_COUNT + 1):
        path = shutil.copytree(lora_directory, output_directory / f"checkpoint-{step}") / "adapter_model.safetensors"
        scale, weights = step / CHECKPOINT_COUNT, load_file(path)
        save_file({name: weight * (scale if "lora_B" in name else 1) for name, weight in weights.items()}, path)


@contextlib.contextmanager
def record_seconds(seconds, name):
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    yield
    seconds[name, "wall"] += time.perf_counter() - wall_start
    seconds[name, "CPU"] += time.process_time() - cpu_start


def time_sweep(lora_directory=None):
    lora_directory = lora_directory or get_or_train_target("wikipedia", "sweep-lora", member_count=16, lora_rank=16)
    texts, seconds = read_corpus("uspto")[-2 * SIDE_SIZE :], Counter()
    # The libraries' imports are no part of a sweep. `commands` times them.
    for name in ("peft", "transformers.models.roberta.modeling_roberta", "mimir_dlm_plugin.runs.sweep"):
        importlib.import_module(name)
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        create_checkpoints(lora_directory, Path(directory, "lora"))
        for owner, name in PASS_METHODS:
            stack.enter_context(mock.patch.object(owner, name, record_seconds(seconds, "passes")(getattr(owner, name))))
        with record_seconds(seconds, "sweep"):
            options = {"out": Path(directory, "out"), "max_length": MAX_LENGTH, "quiet": True}
            dlm.sweep(Path(directory, "lora"), texts[::2], texts[1::2], **options)
    for clock in ("wall", "CPU"):
        total, passes = seconds["sweep", clock], seconds["passes", clock]
        title = f"`sweep` / its passes, {CHECKPOINT_COUNT} checkpoints, {len(texts)} texts, {clock} time"
        print(f"| {title} | {total:.3g} s | {passes:.3g} s | {total / passes:.3g}x |", flush=True)
