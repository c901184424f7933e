"""Runs one extraction, from the records to the output directory. No file gets a secret or a fast hash of a text."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mimir_dlm_plugin.core.errors import AuditError, OutputDirectoryConflictError
from mimir_dlm_plugin.core.extraction import WINDOW, ExtractionMethod
from mimir_dlm_plugin.core.options import get_option_values
from mimir_dlm_plugin.core.query import REFERENCE, TARGET
from mimir_dlm_plugin.core.texts import MEMBER, Record, compute_set_fingerprint
from mimir_dlm_plugin.data.columns import normalize_name
from mimir_dlm_plugin.data.frames import iterate_items
from mimir_dlm_plugin.data.sources import Source, read_texts
from mimir_dlm_plugin.data.split_record import recognize_split
from mimir_dlm_plugin.engine.cost_estimation import estimate_cost
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.engine.keyed_cache import KeyedQueryCache
from mimir_dlm_plugin.engine.sharding import CACHE_DIRECTORY, measure_sharded, open_executor
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.report.extraction import format_extraction_csv, serialize_extraction_summary
from mimir_dlm_plugin.report.page import write_page
from mimir_dlm_plugin.results import validity
from mimir_dlm_plugin.results.extraction_schema import TEXT_COLUMN
from mimir_dlm_plugin.results.extraction_summary import ExtractionRun, validate_extraction_gates
from mimir_dlm_plugin.results.findings import format_row_numbers
from mimir_dlm_plugin.runs.canaries import measure_canaries
from mimir_dlm_plugin.runs.coverage import compute_coverage
from mimir_dlm_plugin.runs.loss_comparison import measure_losses
from mimir_dlm_plugin.runs.model_set import ModelSet
from mimir_dlm_plugin.runs.quantization_selection import infer_quantization
from mimir_dlm_plugin.runs.reference_check import determine_relation
from mimir_dlm_plugin.runs.rendering_selection import RenderingSelector
from mimir_dlm_plugin.runs.secret_detection import Secrets, SpanSelection, detect_secrets
from mimir_dlm_plugin.runs.span_collection import SpanCollection
from mimir_dlm_plugin.runs.span_measurement import create_span_job, tabulate_measurement
from mimir_dlm_plugin.runs.specs import parse_specs
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.settings.extraction import ExtractionSettings
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.plan import create_audit_plan, get_stated_rendering
from mimir_dlm_plugin.tokenization.scopes import RESPONSE
from mimir_dlm_plugin.utils.dates import get_current_date
from mimir_dlm_plugin.utils.distributed import is_main_process
from mimir_dlm_plugin.utils.files import check_writable, lock_directory, write_text
from mimir_dlm_plugin.utils.key_derivation import compute_key_id, derive_key
from mimir_dlm_plugin.utils.stored_formats import EXTRACTION_FORMAT, SUMMARY_FORMAT

log = logging.getLogger("mimir_dlm")
_CSV_FILENAME, _PAGE_FILENAME = "extraction.csv", "report.html"
_DERIVED_FILENAMES = [SUMMARY_FORMAT.filename, _CSV_FILENAME, _PAGE_FILENAME]
_LOSS_SAMPLE_SIZE = 16
_MAX_UNTESTED_FRACTION = 0.1


@dataclass
class Extraction:
    target_source: Any
    reference_sources: Sequence[Any]
    sources: Mapping[str, Source]
    selection: SpanSelection
    methods: Mapping[str, ExtractionMethod]
    columns: ColumnSettings
    settings: ExtractionSettings
    is_audit: bool = False

    @cached_property
    def _model_set(self) -> ModelSet:
        """Opened at first use, so that an invalid pattern or column is reported before any model is read."""
        model_set = ModelSet(self.target_source, self.reference_sources, parse_specs(["loss"]), self.settings)
        if len(model_set.references) != 1:
            raise AuditError(
                f"Extraction needs exactly one --ref_model, the target as it was before fine-tuning, but has "
                f"{len(model_set.references)}. What the reference recovers too is predictable, not memorised."
            )
        if not model_set.references[0].encoder.has_compatible_vocabulary(model_set.target.encoder):
            raise AuditError(
                f"The reference {model_set.references[0].name} has another vocabulary or objective than "
                f"{model_set.target.name}. Pass the model that the target was tuned from as --ref_model."
            )
        return model_set.copy_with_name_fingerprints() if self.settings.dry_run else model_set

    @property
    def _models(self) -> dict[str, Model]:
        return {TARGET: self._model_set.target, REFERENCE: self._model_set.references[0]}

    def run(self, output_directory: Path | None) -> ExtractionRun:
        """With --dry_run, print the cost estimate and return a run with no spans."""
        if output_directory is not None:
            check_writable(output_directory)
        # A column of secrets is read in a second pass, which an iterator would not allow.
        sources = {
            side: source if isinstance(source, str | Path) else list(iterate_items(source, f"The {side} texts"))
            for side, source in self.sources.items()
        }
        texts = read_texts(sources, self.columns)
        split = recognize_split(texts)
        canary_hashes = {canary.sha256 for canary in split.canaries} if split else set()
        validate_extraction_gates(self.settings.fail_above, has_canaries=bool(canary_hashes))
        records = [record for record in texts.records if record.sha256 not in canary_hashes]
        secrets = detect_secrets(self.selection, records, sources, self.columns, self.settings, self._decode_tokens)
        key = derive_key(compute_set_fingerprint(records))
        corpus = self._tokenize(records)
        corpus.log_exclusions()
        collection = self._collect_spans(corpus, secrets, key)
        if self.settings.dry_run:
            self._print_cost(collection)
            return self._create_run(collection, key)
        self._check_output_directory(output_directory, key)
        with open_executor(self.settings, None) as executor:
            if cache_directory := self.settings.query_cache or (
                output_directory and output_directory / CACHE_DIRECTORY
            ):
                executor.cache = KeyedQueryCache(Path(cache_directory).expanduser(), key)
            self._model_set = infer_quantization(self._model_set, corpus, self.settings, executor)
            if (selected_corpus := self._select_rendering(corpus, records, executor)) is not corpus:
                corpus, collection = selected_corpus, self._collect_spans(selected_corpus, secrets, key)
            run = self._create_run(collection, key)
            # This is first, so that the model check sees texts in which nothing is hidden.
            run.problems += self._check_reference(run, corpus, executor)
            self._record_coverage(run, corpus, collection)
            job = create_span_job(collection.spans, self.methods, self._models)
            sharded = measure_sharded([job], executor, quiet=self.settings.quiet)
            run.spans = dict(collection.columns) | tabulate_measurement(sharded.measurements[job.key])
            run.passes_run = sharded.passes_run
            run.canaries = measure_canaries(split, self._model_set, corpus.plan, executor)
        if not self.settings.show_texts:
            del run.spans[TEXT_COLUMN]
        if output_directory is not None and is_main_process():
            self._write(run, output_directory, key)
        return run

    def _decode_tokens(self, tokens: Sequence[int]) -> str:
        encoder = self._model_set.target.encoder
        return str(encoder.tokenizer.decode([token for token in tokens if 0 <= token < encoder.size]))

    def _tokenize(self, records: Sequence[Record]) -> Corpus:
        target = self._model_set.target
        plan = create_audit_plan(self.settings, target.training_record)
        return Corpus(records, target.encoder, plan, self.settings.random_seed)

    def _select_rendering(self, corpus: Corpus, records: Sequence[Record], executor: QueryExecutor) -> Corpus:
        target = self._model_set.target
        selector = RenderingSelector(corpus, get_stated_rendering(self.settings, target.training_record))
        plan = selector.select_plan(self._models, executor) if selector.has_open_choice else corpus.plan
        is_unchanged = plan == corpus.plan and corpus.encoder is target.encoder
        return corpus if is_unchanged else Corpus(records, target.encoder, plan, corpus.seed)

    def _collect_spans(self, corpus: Corpus, secrets: Secrets, key: bytes) -> SpanCollection:
        collection = SpanCollection(corpus, secrets, self.settings, key, has_windows=WINDOW in self.selection.detectors)
        if MEMBER not in collection.columns["side"]:
            raise AuditError(
                "The members have no span to test: the texts are too short for a window, and any secret is past "
                "--max_length, outside --score_on, or has characters that the tokenizer lacks."
            )
        return collection

    def _print_cost(self, collection: SpanCollection) -> None:
        estimate = estimate_cost([create_span_job(collection.spans, self.methods, self._models)])
        if is_main_process():
            print(
                f"{len(collection.spans):,} spans: at least {estimate.pass_count:,} forward passes of "
                f"{estimate.token_count:,} tokens in all. A span that is recovered takes more."
            )

    def _create_run(self, collection: SpanCollection, key: bytes) -> ExtractionRun:
        tokenizer = self.settings.tokenizer
        return ExtractionRun(
            # The patterns are omitted, because one may be the secret itself.
            settings=get_option_values(self.settings)
            | {"tokenizer": str(tokenizer) if isinstance(tokenizer, str | Path) else None}
            | {"detector": list(self.selection.detectors)},
            is_audit=self.is_audit,
            target=self._models[TARGET].describe(),
            reference=self._models[REFERENCE].describe(),
            texts_id=compute_key_id(key),
            record_counts=dict(collection.record_counts),
            methods={name: get_option_values(method) for name, method in self.methods.items()},
            uniformity_p_values={name: round(value, 3) for name, value in collection.uniformity_p_values.items()},
            date=get_current_date(),
            member_ids=collection.member_ids if self.columns.id_column else {},
        )

    def _check_reference(self, run: ExtractionRun, corpus: Corpus, executor: QueryExecutor) -> list[str]:
        """A reference that was trained on the members recovers them too, which would hide every leak."""
        documents = sorted(corpus.scopes[RESPONSE].values(), key=lambda document: document.seed)[:_LOSS_SAMPLE_SIZE]
        loss_difference = math.sqrt(np.mean(measure_losses(documents, self._models, executor).gain ** 2))
        run.reference["relation"] = determine_relation(self._model_set, self._models[REFERENCE], executor)
        problem = validity.describe_reference_problem(run.reference["name"], run.reference, run.target, loss_difference)
        return [problem] if problem else []

    def _record_coverage(self, run: ExtractionRun, corpus: Corpus, collection: SpanCollection) -> None:
        coverage = compute_coverage(corpus, self._model_set.target.training_record)
        secret_columns = set(map(normalize_name, self.selection.secret_columns))
        for field_name in ("possibly_trained_columns", "unaudited_fields"):
            coverage[field_name] = [name for name in coverage[field_name] if normalize_name(name) not in secret_columns]
        run.problems += [*validity.find_omitted_text(coverage), *validity.find_unverified_overrides(run.settings)]
        if coverage["unaudited_fields"]:
            run.notes.append(f"Fields that hold text and were not tested: {', '.join(coverage['unaudited_fields'])}.")
        if untested_count := len(collection.untested_rows):
            rows = format_row_numbers(sorted(set(collection.untested_rows)))
            message = (
                f"{untested_count} secrets were not tested, because they are too long, outside the scored text or have "
                f"characters that the tokenizer lacks (member {rows})."
            )
            is_large = untested_count > _MAX_UNTESTED_FRACTION * collection.member_secret_count
            (run.problems if is_large else run.notes).append(message)
        if collection.overlap_count:
            run.notes.append(f"Non-members that duplicate a member, and were left out: {collection.overlap_count}.")
        if corpus.excluded_records:
            run.notes.append(f"Texts left out because they have no token to score: {len(corpus.excluded_records)}.")
        if corpus.truncated_records:
            run.notes.append(f"Texts cut at {corpus.plan.max_length} tokens: {len(corpus.truncated_records)}.")

    def _check_output_directory(self, directory: Path | None, key: bytes) -> None:
        """An extraction replaces only an earlier one of the same target and texts."""
        if directory is None:
            return
        if (directory / EXTRACTION_FORMAT.filename).exists():
            stored_run, target = ExtractionRun.read(directory), self._model_set.target
            if self._model_set.has_unknown_quantization and (quantization := stored_run.target.get("quantization")):
                self._model_set = self._model_set.with_quantization(quantization)
                target = self._model_set.target
            if (stored_run.target["fingerprint"], stored_run.texts_id) != (target.fingerprint, compute_key_id(key)):
                raise OutputDirectoryConflictError(
                    "it contains an extraction of another model or other texts", directory
                )
        elif existing_names := [name for name in _DERIVED_FILENAMES if (directory / name).exists()]:
            raise OutputDirectoryConflictError(
                f"it contains a {' and a '.join(existing_names)} that is not from an extraction",
                directory,
                "Pass another --out. `mimir-dlm report` shows an audit and an extraction on one page.",
            )

    def _write(self, run: ExtractionRun, directory: Path, key: bytes) -> None:
        summary = run.summary()
        with lock_directory(directory, wait=True):
            self._check_output_directory(directory, key)
            run.write(directory)
            SUMMARY_FORMAT.write(directory, serialize_extraction_summary(summary, _DERIVED_FILENAMES))
            write_text(directory / _CSV_FILENAME, format_extraction_csv(summary), private=self.settings.show_texts)
            write_page(directory / _PAGE_FILENAME, [], [(directory, summary)])
