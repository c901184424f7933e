"""Connects an audit of the model in training to transformers' `Trainer`, and so to TRL's trainers."""

import contextlib
import inspect
import logging
import math
import os
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mimir_dlm_plugin.api import Attacks, PathLike, ensure_list
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.query import TARGET
from mimir_dlm_plugin.data.sources import Source
from mimir_dlm_plugin.notebook.results import Run, SweepSummary, convert_run, convert_sweep
from mimir_dlm_plugin.results.summary import Summary
from mimir_dlm_plugin.results.verdict import LEAK
from mimir_dlm_plugin.runs.training_audit import UNSUPPORTED_OPTIONS, TrainingAudit, TrainingProgress
from mimir_dlm_plugin.settings import AuditSettings, ColumnSettings
from mimir_dlm_plugin.settings.signatures import declare_options
from mimir_dlm_plugin.utils.distributed import get_distributed_context, is_main_process

log = logging.getLogger("mimir_dlm")
_METRIC_PREFIX = "eval_audit_"


class AuditCallback(TrainerCallback):
    """Audits the model at each evaluation, or at each checkpoint if there is none, and after the last step.

    The arguments are those of `audit`. Without `ref_model`, the reference is a LoRA's base, or else the weights at the
    start of training. `out` defaults to the trainer's `output_dir` with the suffix `-audit`. With `fail_above`,
    training stops once a metric is shown to be above its limit, unless `stop_at_gate` is False.
    """

    @declare_options(AuditSettings, ColumnSettings, omit=UNSUPPORTED_OPTIONS)
    def __init__(
        self,
        members: Source,
        nonmembers: Source,
        *,
        ref_model: Any = None,
        attacks: Attacks = (),
        out: PathLike | None = None,
        stop_at_gate: bool = True,
        **options: Any,
    ) -> None:
        with _preserve_random_states():
            self._audit = TrainingAudit(members, nonmembers, ensure_list(ref_model), ensure_list(attacks), options)
        self._output_directory = None if out is None else Path(out).expanduser().resolve()
        self._stop_at_gate, self._is_training = stop_at_gate, False
        self._error: Exception | None = None
        self.stop_reason: str | None = None
        """Which gate was shown to be exceeded, which stopped training. None does not mean that the gates passed."""
        self.summary: SweepSummary | None = None
        """After training, the results of all steps and the selected checkpoint."""

    @property
    def runs(self) -> dict[int, Run]:
        """The audit of each step, including the steps before a resumed checkpoint."""
        return {step: convert_run(run) for step, run in self._audit.runs.items()}

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        _validate_trainer(_find_trainer(args))

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        trainer = _find_trainer(args)
        _validate_trainer(trainer)
        if state.is_hyper_param_search:
            raise AuditError("AuditCallback does not support hyperparameter_search: its trials would share `out`.")
        self.stop_reason = self.summary = self._error = None
        training_directory = Path(str(args.output_dir)).resolve()
        output_directory = self._output_directory or Path(f"{training_directory}-audit")
        if args.push_to_hub and output_directory.is_relative_to(training_directory):
            raise AuditError(
                f"out={output_directory} is inside output_dir, so push_to_hub=True would publish the membership scores."
            )
        progress = TrainingProgress(
            training_directory, state.global_step, state.max_steps, _get_audit_interval(args, state)
        )
        # A multimodal model's processor wraps the tokenizer.
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        with _isolate(trainer):
            self._audit.start(trainer.model, tokenizer, output_directory, progress, can_stop=self._stop_at_gate)
        self._is_training = True

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **event: Any) -> None:
        if not self._is_training:
            return
        self._audit_step(args, state.global_step, control)
        if state.global_step in self.runs:
            event["metrics"].update(_collect_metrics(self.runs[state.global_step].summary()))
        elif name := args.metric_for_best_model:
            # The audit failed. The trainer would not reach the checkpoint without this metric.
            event["metrics"].setdefault(f"eval_{name.removeprefix('eval_')}", math.nan)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._is_training and args.eval_strategy == "no":
            self._audit_step(args, state.global_step, control)
            control.should_save = False

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # With load_best_model_at_end, the model in memory is that of an earlier step.
        is_best_loaded = args.load_best_model_at_end and state.best_model_checkpoint is not None
        if not is_best_loaded:
            self._audit_step(args, state.global_step, TrainerControl())
        self._is_training = False
        if self.runs:
            with _isolate(_find_trainer(args)):
                self.summary = convert_sweep(self._audit.finish())
        if self._error is not None:
            raise self._error

    def _audit_step(self, args: TrainingArguments, step: int, control: TrainerControl) -> None:
        """A step is audited once, although the trainer evaluates it for each of its data sets."""
        if step in self.runs or self._error is not None:
            return
        trainer = _find_trainer(args)
        try:
            with _isolate(trainer):
                stop_reason = self._audit.audit_step(step)
        except Exception as error:
            log.error("The audit of step %d failed, so training stops after a checkpoint: %s", step, error)
            self._error, control.should_save, control.should_training_stop = error, True, True
            return
        should_log = control.should_log
        # TRL's override would add its pending training metrics to this entry, and omit them from the next one.
        Trainer.log(trainer, _collect_metrics(self.runs[step].summary()))
        control.should_log = should_log
        if stop_reason is not None:
            self.stop_reason, control.should_training_stop = stop_reason, True
            if is_main_process():
                log.warning("Training stops at step %d. %s", step, stop_reason)


