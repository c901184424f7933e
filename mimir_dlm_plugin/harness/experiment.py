"""An audit from a MIMIR config, whether or not MIMIR's run.py is hosted."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mimir_dlm_plugin.core.errors import AuditError, OutputDirectoryConflictError
from mimir_dlm_plugin.core.texts import Texts, compute_digest
from mimir_dlm_plugin.mimir_io.config import Config, get_results_directory
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.runs.audit import Audit
from mimir_dlm_plugin.runs.mimir_options import get_config_settings
from mimir_dlm_plugin.runs.model_set import ModelSet, needs_reference
from mimir_dlm_plugin.runs.specs import Spec
from mimir_dlm_plugin.settings import AuditSettings
from mimir_dlm_plugin.utils.files import sanitize_filename

log = logging.getLogger("mimir_dlm")


class FinishedAudit(NamedTuple):
    audit: Audit
    run: Run
    output_directory: Path


class Experiment:
    def __init__(
        self,
        config: Config,
        extra_references: Sequence[str],
        options: Mapping[str, Any],
        output_directory: Path | None,
        command: str,
    ) -> None:
        """`extra_references` and `options` come from flags, and add to or override the config."""
        self._extra_references, self._output_directory, self._command = extra_references, output_directory, command
        self._references = list(dict.fromkeys([*(config["ref_config"] or {}).get("models", []), *extra_references]))
        self.config: Config = config | ({"ref_config": {"models": self._references}} if extra_references else {})
        self.settings = AuditSettings(**{**get_config_settings(config), **options})
        if self.settings.max_texts:
            raise AuditError("A config selects its texts with n_samples. Set that instead of --max_texts.")

    def select_references(self, specs: Sequence[Spec]) -> list[str]:
        """As in MIMIR, the config's reference models are opened only if an attack uses one."""
        uses_reference = not specs or any(needs_reference(spec.attack) for spec in specs)
        return self._references if uses_reference else list(dict.fromkeys(self._extra_references))

    def create_model_set(self, specs: Sequence[Spec]) -> ModelSet:
        return ModelSet(self.config["base_model"], self.select_references(specs), specs, self.settings)

    def run(self, model_set: ModelSet, texts: Texts) -> FinishedAudit:
        audit = Audit(model_set, texts, self.settings, self._command, self.config)
        directory = self._output_directory or get_results_directory(self.config)
        try:
            return FinishedAudit(audit, audit.run(directory), directory)
        except OutputDirectoryConflictError as conflict:
            if self._output_directory:
                raise
            # MIMIR would skip this run, so a loop over revisions or seeds would keep only its first.
            directory = get_results_directory(self.config, self._compute_directory_suffix(model_set, texts))
            log.warning("%s This run goes to %s.", conflict.cause, directory)
            return FinishedAudit(audit, audit.run(directory), directory)

    def _compute_directory_suffix(self, model_set: ModelSet, texts: Texts) -> str:
        """The suffix is independent of the attacks, so adding attacks to a command keeps its directory."""
        identity = [
            model_set.target.fingerprint,
            texts.fingerprint,
            self.settings.random_seed,
            self.settings.max_length,
            self.config["recall_config"],
            self.config["neighborhood_config"],
        ]
        revision = sanitize_filename(self.config["revision"] or "")
        return (f"{revision}-" if revision else "") + compute_digest(map(str, identity))[:8]
