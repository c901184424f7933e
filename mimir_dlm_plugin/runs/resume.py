"""Restores an `Audit` from a finished run directory that mimir-dlm or MIMIR wrote."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.records import ModelDescription
from mimir_dlm_plugin.core.texts import Texts
from mimir_dlm_plugin.data.sampling import sample_texts
from mimir_dlm_plugin.data.sources import read_texts
from mimir_dlm_plugin.mimir_io import result_reader
from mimir_dlm_plugin.mimir_io.config import read_config
from mimir_dlm_plugin.results import schema
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.runs.audit import Audit
from mimir_dlm_plugin.runs.mimir_options import get_config_settings, get_config_specs
from mimir_dlm_plugin.runs.model_set import ModelSet, needs_reference
from mimir_dlm_plugin.runs.specs import import_spec, parse_specs
from mimir_dlm_plugin.runs.stored_run import may_match_format_1_rows
from mimir_dlm_plugin.settings import AuditSettings, ColumnSettings

# The settings that the results depend on. All others come from the current command, in particular
# --trust_remote_code, which an untrusted run directory must not enable.
_PERSISTED_SETTINGS = (
    "random_seed",
    "max_length",
    "score_on",
    "chat_template",
    "template_date",
    "revision",
    "tokenizer",
    "lora_base",
    "mask_token_id",
    "shift_logits",
    "block_size",
    "cache_dir",
    "no_controls",
    "no_model_check",
    "fdr",
)


def restore_audit(
    run_directory: Path,
    attacks: Sequence[Any],
    target: Any,
    references: Sequence[Any],
    overrides: dict[str, Any],
    command: str = "",
) -> Audit:
    """`target` and `references` replace the stored model locations, and `overrides` the stored settings."""
    config = read_config(run_directory / "config.json") if result_reader.is_mimir_directory(run_directory) else None
    specs = get_config_specs(config, list(map(import_spec, attacks))) if config else parse_specs(attacks)
    stored_settings = get_config_settings(config) if config else {}
    if (run_directory / schema.RUN_FILENAME).exists():
        run = Run.read(run_directory)
        stored_settings |= {name: run.settings[name] for name in _PERSISTED_SETTINGS} | {"dtype": run.target["dtype"]}
        stored_settings["max_texts"] = run.settings.get("max_texts")
        # The block size may have been inferred from the name of a reference that the new attacks do not use.
        stored_settings["block_size"] = run.target["block_size"]
        stored_settings["quantization"] = run.target.get("quantization") or run.settings.get("quantization", "none")
        if target is None:
            target = run.target["location"]
            stored_settings["revision"] = run.target.get("commit") or stored_settings["revision"]
            if "@" in (lora_base := run.target.get("lora_base") or ""):
                stored_settings["lora_base"] = lora_base
        reference_locations = [
            _format_location(description) for description in run.references.values() if description["location"]
        ]
        texts = _reload_texts(run_directory, run, config)
        # Every attack of a run in format 1 may have to run again.
        may_rescore = "tokenization" not in run.data and any(result.reference for result in run.attacks.values())
    elif config:
        target, reference_locations = target or config["base_model"], (config["ref_config"] or {}).get("models", [])
        texts, may_rescore = result_reader.read_saved_texts(run_directory, config), False
    else:
        raise AuditError(
            f"{run_directory} is not a finished run: it has neither {schema.RUN_FILENAME} nor MIMIR's config.json."
        )
    if target is None:
        raise AuditError(
            f"The run in {run_directory} audited a model object and has no model location. Pass --base_model."
        )
    if overrides.get("max_texts") not in (None, stored_settings.get("max_texts")):
        raise AuditError(f"--max_texts cannot change the texts of the run in {run_directory}. Start a new run.")
    settings = AuditSettings(**stored_settings | overrides)
    needs_references = settings.show_texts or not specs or any(needs_reference(spec.attack) for spec in specs)
    if may_rescore and not needs_references:
        reference_locations = [
            location for location in reference_locations if not location.startswith("/") or Path(location).exists()
        ]
        needs_references = True
    model_set = ModelSet(target, references or (reference_locations if needs_references else []), specs, settings)
    return Audit(model_set, texts, settings, command, config)


def _format_location(model: ModelDescription) -> str:
    revision = model.get("commit") or model["revision"]
    return f"{model['location']}:{revision}" if revision else str(model["location"])


def _reload_texts(run_directory: Path, run: Run, config: dict[str, Any] | None) -> Texts:
    source = run.data["source"]
    if (run_directory / result_reader.RAW_DATA_FILENAME).exists() or config:
        texts = result_reader.read_saved_texts(run_directory, config, run)
    elif source["kind"] == "files":
        texts = read_texts(source["files"], ColumnSettings(**source["columns"]))
    else:
        raise AuditError(
            f"The run in {run_directory} did not save its texts. Call audit() again with the same texts and `out`."
        )
    sample = sample_texts(texts, run.settings.get("max_texts"), run.settings["random_seed"])
    if sample.fingerprint != run.data["fingerprint"] and not may_match_format_1_rows(run, texts):
        raise AuditError(
            f"The texts have changed since the run in {run_directory}. Start a new run with `mimir-dlm run`."
        )
    return texts
