"""The model, step, source and seed by which a run is named in directories, tables and plots."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from mimir_dlm_plugin.core.records import ModelDescription
from mimir_dlm_plugin.core.texts import MEMBER

DEFAULT_SOURCE = "texts"
_CHECKPOINT_NAME = re.compile(r"checkpoint-([0-9]+)")
_STEP_REVISION = re.compile(r"step[-_]?([0-9]+)")
_SIDE_WORD = re.compile(r"(^|[-_])members?($|[-_])", re.IGNORECASE)


class RunIdentity(NamedTuple):
    model: str
    step: int | None
    """The training step. None for a model that is not a numbered checkpoint, which sorts after those that are."""
    source: str
    """The name of the data set."""
    seed: int


def parse_checkpoint_step(directory_name: str) -> int | None:
    """Return N for a Trainer's `checkpoint-N`, and otherwise None."""
    match = _CHECKPOINT_NAME.fullmatch(directory_name)
    return int(match[1]) if match else None


def split_model_name(target: ModelDescription) -> tuple[PurePath, int | None]:
    """Return the path that all checkpoints of the target's training run share, and the target's step."""
    path, revision = PurePath(target.get("location") or target.get("name") or "model"), target.get("revision")
    if (step := parse_checkpoint_step(path.name)) is not None:
        return path.parent, step
    if revision and (match := _STEP_REVISION.fullmatch(revision)):
        return path, int(match[1])
    return PurePath(f"{path}@{revision}" if revision else path), None


def get_source_path(source: Mapping[str, Any]) -> PurePath:
    """Return a path whose last component names the data set: `wiki` for wiki/members.jsonl or wiki_members.csv."""
    files = source.get("files")
    if not files:
        return PurePath(DEFAULT_SOURCE)
    path = PurePath(files.get(MEMBER) or next(iter(files.values())))
    name = path.name.removesuffix(".gz")
    return path.parent / _SIDE_WORD.sub("_", PurePath(name).stem).strip("_")


def get_config_source(config: Mapping[str, Any]) -> str:
    return config.get("specific_source") or config["dataset_member"]


def derive_identity(target: ModelDescription, source: Mapping[str, Any], seed: int) -> RunIdentity:
    model_path, step = split_model_name(target)
    return RunIdentity(model_path.name or "model", step, get_source_path(source).name or DEFAULT_SOURCE, seed)
