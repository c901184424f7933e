"""Audits a model in memory at several steps of its training, into the output directory of a sweep.

Every process calls each method. Only the main process reads and writes the runs.
"""

import copy
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mimir_dlm_plugin.core.errors import AuditError, OutputDirectoryConflictError
from mimir_dlm_plugin.core.query import REFERENCE, TARGET
from mimir_dlm_plugin.core.records import ModelDescription
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER
from mimir_dlm_plugin.data.sources import Source, read_texts
from mimir_dlm_plugin.engine.sharding import CACHE_DIRECTORY, open_executor
from mimir_dlm_plugin.models.live_model import LiveModel
from mimir_dlm_plugin.models.loader import ModelLoader, get_model_name
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.report.sweep_summary import format_sweep
from mimir_dlm_plugin.results import stopping
from mimir_dlm_plugin.results.identity import derive_identity, parse_checkpoint_step
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.results.schema import RUN_FILENAME
from mimir_dlm_plugin.results.sweep_analysis import SweepSummary
from mimir_dlm_plugin.runs.audit import PreparedAudit
from mimir_dlm_plugin.runs.loss_comparison import measure_losses
from mimir_dlm_plugin.runs.model_set import ModelSet
from mimir_dlm_plugin.runs.session import AuditSession
from mimir_dlm_plugin.runs.specs import AttackSource, parse_specs
from mimir_dlm_plugin.runs.sweep import format_directory_name
from mimir_dlm_plugin.runs.sweep_output import check_sweep_directory, write_sweep_directory
from mimir_dlm_plugin.settings import AuditSettings, ColumnSettings, split_options
from mimir_dlm_plugin.settings.gates import parse_gates
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.scopes import RESPONSE
from mimir_dlm_plugin.utils.devices import get_execution_device
from mimir_dlm_plugin.utils.distributed import get_distributed_context, is_main_process

log = logging.getLogger("mimir_dlm")
SNAPSHOT_FILENAME = "initial_weights.safetensors"
SUPERSEDED_DIRECTORY = ".superseded"
UNSUPPORTED_OPTIONS = ("device", "device_map", "dtype", "revision", "lora_base", "quantization", "dry_run")
_CONFLICT_REMEDY = "Pass another `out` to AuditCallback, or remove this directory."
_TRIAL_DOCUMENT_COUNT = 16


class TrainingProgress(NamedTuple):
    directory: Path
    """The trainer's output directory, which names the model."""
    step: int
    """0, or the step of the checkpoint that training resumes from."""
    max_steps: int
    audit_interval: int


