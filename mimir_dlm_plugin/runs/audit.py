"""Runs one audit: reuses the results stored in the output directory and computes the missing ones."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.attack import LearnedAttack
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.errors import AuditError, OutputDirectoryConflictError
from mimir_dlm_plugin.core.options import get_option_values
from mimir_dlm_plugin.core.query import REFERENCE, TARGET
from mimir_dlm_plugin.core.texts import (
    MEMBER,
    NONMEMBER,
    UNKNOWN,
    Texts,
    compute_digest,
    compute_set_fingerprint,
    tabulate_records,
)
from mimir_dlm_plugin.core.token_scores import LEADING
from mimir_dlm_plugin.data.sampling import sample_texts
from mimir_dlm_plugin.data.split_record import RecognizedSplit, recognize_split
from mimir_dlm_plugin.engine.cost_estimation import CostEstimate, estimate_cost
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.engine.score_cache import ScoreCache
from mimir_dlm_plugin.engine.sharding import SCORE_DIRECTORY, measure_sharded, open_executor
from mimir_dlm_plugin.mimir_io import result_reader
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.report.page import write_page
from mimir_dlm_plugin.results.exposure import Highlights
from mimir_dlm_plugin.results.gates import validate_gates
from mimir_dlm_plugin.results.identity import RunIdentity, derive_identity, get_config_source
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.results.set_differences import find_distinctive_words
from mimir_dlm_plugin.runs.canaries import measure_canaries
from mimir_dlm_plugin.runs.controls import bind_controls
from mimir_dlm_plugin.runs.coverage import compute_coverage
from mimir_dlm_plugin.runs.held_out_loss import HeldOutLossScorer, create_loss_scorers
from mimir_dlm_plugin.runs.model_set import AttackBinding, ModelSet
from mimir_dlm_plugin.runs.output import archive_superseded_run, write_output_directory
from mimir_dlm_plugin.runs.output_ownership import check_output_files
from mimir_dlm_plugin.runs.plan_description import format_cost_estimate
from mimir_dlm_plugin.runs.plugin_results import find_outdated_windows, has_other_code, log_changed_code
from mimir_dlm_plugin.runs.quantization_selection import infer_quantization
from mimir_dlm_plugin.runs.reference_check import determine_relation
from mimir_dlm_plugin.runs.rendering_selection import RenderingSelector
from mimir_dlm_plugin.runs.scoring import Scorer, ScoringOutput
from mimir_dlm_plugin.runs.stored_run import (
    is_superseded,
    merge_stored_run,
    read_stored_quantization,
    read_stored_run,
    restore_specs,
)
from mimir_dlm_plugin.runs.token_highlights import compute_highlights
from mimir_dlm_plugin.settings import AuditSettings
from mimir_dlm_plugin.tokenization.chat_template import ChatTemplateError
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.plan import TokenizationPlan, create_audit_plan, get_stated_rendering
from mimir_dlm_plugin.tokenization.scopes import CAUSAL, RESPONSE
from mimir_dlm_plugin.utils.dates import get_current_date
from mimir_dlm_plugin.utils.distributed import is_main_process
from mimir_dlm_plugin.utils.files import check_writable, lock_directory

log = logging.getLogger("mimir_dlm")
_VERSIONED_PACKAGES = (
    "mimir-dlm-plugin",
    "torch",
    "transformers",
    "accelerate",
    "peft",
    "numpy",
    "scikit-learn",
    "xgboost",
)


@dataclass(frozen=True)
class PreparedAudit:
    """A run with its stored results, and the scorers that it still needs."""

    run: Run
    corpus: Corpus
    references: dict[str, Model] = field(default_factory=dict)
    attacks: list[Scorer] = field(default_factory=list)
    controls: list[Scorer] = field(default_factory=list)
    losses: list[HeldOutLossScorer] = field(default_factory=list)

    @property
    def scorers(self) -> list[Scorer]:
        return [*self.attacks, *self.controls, *self.losses]


@dataclass
class Audit:
    model_set: ModelSet
    texts: Texts
    settings: AuditSettings
    command: str = ""
    config: dict[str, Any] | None = None
    """The MIMIR config that the run follows, if any."""
    identity: RunIdentity | None = None
    """Replaces the stored identity, and the one that is derived from the names of the target and the texts."""
    inferred_plan: dict[str, Any] | None = None
    """The `data.tokenization` of another checkpoint's run, which a new run adopts instead of inferring its own."""

    def __post_init__(self) -> None:
        self._all_texts = self.texts
        self.texts = sample_texts(self.texts, self.settings.max_texts, self.settings.random_seed)
        if not self.texts.select_records(UNKNOWN):
            return
        for spec in self.model_set.specs:
            if isinstance(spec.attack, LearnedAttack) and spec.shadow is None:
                raise AuditError(
                    f"The attack {spec.attack.name} trains on membership labels, which `score` does not have. "
                    f"Pass {spec.attack.name}:classifier=DIR with the output directory of `mimir-dlm shadow`."
                )

    @cached_property
    def _split(self) -> RecognizedSplit | None:
        return recognize_split(self._all_texts)

    def _open_executor(self, output_directory: Path | None) -> contextlib.AbstractContextManager[QueryExecutor]:
        return open_executor(self.settings, output_directory)

    def _prepare_scorer(self, binding: AttackBinding, corpus: Corpus) -> Scorer:
        return Scorer(binding, corpus, self.config)

    def validate(self, output_directory: Path | None) -> PreparedAudit:
        """Raise what `run` would raise before it loads any weights. They are hashed only if the directory exists."""
        if output_directory is not None:
            check_writable(output_directory)
        audit = copy.copy(self)
        if not (output_directory and output_directory.exists()):
            audit.model_set = self.model_set.copy_with_name_fingerprints()
        with _name_directory_in_conflicts(output_directory):
            return audit._prepare_without_inference(output_directory)[1]

    def run(self, output_directory: Path | None) -> Run:
        """With --dry_run, print the cost estimate and return the run without new results."""
        if output_directory is not None:
            check_writable(output_directory)
        if self.settings.dry_run and not (output_directory and output_directory.exists()):
            # There are no stored fingerprints to compare with, so avoid downloading the weights to hash them.
            self.model_set = self.model_set.copy_with_name_fingerprints()
        with self._open_executor(output_directory) as executor, _name_directory_in_conflicts(output_directory):
            prepared = self.prepare(output_directory, executor)
            prepared.corpus.log_exclusions()
            jobs = [scorer.job for scorer in prepared.scorers]
            estimate = estimate_cost(jobs)
            if self.settings.dry_run:
                if is_main_process():
                    print(format_cost_estimate(estimate))
                return prepared.run
            log.info("%s", format_cost_estimate(estimate))
            run, corpus = prepared.run, prepared.corpus
            outputs, shards = self._score(prepared, executor, estimate, output_directory)
            run.target["fingerprint"] = self.model_set.target.fingerprint
            for label, reference in prepared.references.items():
                run.references[label]["fingerprint"] = reference.fingerprint
            self._check_references(prepared, executor)
            if truncated_scorers := self._create_truncated_scorers(prepared):
                outputs |= self._score(PreparedAudit(run, corpus, attacks=truncated_scorers), executor)[0]
            run.canaries = measure_canaries(self._split, self.model_set, corpus.plan, executor) or run.canaries
        run.distinctive_words = find_distinctive_words(corpus) if self.settings.show_texts else {}
        if jobs:
            run.texts_per_process = [len({corpus.record_indices[index] for index in shard}) for shard in shards]
            run.versions, run.date = _get_package_versions(), get_current_date()
            if self.command:
                run.commands.append(self.command)
        if output_directory is not None:
            self.write(run, output_directory, outputs, corpus)
        return run

    def _score(
        self,
        prepared: PreparedAudit,
        executor: QueryExecutor,
        estimate: CostEstimate | None = None,
        output_directory: Path | None = None,
    ) -> tuple[dict[str, ScoringOutput], list[list[int]]]:
        """Add the scorers' results to the run. Return the attacks' outputs and each process's document indices."""
        run, jobs = prepared.run, [scorer.job for scorer in prepared.scorers]
        identities = {scorer.job.key: scorer.serialize_inputs for scorer in prepared.scorers if scorer.is_built_in}
        score_cache = ScoreCache(output_directory / SCORE_DIRECTORY, identities) if output_directory else None
        sharded_measurements = measure_sharded(
            jobs, executor, quiet=self.settings.quiet, estimate=estimate, score_cache=score_cache
        )

        def compute_outputs(scorers: Sequence[Scorer]) -> dict[str, ScoringOutput]:
            measured_scorers = [scorer for scorer in scorers if scorer.job.key in sharded_measurements.measurements]
            return {
                scorer.job.key: scorer.finish(sharded_measurements.measurements.pop(scorer.job.key))
                for scorer in measured_scorers
            }

        outputs = compute_outputs(prepared.attacks)
        run.attacks |= {key: output.result for key, output in outputs.items()}
        run.controls |= {key: output.result for key, output in compute_outputs(prepared.controls).items()}
        loss_keys = {scorer.job.key: scorer.loss_key for scorer in prepared.losses}
        for key, output in compute_outputs(prepared.losses).items():
            run.held_out_loss[loss_keys[key]] = output.result.scores
        run.passes_run = sharded_measurements.passes_run
        return outputs, sharded_measurements.shards

    def _create_truncated_scorers(self, prepared: PreparedAudit) -> list[Scorer]:
        """Return scorers for the texts truncated to the best leading window, and for a changed plugin's windows."""
        run, best_window = prepared.run, _select_leading_window(prepared.run)
        outdated_results = find_outdated_windows(run, prepared.attacks)
        windows = [best_window, *((result.scope, str(result.window)) for result in outdated_results.values())]
        bindings, scorers = self.model_set.bind_attacks(prepared.references, next(iter(run.references), None)), []
        for scope, window in dict.fromkeys(filter(None, windows)):
            corpus = prepared.corpus.truncate(scope, int(window.removeprefix(LEADING)))
            for binding in (binding.with_scope(scope).with_window(window) for binding in bindings):
                is_missing = (scope, window) == best_window and binding.key not in run.attacks
                if (is_missing or binding.key in outdated_results) and (scorer := self._create_scorer(binding, corpus)):
                    scorers.append(scorer)
        return scorers

    def write(
        self, run: Run, output_directory: Path, new_outputs: dict[str, ScoringOutput], corpus: Corpus | None = None
    ) -> None:
        if not is_main_process():
            return
        with lock_directory(output_directory, wait=True), _name_directory_in_conflicts(output_directory):
            # Another command may have written to the directory while this one ran.
            stored_run = read_stored_run(output_directory, self.model_set.target, self.texts, self.settings)
            corpus = corpus or self.tokenize(run)
            check_output_files(output_directory, run, list(run.attacks), stored_run, has_config=self.config is not None)
            if stored_run is not None and is_superseded(stored_run, run, corpus):
                archive_superseded_run(output_directory, stored_run)
            elif stored_run is not None:
                stored_run = merge_stored_run(stored_run, run, corpus)
                run.attacks, run.controls = stored_run.attacks | run.attacks, stored_run.controls | run.controls
                run.references = stored_run.references | run.references
                run.held_out_loss = stored_run.held_out_loss | run.held_out_loss
                run.commands = [
                    command for command in stored_run.commands if command not in run.commands
                ] + run.commands
            summary = write_output_directory(output_directory, run, self.texts, self.config, new_outputs)
            show_texts = self.settings.show_texts
            highlights = (
                compute_highlights(self.model_set, corpus, self.settings, run, output_directory) if show_texts else []
            )
            write_page(output_directory / "report.html", [(output_directory, summary, highlights)])

    def highlight_stored_run(self, run_directory: Path, run: Run) -> Highlights:
        with _name_directory_in_conflicts(run_directory):
            stored_run = read_stored_run(run_directory, self.model_set.target, self.texts, self.settings)
        corpus = self.tokenize(stored_run)
        if [record.row for record in corpus.records] != run.texts["row"]:
            raise AuditError(
                f"The run in {run_directory} scored other tokens than this release selects. Repeat the audit before "
                "passing --show_texts."
            )
        return compute_highlights(self.model_set, corpus, self.settings, run, run_directory)

    def tokenize(self, stored_run: Run | None) -> Corpus:
        """Tokenize the texts with the choices that `stored_run` inferred, or else with the defaults."""
        stored_plan = stored_run.data.get("tokenization") if stored_run else self.inferred_plan
        tokenization_plan = create_audit_plan(self.settings, self.model_set.target.training_record, stored_plan)
        shadows = [spec.shadow for spec in self.model_set.specs if spec.shadow is not None]
        # No flag selects "no limit", so a classifier of whole texts overrides the length in finetune.json.
        if self.settings.max_length is None and any(shadow.max_length is None for shadow in shadows):
            tokenization_plan = replace(tokenization_plan, max_length=None)
        return self._create_corpus(tokenization_plan)

    def _create_corpus(self, tokenization_plan: TokenizationPlan) -> Corpus:
        return Corpus(self.texts.records, self.model_set.target.encoder, tokenization_plan, self.settings.random_seed)

    def _prepare_without_inference(self, output_directory: Path | None) -> tuple[Run | None, PreparedAudit]:
        if self.model_set.has_unknown_quantization and (quantization := read_stored_quantization(output_directory)):
            self.model_set = self.model_set.with_quantization(quantization)
        stored_run = read_stored_run(output_directory, self.model_set.target, self.texts, self.settings)
        return stored_run, self._prepare_scorers(output_directory, stored_run, self.tokenize(stored_run))

    def prepare(self, output_directory: Path | None, executor: QueryExecutor) -> PreparedAudit:
        # Prepare before inferring any setting, so that invalid input is reported before the weights load.
        stored_run, prepared = self._prepare_without_inference(output_directory)
        corpus = prepared.corpus
        if self.settings.dry_run or ("tokenization" in stored_run.data if stored_run else self.inferred_plan):
            return prepared
        model_set = (
            self.model_set if stored_run else infer_quantization(self.model_set, corpus, self.settings, executor)
        )
        if model_set is not self.model_set:
            self.model_set = model_set
            prepared = self._prepare_scorers(output_directory, stored_run, corpus)
        target = self.model_set.target
        selector = RenderingSelector(corpus, get_stated_rendering(self.settings, target.training_record))
        if not selector.has_open_choice:
            return prepared
        models = {TARGET: target} | ({REFERENCE: self.model_set.references[0]} if self.model_set.references else {})
        selected_plan = selector.select_plan(models, executor)
        if selected_plan == corpus.plan:
            return prepared
        try:
            return self._prepare_scorers(output_directory, stored_run, self._create_corpus(selected_plan))
        except ChatTemplateError as error:
            raise AuditError(f"{error} If training did not use the template, pass --chat_template off.") from None

    def _prepare_scorers(self, output_directory: Path | None, stored_run: Run | None, corpus: Corpus) -> PreparedAudit:
        if not self.settings.dry_run:
            # The checks of existing files need the fingerprints. Otherwise they are recorded after scoring.
            self.model_set.start_hashing(wait=output_directory is not None and any(output_directory.glob("*")))
        run = self.create_run(corpus)
        if stored_run is not None:
            if is_superseded(stored_run, run, corpus):
                self.model_set = self.model_set.extend_specs(restore_specs(stored_run))
            run = merge_stored_run(stored_run, run, corpus)
        elif output_directory is not None and result_reader.is_mimir_directory(output_directory):
            run = result_reader.import_results(
                output_directory, run, self.texts, causal=self.model_set.target.traits.causal
            )
        run.identity = self.identity or run.identity or self._derive_identity(run)
        validate_gates(run, has_canaries=bool(self._split and self._split.canaries))
        references = self.model_set.label_references(run.references)
        for label, model in references.items():
            description = model.describe()
            description["has_target_architecture"] = model.has_architecture_of(self.model_set.target)
            if relation := run.references.get(label, description).get("relation"):
                description["relation"] = relation
            run.references[label] = description
        bindings = self.model_set.bind_attacks(references, next(iter(run.references), None))
        scorers = [
            scorer
            for scope in corpus.scopes
            for binding in bindings
            if (scorer := self._create_scorer(binding.with_scope(scope), corpus))
        ]
        pending_scorers = []
        for scorer in scorers:
            result = run.attacks.get(scorer.job.key)
            if result is not None and has_other_code(result, scorer):
                result = None
            if result is not None and not scorer.matches(result):
                raise OutputDirectoryConflictError(
                    f"the stored result {scorer.job.key} was computed with other options or files"
                )
            if result is None or result.is_outdated:
                pending_scorers.append(scorer)
        if output_directory is not None:
            keys = [*run.attacks, *(scorer.job.key for scorer in pending_scorers)]
            check_output_files(output_directory, run, keys, stored_run, has_config=self.config is not None)
        log_changed_code(run, scorers)
        replaced_keys = {*(scorer.job.key for scorer in pending_scorers), *find_outdated_windows(run, pending_scorers)}
        if reused_keys := [key for key in run.attacks if key not in replaced_keys]:
            log.info("Reusing the stored results of %s.", ", ".join(reused_keys))
        controls = [] if self.settings.no_controls else bind_controls(self.model_set.target, references, corpus)
        used_labels = {binding.reference for binding in (*bindings, *controls)}
        used_references = {label: model for label, model in references.items() if label in used_labels}
        # A finished run that has no held-out loss is not given one, so that repeating its command loads no weights.
        has_losses = run.held_out_loss or not run.attacks or stored_run is None
        losses = create_loss_scorers(self.model_set.target, used_references, corpus) if has_losses else []
        return PreparedAudit(
            run=run,
            corpus=corpus,
            references=references,
            attacks=pending_scorers,
            controls=[Scorer(binding, corpus) for binding in controls if binding.key not in run.controls],
            losses=[scorer for scorer in losses if scorer.loss_key not in run.held_out_loss],
        )

    def _derive_identity(self, run: Run) -> RunIdentity:
        identity = derive_identity(run.target, self.texts.source, self.settings.random_seed)
        return identity._replace(source=get_config_source(self.config)) if self.config else identity

    def _create_scorer(self, binding: AttackBinding, corpus: Corpus) -> Scorer | None:
        """Return None if the attack does not apply to an additional scope. The verdict checks that some attack does."""
        if not binding.supports_scope:
            return None
        primary_scope = CAUSAL if Need.CAUSAL in binding.spec.attack.needs() else RESPONSE
        if binding.scope in (RESPONSE, primary_scope) and binding.window is None:
            return self._prepare_scorer(binding, corpus)
        # A shadow classifier is trained on the features of responses only.
        if binding.spec.shadow is not None or not corpus.count_minority_class(binding.scope):
            return None
        try:
            return self._prepare_scorer(binding, corpus)
        except AuditError as error:
            log.warning("Skipping %s: %s", binding.key, error)
            return None

    def _check_references(self, prepared: PreparedAudit, executor: QueryExecutor) -> None:
        """Record each reference's relation to the target. References that no attack uses are not loaded."""
        used_labels = {scorer.binding.reference for scorer in prepared.attacks}
        used_labels |= {result.reference for result in prepared.run.attacks.values()}
        for label, reference in prepared.references.items():
            description = prepared.run.references[label]
            if label in used_labels and "relation" not in description:
                description["relation"] = determine_relation(self.model_set, reference, executor)

    def create_run(self, corpus: Corpus) -> Run:
        settings, target = self.settings, self.model_set.target
        set_fingerprints = {
            side: compute_set_fingerprint(self.texts.select_records(side)) for side in (MEMBER, NONMEMBER)
        }
        tokenizer_name = str(settings.tokenizer) if isinstance(settings.tokenizer, str | Path) else None
        sample_note = (
            f"A random sample of {len(self.texts.records)} of the {len(self._all_texts.records)} texts was audited "
            "(--max_texts)."
        )
        return Run(
            notes=[] if self.texts is self._all_texts else [sample_note],
            settings=get_option_values(settings) | {"tokenizer": tokenizer_name},
            target=target.describe(),
            data={
                "fingerprint": self.texts.fingerprint,
                "tokens": compute_digest(corpus.token_digests),
                "source": self.texts.source,
                "random_assignment": settings.random_assignment
                or bool(self._split and self._split.is_random_assignment and self.texts is self._all_texts)
                or target.training_record.get("random_split") == set_fingerprints,
                "tokenization": asdict(corpus.plan),
                "coverage": compute_coverage(corpus, target.training_record),
            },
            texts=tabulate_records(corpus.records),
            cut=corpus.truncated_records,
            left_out=corpus.excluded_records,
            alike=corpus.duplicate_groups,
            token_counts={scope: corpus.count_tokens(scope) for scope in corpus.scopes},
        )


def _select_leading_window(run: Run) -> tuple[str, str] | None:
    """If a leading-token window has the highest AUC, return its scope and name."""
    summary = run.summary()
    best = max(summary.searched_windows, key=lambda metrics: metrics.auc.value, default=None)
    if best is None or best.result.window is None or not best.result.window.startswith(LEADING):
        return None
    is_highest = best.auc.value >= max(metrics.auc.value for metrics in summary.tested_attacks)
    return (best.result.scope, best.result.window) if is_highest else None


@contextlib.contextmanager
def _name_directory_in_conflicts(directory: Path | None) -> Iterator[None]:
    try:
        yield
    except OutputDirectoryConflictError as conflict:
        raise OutputDirectoryConflictError(conflict.reason, directory, conflict.remedy) from None


def _get_package_versions() -> dict[str, str]:
    """Skip a package that is installed under another name, such as xgboost-cpu, rather than fail a finished audit."""
    return {
        name: distribution.version
        for name in _VERSIONED_PACKAGES
        for distribution in islice(metadata.distributions(name=name), 1)
    }
