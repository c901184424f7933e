"""The versions of the JSON files that users store, and every migration between them.

A file is migrated in memory when it is read. tests/stored has a sample of each released version.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.capabilities import LOGITS_ACCESS, NO_ACCESS, UNKNOWN_ACCESS, WEIGHTS_ACCESS
from mimir_dlm_plugin.core.errors import AuditError, DamagedFileError, summarize_exception
from mimir_dlm_plugin.utils.files import read_json, write_json

# Subdirectories of a run: the query cache, and the results that were scored by the rules of run format 1.
CACHE_DIRECTORY, SUPERSEDED_DIRECTORY = "queries", "format-1"

type Migration = Callable[[dict[str, Any]], None]
# The attacks of MIMIR and of run format 2 that read only the target's logits.
_LOGITS_ATTACKS = (
    *("loss", "ref", "zlib", "min_k", "min_k++", "ne", "recall", "con_recall", "dc_pdd", "lowercase", "rarity"),
    *("sama", "secmi", "pia", "its", "jump", "qskew", "wbc", "ez", "ht", "informia"),
)


@dataclass(frozen=True)
class StoredFormat:
    filename: str
    version: int
    migrations: Mapping[int, Migration] = field(default_factory=dict)
    """For a version, the function that upgrades its content to the next version in place."""
    implied_version: int | None = None
    """The version of a file that has no `format_version`."""
    indent: int | None = 2

    def write(self, directory: Path, content: Mapping[str, Any]) -> None:
        write_json(directory / self.filename, {"format_version": self.version, **content}, indent=self.indent)

    @contextlib.contextmanager
    def read(self, directory: Path) -> Iterator[dict[str, Any]]:
        """Yield the migrated content. A field that the block cannot use raises `DamagedFileError`."""
        path = directory / self.filename
        content = read_json(path)
        try:
            version = content.pop("format_version", self.implied_version)
            if version > self.version:
                raise AuditError(
                    f"{path} has format_version={version}, from a newer mimir-dlm; this release reads versions up to "
                    f"{self.version}. Upgrade to read it."
                )
            for source_version in range(version, self.version):
                if source_version in self.migrations:
                    self.migrations[source_version](content)
            yield content
        except (AttributeError, KeyError, TypeError) as error:
            raise DamagedFileError(
                f"{path} is damaged, or is not from mimir-dlm ({summarize_exception(error)})."
            ) from error


def _migrate_run_1(content: dict[str, Any]) -> None:
    """`data.tokenization` stays absent, which marks the tokens as selected by the rules of format 1."""
    content["settings"] = {"score_on": "auto", "chat_template": "auto", "template_date": None} | content["settings"]
    for result in content["attacks"].values():
        # These attacks now return a TokenScore, whose windows format 1 did not store.
        result["is_outdated"] = result["origin"] == "mimir-dlm" and result["name"] in ("rarity", "ref")


def infer_access(name: str, options: Mapping[str, Any]) -> str:
    """Return the access of a result that records none: one from MIMIR, or from run format 1 or 2."""
    if name == "trajectory":
        reads_layers = re.search("46|30|hidden|attention|cross_model", str(options.get("features", "46")))
        return WEIGHTS_ACCESS if reads_layers else LOGITS_ACCESS
    if name == "gradnorm":
        return WEIGHTS_ACCESS
    return LOGITS_ACCESS if name in _LOGITS_ATTACKS else UNKNOWN_ACCESS


def _migrate_run_2(content: dict[str, Any]) -> None:
    for result in (*content["attacks"].values(), *content["controls"].values()):
        passes = result["forward_passes"]
        is_target_independent = passes is not None and not passes.get("target")
        result["access"] = NO_ACCESS if is_target_independent else infer_access(result["name"], result["options"])
        if result["name"] == "gradnorm" and result["origin"] == "mimir-dlm":
            # Format 2 did not count backward passes.
            result["forward_passes"] = {role: 3 * count for role, count in passes.items()}


def get_setup_representations(setup: dict[str, Any], classifier_file_sha256: Callable[[], str]) -> list[dict[str, Any]]:
    """Return each representation of `setup` that a release has stored. Release 0.1 hashed all of classifier.json."""
    if "classifier_sha256" not in setup:
        return [setup]
    return [setup, setup | {"classifier_sha256": classifier_file_sha256()}]


RUN_FORMAT = StoredFormat("run.json", 3, {1: _migrate_run_1, 2: _migrate_run_2}, indent=1)
# Version 2 adds `score_on`, `rendering` and `base_weights`. A reader treats an absent field as unknown.
FINETUNE_FORMAT = StoredFormat("finetune.json", 2)
CLASSIFIER_FORMAT = StoredFormat("classifier.json", 1, indent=None)
SHADOW_FORMAT = StoredFormat("shadow.json", 2, {1: lambda content: content.update(is_paired=False)}, implied_version=1)
SUMMARY_FORMAT = StoredFormat("summary.json", 1)
SPLIT_FORMAT = StoredFormat("split.json", 1, indent=None)
EXTRACTION_FORMAT = StoredFormat("extraction.json", 1, indent=None)
