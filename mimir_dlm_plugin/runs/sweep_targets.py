"""Expands a sweep's targets into checkpoints, and names its models and data sets."""

import filecmp
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.models.checkpoint import LORA_CONFIG, Checkpoint
from mimir_dlm_plugin.models.loader import get_model_name
from mimir_dlm_plugin.models.model import prefix_model_errors
from mimir_dlm_plugin.results.identity import parse_checkpoint_step, split_model_name
from mimir_dlm_plugin.settings import ModelSettings


class SweepTarget(NamedTuple):
    source: Any
    """A name, a directory or a loaded model."""
    model_path: PurePath
    """Equal for the checkpoints of one training run."""
    step: int | None


def expand_targets(sources: Sequence[Any] | Mapping[str, Any], settings: ModelSettings) -> list[SweepTarget]:
    """A Trainer's output directory stands for its checkpoints. The keys of a mapping replace the models' names."""
    if isinstance(sources, Mapping):
        return [
            target._replace(model_path=PurePath(name))
            for name, source in sources.items()
            for target in expand_targets([source], settings)
        ]
    targets: dict[tuple[PurePath, int | None], SweepTarget] = {}
    for source in chain.from_iterable(map(_expand_directory, sources)):
        target = _describe_target(source, settings)
        first = targets.setdefault((target.model_path, target.step), target)
        if first is not target and not _is_same_source(first.source, source):
            raise AuditError(
                f"The targets {get_model_name(first.source)} and {get_model_name(source)} have the same name and step. "
                "Pass one of them; in Python, a dict from names to models also tells them apart."
            )
    return list(targets.values())


def shorten_paths(paths: Sequence[PurePath]) -> dict[PurePath, str]:
    """Name each path by the fewest trailing components that no other path has."""

    def shorten(path: PurePath) -> str:
        for length in range(1, len(path.parts)):
            if all(other == path or other.parts[-length:] != path.parts[-length:] for other in paths):
                return "/".join(path.parts[-length:])
        return path.as_posix()

    return {path: shorten(path) for path in paths}


def _is_same_source(first: Any, second: Any) -> bool:
    if isinstance(first, str | Path) and isinstance(second, str | Path):
        return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
    return first is second


def _describe_target(source: Any, settings: ModelSettings) -> SweepTarget:
    name, revision = get_model_name(source), None
    if isinstance(source, str | Path):
        with prefix_model_errors(name):
            checkpoint = Checkpoint.parse(name, settings, settings.revision)
        path, name, revision = Path(name).expanduser(), checkpoint.location, checkpoint.revision
        if checkpoint.is_local and parse_checkpoint_step(path.name) is not None:
            # It may be a symbolic link to a directory whose name has no step.
            name = str(path.parent.resolve() / path.name)
    return SweepTarget(
        source, *split_model_name({"name": name, "location": None, "revision": revision, "fingerprint": None})
    )


def _expand_directory(source: Any) -> list[Any]:
    """The model that the directory itself has is the last target, unless it is a copy of a checkpoint."""
    if not isinstance(source, str | Path):
        return [source]
    directory = Path(source).expanduser()
    steps = {
        path: step for path in directory.glob("checkpoint-*/") if (step := parse_checkpoint_step(path.name)) is not None
    }
    if not steps:
        return [source]
    checkpoints = sorted(steps, key=steps.__getitem__)
    has_model = any((directory / name).exists() for name in ("config.json", LORA_CONFIG))
    if has_model and not any(_have_equal_weights(directory, checkpoint) for checkpoint in reversed(checkpoints)):
        checkpoints.append(directory)
    return checkpoints


def _have_equal_weights(first: Path, second: Path) -> bool:
    files = []
    for directory in (first, second):
        with prefix_model_errors(str(directory)):
            files.append(Checkpoint(str(directory)).weight_files)
    return len(files[0]) == len(files[1]) and all(
        filecmp.cmp(left, right, shallow=False) for left, right in zip(*files, strict=True)
    )
