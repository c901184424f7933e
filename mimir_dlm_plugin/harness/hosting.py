"""Hosts MIMIR's run.py: its `main` loads the data, and its scoring and output functions are patched."""

import contextlib
import copy
import io
import sys
import tempfile
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mimir_dlm_plugin import registry
from mimir_dlm_plugin.core.errors import AuditError, summarize_exception
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER
from mimir_dlm_plugin.harness.experiment import Experiment, FinishedAudit
from mimir_dlm_plugin.harness.native_attacks import NativeAttacks
from mimir_dlm_plugin.mimir_io import datasets
from mimir_dlm_plugin.mimir_io.config import get_cache_directory
from mimir_dlm_plugin.models.model import prefix_model_errors
from mimir_dlm_plugin.runs.mimir_options import get_config_specs, uses_cached_neighbours
from mimir_dlm_plugin.runs.specs import split_spec
from mimir_dlm_plugin.utils.distributed import is_main_process


class _NoOpModule:
    """Replaces a module whose functions must have no effect."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None


class Host:
    def __init__(self, mimir: Any, experiment: Experiment, attacks: Sequence[Any]) -> None:
        self._mimir, self._experiment, self._config = mimir, experiment, experiment.config
        native_attacks = [name for name in attacks if isinstance(name, str) and self._requires_native_attack(name)]
        engine_attacks = [attack for attack in attacks if attack not in native_attacks]
        self._model_set = experiment.create_model_set(get_config_specs(self._config, engine_attacks))
        if native_attacks and not self._model_set.target.traits.causal:
            if mimir_only_attacks := [name for name in native_attacks if name not in registry.load_registry().attacks]:
                raise AuditError(
                    f"Only MIMIR has the attack {mimir_only_attacks[0]}, and MIMIR cannot score a masked model. Remove "
                    "the attack."
                )
            native_attacks, engine_attacks = [], list(attacks)
            self._model_set = experiment.create_model_set(get_config_specs(self._config, engine_attacks))
        self._native_attacks = NativeAttacks(mimir, native_attacks)
        self._with_neighbours = uses_cached_neighbours(self._config, engine_attacks)
        self._generate_data = mimir.generate_data
        self._data_by_side: dict[str, Any] = {}
        self._finished_audit: FinishedAudit | None = None
        self._stdout = sys.stdout

    def _requires_native_attack(self, attack: str) -> bool:
        name, options = split_spec(attack)
        if name in registry.load_registry().attacks:
            # Without options, `ne` uses MIMIR's neighbour generators and `dc_pdd` its token counts from C4.
            section = self._config["neighborhood_config"]
            generates_neighbours = name == "ne" and section is not None and not section["load_from_cache"]
            return not options and (generates_neighbours or name == "dc_pdd")
        try:
            self._mimir.get_attacker(name)
        except ValueError:
            return False
        return True

    def run(self) -> FinishedAudit:
        mimir = self._mimir
        patches: dict[str, Any] = {
            "generate_data": self._load_and_record_data,
            "generate_data_processed": self._return_untruncated_data,
            "get_mia_scores": self._score_sides,
            # `Audit.write` has already written every file when MIMIR calls these.
            "compute_metrics_from_scores": lambda *_, **__: {},
            "plot_utils": _NoOpModule(),
        }
        if not (self._native_attacks.names and is_main_process() and not self._experiment.settings.dry_run):
            self._native_attacks.names = []
            patches["LanguageModel"] = lambda *_, **__: types.SimpleNamespace(load=lambda: None)
        else:
            self._check_native_load_is_safe()
        # `mimir` is a private copy of the module, so nothing needs restoring.
        vars(mimir).update(patches)
        with tempfile.TemporaryDirectory() as staging_directory:
            mimir.config = mimir.ExperimentConfig.from_dict(
                self._build_mimir_config(Path(staging_directory)), drop_extra_fields=False
            )
            # MIMIR's messages name staging directories and GPUs that this run does not use.
            with contextlib.redirect_stdout(io.StringIO()):
                mimir.main(mimir.config)
        assert self._finished_audit is not None
        return self._finished_audit

    def _check_native_load_is_safe(self) -> None:
        """MIMIR's loader accepts pickles, and runs the remote code of any model named "olmo" or "stablelm"."""
        target = self._model_set.target
        with prefix_model_errors(target.name):
            target.hash_weights()
            is_trusted = self._experiment.settings.trust_remote_code
            if not is_trusted and any(word in target.name.lower() for word in ("olmo", "stablelm")):
                raise AuditError(
                    f"for {self._native_attacks.names[0]}, MIMIR would run the model's remote code. Pass "
                    "--trust_remote_code."
                )

    def _build_mimir_config(self, staging_directory: Path) -> dict[str, Any]:
        config, device = copy.deepcopy(self._config), str(self._model_set.target.weights_handle.device)
        config["env_config"] |= {
            "results": str(staging_directory / "results"),
            "tmp_results": str(staging_directory / "tmp"),
            "cache_dir": get_cache_directory(config) or str(staging_directory / "cache"),
            "data_source": datasets.get_data_source(config) or "",
            "device": device,
            "device_aux": self._experiment.settings.ref_device or device,
        }
        config |= {"blackbox_attacks": self._native_attacks.names, "ref_config": None, "recall_config": None}
        config["dataset_key"] = config["dataset_key"] or ("document" if config["dataset_member"] == "xsum" else "text")
        if "ne" not in self._native_attacks.names:
            config["neighborhood_config"] = None
        return config

    def _load_and_record_data(self, dataset: str, train: bool = True, **kwargs: Any) -> tuple[Any, Any]:
        side = MEMBER if train else NONMEMBER
        data: Any
        if self._config["load_from_hf"] and not self._config["pretokenized"]:
            # MIMIR loads hub data with a loading script, which current `datasets` releases reject.
            source = self._mimir.data_utils.Data(dataset, config=self._mimir.config)
            data = datasets.load_side(self._config, side).items
        else:
            try:
                source, data = self._generate_data(dataset, train=train, **kwargs)
            except Exception as error:
                # If `load_side` fails too, its error names the file, the row and the remedy.
                datasets.load_side(self._config, side)
                raise AuditError(
                    f"MIMIR could not load the {side} texts ({summarize_exception(error)}). Use `mimir-dlm run`."
                ) from error
        self._data_by_side[side] = data
        # `main` rejects member and non-member token arrays whose shapes differ.
        return source, data[:1, :1] if self._config["pretokenized"] else data

    def _return_untruncated_data(self, *_: Any, **__: Any) -> tuple[dict[str, Any], list[Any], int]:
        """Replaces `generate_data_processed`, which truncates the longer side to the length of the shorter."""
        return {side: list(data) for side, data in self._data_by_side.items()}, [], len(self._data_by_side[MEMBER])

    def _score_sides(
        self, _: Any, attackers: dict[str, Any], source: Any, **kwargs: Any
    ) -> tuple[dict[str, Any], list[Any]]:
        """Called for members, then for non-members. Both are scored in the first call, as pooled attacks need."""
        self._native_attacks.record_scoring_call(attackers, source, kwargs)
        if kwargs["is_train"]:
            texts = datasets.create_texts(self._config, self._data_by_side, self._with_neighbours)
            with contextlib.redirect_stdout(self._stdout):
                self._finished_audit = self._experiment.run(self._model_set, texts)
        elif self._native_attacks.names and self._finished_audit:
            audit, run, output_directory = self._finished_audit
            new_outputs = self._native_attacks.score(run, self._data_by_side)
            run.attacks |= {key: output.result for key, output in new_outputs.items()}
            audit.write(run, output_directory, new_outputs)
        return {}, []