class TrainingAudit:
    def __init__(
        self,
        members: Source,
        nonmembers: Source,
        references: Sequence[Any],
        attacks: Sequence[AttackSource],
        options: Mapping[str, Any],
    ) -> None:
        for name in UNSUPPORTED_OPTIONS:
            if name in options:
                raise AuditError(f"The option {name} does not apply: the model is audited as the trainer holds it.")
        columns, self._settings = split_options(options, ColumnSettings, AuditSettings)
        self._specs, self._gates = parse_specs(attacks), parse_gates(self._settings.fail_above)
        self._texts = read_texts({MEMBER: members, NONMEMBER: nonmembers}, columns)
        self._reference_sources = references
        self._network: Any = None
        self.runs: dict[int, Run] = {}

    def start(
        self, network: Any, tokenizer: Any, output_directory: Path, progress: TrainingProgress, *, can_stop: bool
    ) -> None:
        """Raise every error that does not depend on the trained weights, and load the runs of earlier steps."""
        check_sweep_directory(output_directory)
        self._output_directory, self._progress, self._can_stop = output_directory, progress, can_stop
        settings = replace(
            self._settings,
            # A call changes a fast tokenizer's truncation and padding, which the trainer saves.
            tokenizer=self._settings.tokenizer or copy.deepcopy(tokenizer),
            device=str(get_execution_device(network)),
            query_cache=self._settings.query_cache or str(output_directory / CACHE_DIRECTORY),
        )
        # If train() is called again, or restarts with a smaller batch, the reference stays that of the first call.
        if network is not self._network:
            reference_names = tuple(map(get_model_name, self._reference_sources))
            self._model = LiveModel(network, ModelLoader(settings, get_execution_device(network), reference_names))
        references = self._select_references(get_model_name(network))
        self._requires_base = any(reference is self._model.base for reference in references)
        self._session = AuditSession(self._texts, references, self._specs, settings)
        description = ModelDescription(name=str(progress.directory), location=None, revision=None, fingerprint=None)
        self._identity = derive_identity(description, self._texts.source, settings.random_seed)
        try:
            audit = self._session.create_audit(self._create_target(progress.step), self._identity)
            prepared = audit.validate(None)
            # The references' fingerprints also check their files.
            fingerprints = {reference.fingerprint for reference in audit.model_set.references}
            runs = self._read_runs(prepared.run, fingerprints) if is_main_process() else {}
            if is_main_process():
                self._model.save_snapshot()
            self.runs, self._network = get_distributed_context().gather(runs)[0], network
            self._run_trial(audit.model_set, prepared.corpus)
        finally:
            self._release_models()
        self._archive_later_runs()
        if can_stop and is_main_process():
            self._warn_of_unreachable_gates(prepared)

    def audit_step(self, step: int) -> str | None:
        """Audit the current weights. Return why training must stop, if it must."""
        identity = self._identity._replace(step=step)
        try:
            run = self._session.audit(self._create_target(step), self._get_run_directory(step), identity=identity)
        finally:
            self._release_models()
        previous_step = max(self.runs, default=0)
        level = stopping.compute_audit_level(step - previous_step, self._progress.max_steps)
        reason = stopping.find_stop_reason(run.summary(), self._gates, level) if self._can_stop else None
        # The main process may fail while it writes the run, and all processes must take one decision.
        reason = get_distributed_context().gather(reason)[0]
        previous_run = self.runs.get(previous_step, run)
        if previous_run.data["tokens"] != run.data["tokens"] and is_main_process():
            log.warning(
                "Steps %d and %d scored different tokens, so their losses are not comparable. To fix how the rows are "
                "rendered, pass chat_template='on' or 'off'.",
                *(previous_step, step),
            )
        self.runs[step] = run
        return reason

    def finish(self) -> SweepSummary:
        summary: Any = None
        if is_main_process():
            summary = write_sweep_directory(self._output_directory, list(map(self._get_run_directory, self.runs)))
            if not self._settings.quiet:
                print(f"{format_sweep(summary)}\n\nReport: {self._output_directory / 'report.html'}")
        return get_distributed_context().gather(summary)[0]

    def _create_target(self, step: int) -> Model:
        target = self._model.create_target(requires_base=self._requires_base)
        return replace(target, name=f"{self._progress.directory.name} at step {step}")

    def _get_run_directory(self, step: int) -> Path:
        return self._output_directory / format_directory_name(self._identity._replace(step=step))

    def _release_models(self) -> None:
        self._model.release()
        self._session.release_models()

    def _select_references(self, base_name: str) -> list[Any]:
        """Use the model in memory for a reference that it contains, so that no second copy is loaded."""
        model = self._model

        def is_initial_model(source: Any) -> bool:
            if isinstance(source, str | Path):
                has_lora_base = model.base is not None and model.base.is_lora_disabled
                return has_lora_base and Path(source).expanduser().resolve() == Path(base_name).resolve()
            return model.shares_trainable_weights(source)

        other_sources = [source for source in self._reference_sources if not is_initial_model(source)]
        if other_sources and len(other_sources) == len(self._reference_sources):
            return other_sources
        if model.base is None:
            if not self._progress.step and parse_checkpoint_step(Path(base_name).name):
                raise AuditError(
                    f"Training starts from {base_name}, which as the reference would hide what that checkpoint has "
                    "memorised. Pass the model as it was before any fine-tuning as ref_model."
                )
            model.use_snapshot(self._output_directory / SNAPSHOT_FILENAME, is_saved=self._progress.step > 0)
        return [model.base if is_initial_model(source) else source for source in self._reference_sources] or [
            model.base
        ]

    def _read_runs(self, planned_run: Run, reference_fingerprints: set[str]) -> dict[int, Run]:
        """Return the runs in the output directory, which must all be of this training run."""
        directory, runs = self._output_directory, {}
        for path in directory.glob(f"*/{RUN_FILENAME}"):
            run, name = Run.read(path.parent), path.parent.name
            step = run.get_identity().step
            has_same_texts = run.data["fingerprint"] == planned_run.data["fingerprint"]
            if step is None or path.parent != self._get_run_directory(step) or not has_same_texts:
                reason = f"its run {name} has another model name, texts or seed"
                raise OutputDirectoryConflictError(reason, directory, _CONFLICT_REMEDY)
            # A model that was loaded from the checkpoint itself has another config, and so another fingerprint.
            stored_fingerprints = {reference["fingerprint"] for reference in run.references.values()}
            if not self._progress.step and stored_fingerprints != reference_fingerprints:
                reason = f"its run {name} has another reference, and training does not resume from a checkpoint"
                raise OutputDirectoryConflictError(reason, directory, _CONFLICT_REMEDY)
            runs[step] = run
        return dict(sorted(runs.items()))

    def _archive_later_runs(self) -> None:
        """Training repeats these steps, and need not reach the same weights."""
        steps = [step for step in self.runs if step > self._progress.step or not self._progress.step]
        self.runs = {step: run for step, run in self.runs.items() if step not in steps}
        if steps and is_main_process():
            (parent := self._output_directory / SUPERSEDED_DIRECTORY).mkdir(exist_ok=True)
            archive_directory = tempfile.mkdtemp(prefix="", dir=parent)
            for step in steps:
                self._get_run_directory(step).move_into(archive_directory)
            log.warning("Training repeats steps that were audited. Their runs were moved to %s.", archive_directory)

    def _run_trial(self, model_set: ModelSet, corpus: Corpus) -> None:
        """Load and run each model on a few texts.

        The model check applies only to settings that the user passed, since training may yet change the objective.
        """
        settings = self._session.settings
        has_overrides = settings.mask_token_id is not None or settings.shift_logits is not None
        settings = replace(settings, query_cache=None, no_model_check=settings.no_model_check or not has_overrides)
        documents = list(corpus.scopes[RESPONSE].values())[:_TRIAL_DOCUMENT_COUNT]
        # The target runs alone first: before the first step, a reference with equal weights would run its queries.
        for references in ({}, *({REFERENCE: reference} for reference in model_set.references)):
            with open_executor(settings, None) as executor:
                measure_losses(documents, {TARGET: model_set.target} | references, executor)

    def _warn_of_unreachable_gates(self, prepared: PreparedAudit) -> None:
        sides, progress = prepared.run.texts["side"], self._progress
        member_count, nonmember_count = sides.count(MEMBER), sides.count(NONMEMBER)
        level = stopping.compute_audit_level(progress.audit_interval, progress.max_steps)
        for gate in stopping.find_unreachable_gates(
            self._gates, member_count, nonmember_count, len(prepared.attacks), level
        ):
            log.warning(
                "%s=%g cannot stop training: with %d members and %d non-members, even perfect scores would not show "
                "that the limit is exceeded. Audit more texts, or evaluate less often.",
                *(gate.metric, gate.limit, member_count, nonmember_count),
            )
