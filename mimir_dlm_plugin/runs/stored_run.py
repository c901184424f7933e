"""Reads the run stored in an output directory, checks that it matches the current run, and merges the two."""

import contextlib
import logging
from dataclasses import replace
from pathlib import Path

from mimir_dlm_plugin.core.errors import AuditError, DamagedFileError, OutputDirectoryConflictError
from mimir_dlm_plugin.core.texts import Texts
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.results import schema
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.runs.specs import Spec, parse_spec
from mimir_dlm_plugin.settings import ModelSettings
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.utils.stored_formats import SUPERSEDED_DIRECTORY

log = logging.getLogger("mimir_dlm")


def read_stored_run(directory: Path | None, target: Model, texts: Texts, settings: ModelSettings) -> Run | None:
    """Return the directory's run, or None if it has none. Raise if its model, texts, seed or length differ."""
    if directory is None or not (directory / schema.RUN_FILENAME).exists():
        return None
    try:
        run = Run.read(directory)
    except DamagedFileError as error:
        raise AuditError(
            f"{error} Delete that file only, and run the same command again: the scores are rebuilt from queries/."
        ) from error
    if run.target["fingerprint"] != target.fingerprint:
        raise OutputDirectoryConflictError("the stored run has other weights, revision, dtype or model flags")
    if run.data["fingerprint"] != texts.fingerprint and not may_match_format_1_rows(run, texts):
        raise OutputDirectoryConflictError("the stored run has other texts")
    for name in ("random_seed", "max_length"):
        stored_value, requested_value = run.settings[name], getattr(settings, name)
        if stored_value != requested_value:
            raise OutputDirectoryConflictError(
                f"the stored run has --{name} {stored_value}, but this run has --{name} {requested_value}"
            )
    return run


def read_stored_quantization(directory: Path | None) -> str | None:
    """Return the quantisation of the stored run's target. `read_stored_run` reports a damaged file."""
    if directory is None or not (directory / schema.RUN_FILENAME).exists():
        return None
    with contextlib.suppress(DamagedFileError):
        return Run.read(directory).target.get("quantization")
    return None


def may_match_format_1_rows(stored: Run, texts: Texts) -> bool:
    """Whether `stored` is of format 1 and may come from these rows, of which that format kept fewer fields."""
    passages = (passage for record in texts.records for passage in record.passages)
    stored_rows = {
        *zip(stored.texts["side"], stored.texts["row"], strict=True),
        *((exclusion["side"], exclusion["row"]) for exclusion in stored.left_out),
    }
    return (
        "tokenization" not in stored.data
        and stored_rows == {(record.side, record.row) for record in texts.records}
        and any(passage.messages or passage.prompt or passage.tokens for passage in passages)
    )


def is_superseded(stored: Run, new_run: Run, corpus: Corpus) -> bool:
    """Whether `stored` is of format 1, and scored other tokens than the current rules select."""
    has_same_tokens = all(stored.data[name] == new_run.data[name] for name in ("fingerprint", "tokens"))
    is_framed = all(document.is_framed for document in corpus.documents)
    return "tokenization" not in stored.data and not (has_same_tokens and is_framed)


def restore_specs(stored: Run) -> list[Spec]:
    """Return the attacks of a superseded run that can run again. The others stay in `SUPERSEDED_DIRECTORY` only."""
    specs = []
    for key, result in stored.attacks.items():
        if result.origin == "mimir-dlm":
            try:
                spec = parse_spec(result.name, result.options)
            except AuditError as error:
                log.warning("%s is not scored again: %s", key, error)
            else:
                specs.append(replace(spec, key=key.removesuffix(f"-{result.reference}")))
    return specs


def merge_stored_run(stored: Run, new_run: Run, corpus: Corpus) -> Run:
    """Return `new_run` with the results of `stored` that are still valid."""
    data = stored.data | new_run.data
    data["random_assignment"] = stored.data["random_assignment"] or new_run.data["random_assignment"]
    if "coverage" in stored.data and stored.data["source"] == new_run.data["source"]:
        # raw_data.json, from which `add` reads saved texts, does not have the unread columns.
        data["coverage"] = data["coverage"].copy()
        for name in ("unaudited_fields", "possibly_trained_columns"):
            data["coverage"][name] = sorted({*stored.data["coverage"][name], *new_run.data["coverage"][name]})
    settings = new_run.settings | {"save_texts": stored.settings["save_texts"] or new_run.settings["save_texts"]}
    merged = replace(
        stored,
        settings=settings,
        data=data,
        alike=new_run.alike,
        token_counts=new_run.token_counts,
    )
    if is_superseded(stored, new_run, corpus):
        note = (
            "An earlier release scored other tokens of these texts, so they were scored again. "
            f"Its results are in {SUPERSEDED_DIRECTORY}/."
        )
        mimir_results = {key: result for key, result in stored.attacks.items() if result.origin != "mimir-dlm"}
        attacks = mimir_results if stored.texts == new_run.texts else {}
        return replace(
            new_run,
            settings=settings,
            data=data,
            references=stored.references,
            attacks=attacks,
            notes=[*stored.notes, note],
        )
    if stored.data["tokens"] != new_run.data["tokens"]:
        raise OutputDirectoryConflictError(
            "the stored run scored other tokens, so its tokenizer, chat template or --score_on differs"
        )
    if "id" in new_run.texts:
        merged.texts = new_run.texts
    return merged
