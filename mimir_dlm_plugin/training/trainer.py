"""Fine-tuning with the masked-diffusion objective (or next-token loss, for a left-to-right model)."""

import functools
import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
lazy from transformers import get_scheduler

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import Record, compute_digest
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.model_check import check_model
from mimir_dlm_plugin.models import lora
from mimir_dlm_plugin.models.loader import ModelLoader
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.models.weight_sample import sample_weights, serialize_sample
from mimir_dlm_plugin.settings import ModelSettings, TrainingSettings
from mimir_dlm_plugin.settings.defences import DefenceSettings
from mimir_dlm_plugin.training.checkpoints import Checkpointer
from mimir_dlm_plugin.training.early_stopping import EarlyStopping
from mimir_dlm_plugin.training.examples import TrainingData
from mimir_dlm_plugin.training.master_weights import use_master_weights
from mimir_dlm_plugin.training.objective import Objective
from mimir_dlm_plugin.training.privacy import PrivacyPlan, PrivateUpdates, plan_privacy
from mimir_dlm_plugin.training.saving import check_disk_space, save_model
from mimir_dlm_plugin.training.tokens import describe_training_tokens
from mimir_dlm_plugin.training.updates import ShuffledUpdates, Updates
from mimir_dlm_plugin.utils.devices import choose_device
from mimir_dlm_plugin.utils.distributed import get_distributed_context
from mimir_dlm_plugin.utils.out_of_memory import is_out_of_memory_error
from mimir_dlm_plugin.utils.progress import create_progress_bar

log = logging.getLogger("mimir_dlm")
_NO_DEFENCES = DefenceSettings()
_EVALUATIONS_PER_EPOCH = 4


def open_base_model(base_model: str, settings: ModelSettings, recipe: TrainingSettings) -> Model:
    get_distributed_context()
    if settings.device_map is not None:
        raise AuditError("Training does not take --device_map. Use `accelerate launch` for several GPUs.")
    if settings.quantization == "int8" or (settings.quantization not in ("auto", "none") and not recipe.lora_rank):
        raise AuditError(
            f"Training with --quantization {settings.quantization} is not possible. QLoRA needs a 4-bit value, such "
            "as nf4_double, and --lora_rank above 0."
        )
    loader = ModelLoader(settings, choose_device(settings.device), is_for_training=True)
    model = loader.open(base_model, settings.revision)
    if model.traits.random_token_count or model.traits.canvas_length:
        raise AuditError(
            f"finetune and shadow do not implement the training objective of the {model.adapter.name} family. "
            f"Fine-tune {base_model} with another trainer, such as TRL, and audit the result."
        )
    if model.quantization and not recipe.lora_rank:
        raise AuditError(f"{base_model} is quantised ({model.quantization}), so --lora_rank must be above 0.")
    if model.dtype == torch.float16:
        raise AuditError("Gradients underflow in float16. Train with --dtype bfloat16 or float32.")
    if model.base is not None:
        raise AuditError(f"{base_model} is a LoRA. Fine-tune its base, or merge the two first.")
    return model