def _collect_metrics(summary: Summary) -> dict[str, float]:
    """The names have only letters, digits and underscores, which every experiment tracker accepts."""
    strongest = summary.primary_attack
    metrics = {
        "auc": strongest.auc.value,
        "auc_low": strongest.auc.low,
        "auc_high": strongest.auc.high,
        "tpr_at_1pct": max(attack.tpr[0.01].value for attack in summary.target_dependent_attacks or [strongest]),
        "leak": summary.verdict.kind == LEAK,
    }
    metrics |= {f"auc_{attack.key}": attack.auc.value for attack in summary.tested_attacks}
    if TARGET in summary.held_out_loss:
        metrics["held_out_loss"] = summary.held_out_loss[TARGET].value
    if summary.epsilon is not None:
        metrics["epsilon"] = summary.epsilon
    if summary.gates:
        metrics["gates_passed"] = all(gate.passed for gate in summary.gates)
    return {_METRIC_PREFIX + re.sub(r"\W", "_", name): float(value) for name, value in metrics.items()}


def _find_trainer(args: TrainingArguments) -> Trainer:
    """Return the trainer that is calling. transformers gives a callback neither it nor another way to log."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer) and trainer.args is args:
            return trainer
    raise AuditError("AuditCallback must be called by a transformers Trainer. In another loop, call `audit`.")


def _validate_trainer(trainer: Trainer) -> None:
    """The audit's processes run different numbers of forward passes, so a pass must involve no other process."""
    is_enabled_by_name = {
        "FSDP": trainer.is_fsdp_enabled or trainer.args.fsdp,
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "a model that is sharded at load time": trainer.is_distributed_loading_by_transformers,
        "tensor, context or sequence parallelism": (
            trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1
        ),
        "XLA devices": trainer.args.device.type == "xla",
    }
    if name := next((name for name, is_enabled in is_enabled_by_name.items() if is_enabled), None):
        raise AuditError(
            f"AuditCallback does not support {name}: it needs the whole model in each process. Remove the callback, "
            f"and after training run `mimir-dlm sweep --target_model {trainer.args.output_dir}`."
        )
    if trainer.args.world_size != (world_size := int(os.environ.get("WORLD_SIZE", "1"))):
        raise AuditError(
            f"The trainer has world_size={trainer.args.world_size}, but the environment has WORLD_SIZE={world_size}. "
            "Launch with torchrun or accelerate; without GPUs, also pass use_cpu=True."
        )


def _get_audit_interval(args: TrainingArguments, state: TrainerState) -> int:
    """Return the expected number of steps between two audits."""
    has_evaluation = args.eval_strategy != "no"
    strategy = args.eval_strategy if has_evaluation else args.save_strategy
    if strategy == "steps":
        return (state.eval_steps if has_evaluation else state.save_steps) or state.max_steps
    return math.ceil(state.max_steps / state.num_train_epochs) if strategy == "epoch" else state.max_steps


@contextlib.contextmanager
def _isolate(trainer: Trainer) -> Iterator[None]:
    """Keep the block from affecting training's random numbers, and raise its errors in every process."""
    devices = {parameter.device for parameter in trainer.model.parameters()}
    with _preserve_random_states(devices), get_distributed_context().propagate_errors():
        yield


@contextlib.contextmanager
def _preserve_random_states(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Built-in attacks use no global generator, but a plugin, or the loading of a reference, may."""
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(accelerators):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
