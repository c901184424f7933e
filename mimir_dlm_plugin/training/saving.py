"""Saves a fine-tune. The preconditions are checked before training starts."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.models.checkpoint import LORA_CONFIG, TRAINING_RECORD
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.training.checkpoints import CHECKPOINT_DIRECTORY_NAME
from mimir_dlm_plugin.utils.distributed import is_main_process
from mimir_dlm_plugin.utils.files import LOCK_FILENAME, check_writable, lock_directory, write_json
from mimir_dlm_plugin.utils.stored_formats import FINETUNE_FORMAT

# Inside the output directory, which may be a link or a mount point and so cannot be renamed onto.
_STAGING_DIRECTORY_NAME = ".partial"


def is_trained(directory: Path) -> bool:
    return (directory / TRAINING_RECORD).exists()


def lock_on_main_process(directory: Path) -> contextlib.AbstractContextManager[None]:
    """Refuse a second command for as long as this one trains into `directory`."""
    return lock_directory(directory, wait=False) if is_main_process() else contextlib.nullcontext()


def check_directory_empty(output_directory: Path) -> None:
    check_writable(output_directory)
    if output_directory.exists() and any(
        path.name not in (_STAGING_DIRECTORY_NAME, CHECKPOINT_DIRECTORY_NAME, LOCK_FILENAME)
        for path in output_directory.iterdir()
    ):
        raise AuditError(
            f"{output_directory} is not empty, and a model is never overwritten. Remove it or pass another --out."
        )


def check_disk_space(output_directory: Path, network: Any) -> None:
    required_bytes = sum(weight.nbytes for weight in network.parameters() if weight.requires_grad)
    free_bytes = shutil.disk_usage(
        next(path for path in (output_directory.absolute(), *output_directory.absolute().parents) if path.exists())
    ).free
    if required_bytes > free_bytes:
        raise AuditError(
            f"The model will take {required_bytes / 1e9:.1f} GB, and {output_directory} has "
            f"{free_bytes / 1e9:.1f} GB free."
        )


def save_model(model: Model, lora_wrapper: Any, record: dict[str, Any], output_directory: Path) -> None:
    staging_directory = output_directory / _STAGING_DIRECTORY_NAME
    try:
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        if lora_wrapper is None:
            model.adapter.save(model.trainable_network, staging_directory)
            config = {key: value for key, value in model.adapter.config.items() if key != "torch_dtype"}
            write_json(staging_directory / "config.json", config | {"dtype": model.dtype_name}, indent=2)
        else:
            config = lora_wrapper.peft_config["default"]
            config.base_model_name_or_path, config.revision = model.location, model.commit
            lora_wrapper.save_pretrained(staging_directory, save_embedding_layers=False)
        model.encoder.tokenizer.save_pretrained(staging_directory)
        FINETUNE_FORMAT.write(staging_directory, record)
        # Move the files that mark a complete checkpoint last.
        for path in sorted(
            staging_directory.iterdir(), key=lambda path: path.name in ("config.json", LORA_CONFIG, TRAINING_RECORD)
        ):
            path.rename(output_directory / path.name)
        staging_directory.rmdir()
    except (OSError, SafetensorError) as error:
        raise AuditError(
            f"Could not save the model in {output_directory}: {error}. What was written is in {staging_directory}."
        ) from error