def train_model(
    model: Model,
    records: Sequence[Record],
    output_directory: Path,
    settings: ModelSettings,
    recipe: TrainingSettings,
    notes: dict[str, Any] | None = None,
    defences: DefenceSettings = _NO_DEFENCES,
) -> None:
    """Train `model` in place and save it. `notes` are added to finetune.json."""
    data = TrainingData(records, model, settings, defences)
    privacy = plan_privacy(len(data.examples_by_record), recipe, defences)
    if privacy:
        log.info(
            "DP-SGD at epsilon %(epsilon)g and delta %(delta).2g: %(updates)d updates, sampling rate "
            "%(sampling_rate).3g, noise multiplier %(noise_multiplier).3g.",
            privacy,
        )
    defence_options = {} if defences == _NO_DEFENCES else {"defences": asdict(defences)}

    def compute_identity() -> str:
        options = [recipe.describe() | defence_options, get_distributed_context().world_size]
        options += [settings.random_seed, model.quantization]
        examples = data.examples + data.validation_examples
        positions = (f"{example.seed:x} {example.positions.tobytes().hex()}" for example in examples)
        return compute_digest(itertools.chain([model.fingerprint, repr(options)], positions))

    lora_wrapper = None
    checkpointer = Checkpointer(output_directory, recipe.checkpoint_minutes, functools.cache(compute_identity))
    try:
        if not settings.no_model_check:
            check_model(
                model,
                (document.tokens for document in data.examples),
                BatchLimits.for_device(model.weights_handle.device),
            )
        base_weights = serialize_sample(sample_weights(model.trainable_network))
        if recipe.lora_rank:
            alpha = recipe.lora_alpha or 2 * recipe.lora_rank
            with torch.random.fork_rng():
                torch.manual_seed(settings.random_seed)
                lora_wrapper = lora.attach_new_lora(model.trainable_network, model.adapter, recipe.lora_rank, alpha)
        check_disk_space(output_directory, model.trainable_network)
        is_checkpointed = recipe.gradient_checkpointing
        is_on_gpu = model.weights_handle.device.type != "cpu"
        objective = Objective(model, gradient_checkpointing=is_on_gpu if is_checkpointed is None else is_checkpointed)
        with use_master_weights(objective, is_replicated=privacy is not None):
            losses, validation = _run_training_loop(objective, data, settings, recipe, defences, privacy, checkpointer)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory_error(error):
            raise
        raise AuditError(
            "Training ran out of memory. Lower --batch_size and raise --accumulate, or use --lora_rank, --dtype "
            "bfloat16 or more GPUs."
        ) from error
    hints = model.adapter.hints
    record = {
        "base_model": model.location,
        "hints": {
            "mask_token_id": hints.mask_token_id,
            "shift_logits": hints.shift_logits,
            "block_size": model.traits.block_size,
        },
        "quantization": model.quantization or "none",
        "recipe": recipe.describe() | {"processes": get_distributed_context().world_size},
        "random_seed": settings.random_seed,
        "max_length": settings.max_length,
        **describe_training_tokens(data.corpus),
        "texts": len(data.examples_by_record),
        "base_weights": base_weights,
        **defence_options,
        **({"validation": validation} if validation else {}),
    }
    if privacy:
        # This file is distributed with the model, so it has no statistic of the training records but their number.
        record["privacy"] = privacy
    else:
        record |= {"cut": data.corpus.truncated_records, "left_out": data.excluded_records, "loss_per_epoch": losses}
        record |= notes or {}
    if get_distributed_context().rank == 0:
        save_model(model, lora_wrapper, record, output_directory)
    get_distributed_context().gather(None)
    checkpointer.delete_files()


def _create_optimizer(objective: Objective, recipe: TrainingSettings) -> torch.optim.Optimizer:
    weights = [weight for weight in objective.parameters() if weight.requires_grad]
    groups = [
        {"params": group, "weight_decay": recipe.weight_decay if is_matrix else 0.0}
        for is_matrix in (True, False)
        if (group := [weight for weight in weights if (weight.dim() > 1) == is_matrix])
    ]
    return torch.optim.AdamW(groups, recipe.learning_rate, fused=True)


def _run_training_loop(
    objective: Objective,
    data: TrainingData,
    settings: ModelSettings,
    recipe: TrainingSettings,
    defences: DefenceSettings,
    privacy: PrivacyPlan | None,
    checkpointer: Checkpointer,
) -> tuple[list[float], dict[str, Any] | None]:
    """Return the mean loss of each epoch, and the result of early stopping if there are validation examples."""
    optimizer = _create_optimizer(objective, recipe)
    updates: Updates = (
        PrivateUpdates(objective, optimizer, data.examples_by_record, recipe, privacy, defences.goldfish)
        if privacy
        else ShuffledUpdates(objective, optimizer, data.examples, recipe, settings.random_seed, defences.goldfish)
    )
    update_count = recipe.epochs * updates.count_per_epoch
    schedule_name = "linear" if recipe.schedule == "linear" else "constant_with_warmup"
    # A short run would end before its warm-up did.
    schedule = get_scheduler(schedule_name, optimizer, min(recipe.warmup_steps, update_count // 10), update_count)
    stopping = EarlyStopping(objective, data.validation_examples, recipe, defences.early_stopping_rounds)
    eval_steps = defences.eval_steps or math.ceil(updates.count_per_epoch / _EVALUATIONS_PER_EPOCH)
    losses = checkpointer.restore_state(schedule, stopping.state)
    with create_progress_bar("Fine-tuning", update_count - len(losses), "step", silent=settings.quiet) as bar:
        while len(losses) < update_count and not stopping.should_stop:
            losses.append(updates.apply(len(losses)))
            schedule.step()
            if data.validation_examples and (len(losses) % eval_steps == 0 or len(losses) == update_count):
                stopping.evaluate(len(losses))
            checkpointer.save_if_due(schedule, stopping.state, losses)
            bar.set_postfix(loss=f"{np.mean(losses[-updates.count_per_epoch :]):.3f}", refresh=False)
            bar.update()
    mean_losses = np.mean(get_distributed_context().gather(losses), axis=0)
    epoch_losses = itertools.batched(mean_losses, updates.count_per_epoch, strict=False)
    validation = stopping.restore_best_weights() if data.validation_examples else None
    return [float(np.mean(values)) for values in epoch_losses], validation
