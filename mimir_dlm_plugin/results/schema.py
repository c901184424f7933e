"""The schema of run.json, from which every other file in a run directory is generated."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np

from mimir_dlm_plugin.core.capabilities import LOGITS_ACCESS
from mimir_dlm_plugin.core.errors import UnknownKeyError, format_choices
from mimir_dlm_plugin.core.plugin_code import PluginDescription
from mimir_dlm_plugin.core.records import DataDescription, ModelDescription, RecordNote, TextColumns
from mimir_dlm_plugin.core.texts import NONMEMBER, UNKNOWN
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.results.canaries import CanaryMeasurements
from mimir_dlm_plugin.results.identity import RunIdentity, derive_identity
from mimir_dlm_plugin.tokenization.scopes import RESPONSE
from mimir_dlm_plugin.utils.stored_formats import RUN_FORMAT

RUN_FILENAME = RUN_FORMAT.filename
NO_LABELS, KNOWN_EXAMPLES = "no labels", "known examples"
TARGET_LABELS, SHADOW_LABELS = "target's labels", "shadow labels"
# The relation of a reference's weights to the target's. RELATED means that no record identifies the base.
BASE, RELATED, IDENTICAL, UNRELATED, NOT_BASE = "base", "related", "identical", "unrelated", "not base"
TOO_CLOSE = "too close"
_MAX_LISTED_KEYS = 6


@dataclass
class Result:
    """The scores of one attack or control."""

    name: str
    scores: list[float | None]
    """One score per text of the run. Higher means member; None means excluded."""
    options: dict[str, Any] = field(default_factory=dict)
    reference: str | None = None
    knowledge: str = NO_LABELS
    access: str = LOGITS_ACCESS
    """What the attack read of the target."""
    forward_passes: dict[str, int] | None = None
    """The pass count by role, as if no other attack ran. None if the passes were not counted."""
    setup: dict[str, Any] = field(default_factory=dict)
    left_out: list[RecordNote] = field(default_factory=list)
    importance: dict[str, list[float]] = field(default_factory=dict)
    curves: dict[str, list[list[float]]] = field(default_factory=dict)
    origin: str = "mimir-dlm"
    """"mimir-dlm", "MIMIR" for an attack that MIMIR ran natively, or "MIMIR's file" for an imported result."""
    scope: str = RESPONSE
    window_scores: dict[str, list[float | None]] | None = None
    """The scores on the first or last tokens of each text, by window. None if the attack has no token scores."""
    window: str | None = None
    """Set if only this window of each text was scored. It was selected with the labels, so no test uses it."""
    is_outdated: bool = False
    """Whether the result lacks data that this release stores. If so, the next audit recomputes it."""
    plugin: PluginDescription | None = None
    """The code that computed the scores. None for a built-in attack."""

    def __repr__(self) -> str:
        return f"<Result of {self.name}: {len(self.scores)} scores>"

    @property
    def values(self) -> Array:
        """The scores, with NaN for excluded texts."""
        return np.array(self.scores, dtype=float)

    @property
    def passes_per_text(self) -> dict[str, float] | None:
        if self.forward_passes is None:
            return None
        scored_count = sum(score is not None for score in self.scores)
        return {role: count / scored_count for role, count in self.forward_passes.items()}

    @property
    def is_target_independent(self) -> bool:
        """Whether the scores were computed without querying the target."""
        return self.forward_passes is not None and not self.forward_passes.get("target")


def resolve_key(key: str, results: Mapping[str, Result]) -> str:
    """Return the only key of `results` that is `key` with a reference's label."""
    name, separator, scope = key.partition("@")
    keys = [
        full_key for full_key, result in results.items() if full_key == f"{name}-{result.reference}{separator}{scope}"
    ]
    if len(keys) != 1:
        raise UnknownKeyError(f"The run has no result {key!r}. {format_choices(key, keys or results)}")
    return keys[0]


def abbreviate_keys(keys: Collection[str]) -> str:
    remainder = f" and {len(keys) - _MAX_LISTED_KEYS} more" if len(keys) > _MAX_LISTED_KEYS else ""
    return ", ".join(islice(keys, _MAX_LISTED_KEYS)) + remainder if keys else "no results"


@dataclass
class RunRecord:
    settings: dict[str, Any]
    target: ModelDescription
    data: DataDescription
    texts: TextColumns
    """Columns `side`, `row` and `sha256`, for the texts that were scored."""
    cut: list[RecordNote]
    left_out: list[RecordNote]
    alike: list[list[int]]
    """Groups of copies and near-duplicates, as indices into `texts`."""
    references: dict[str, ModelDescription] = field(default_factory=dict)
    attacks: dict[str, Result] = field(default_factory=dict)
    controls: dict[str, Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    texts_per_process: list[int] = field(default_factory=list)
    token_counts: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """By scope, then by window or `all`, each text's scored token count. A window that equals `all` is omitted."""
    passes_run: int = 0
    """The forward passes that the last command executed, after deduplication and excluding cache hits."""
    canaries: CanaryMeasurements | None = None
    distinctive_words: dict[str, list[str]] = field(default_factory=dict)
    """By side, the frequent words that it has far more often than the other side. Empty without `show_texts`."""
    identity: RunIdentity | None = None
    """None in a run of an earlier release; use `get_identity`."""
    held_out_loss: dict[str, list[float | None]] = field(default_factory=dict)
    """For "target" and each reference's label, each text's loss per token. None for a text that is no non-member."""
    date: str | None = None
    """The UTC date on which a score was last computed, as YYYY-MM-DD. None if an earlier release computed them all."""

    def __repr__(self) -> str:
        sides = ", ".join(f"{count} {side}" for side, count in Counter(self.texts["side"]).items())
        return f"<{type(self).__name__} of {self.target['name']}: {sides} texts; {abbreviate_keys(self.attacks)}>"

    def get_identity(self) -> RunIdentity:
        return self.identity or derive_identity(
            self.target, self.data.get("source", {}), self.settings.get("random_seed", 0)
        )

    @property
    def labelled(self) -> bool:
        return UNKNOWN not in self.texts["side"]

    @property
    def candidate_mask(self) -> Array:
        """True for each text that is a member or of unknown membership."""
        return np.array(self.texts["side"]) != NONMEMBER

    def split_by_membership(self, values: Array, mask: Array | bool = True) -> tuple[Array, Array]:
        """Return the candidates' and the non-members' values, omitting NaN and any text where `mask` is False."""
        is_included, candidate_mask = ~np.isnan(values) & mask, self.candidate_mask
        return values[is_included & candidate_mask], values[is_included & ~candidate_mask]

    def scores(self, key: str) -> tuple[Array, Array]:
        """Return an attack's scores for the members (or the unknown texts) and for the non-members."""
        return self.split_by_membership(self.get_result(key).values)

    def get_result(self, key: str) -> Result:
        """Return the result for `key`: an attack's key, optionally followed by `@` and a window name.

        A key that includes the reference's label, such as `ref-gpt2`, may omit it if the run has one reference.
        """
        if key in self.attacks:
            return self.attacks[key]
        parent_key, _, window = key.rpartition("@")
        parent = self.attacks.get(parent_key)
        if parent is not None and parent.window_scores and window in parent.window_scores:
            scores = parent.window_scores[window]
            # Keep the parent's passes per text, although a window may have no score for some texts.
            fraction = np.mean([score is not None for score in scores]) / np.mean(~np.isnan(parent.values))
            forward_passes = {role: round(count * fraction) for role, count in (parent.forward_passes or {}).items()}
            return replace(parent, scores=scores, forward_passes=forward_passes, window_scores=None, window=window)
        return self.attacks[resolve_key(key, self.attacks)]

    @property
    def max_length(self) -> int | None:
        """The truncation length in tokens: --max_length, or else the value in finetune.json."""
        return self.data.get("tokenization", self.settings)["max_length"]

    def write(self, directory: Path) -> None:
        content = dict(vars(self))
        for field_name in ("attacks", "controls"):
            content[field_name] = {key: vars(result) for key, result in getattr(self, field_name).items()}
        content["identity"] = self.identity and self.identity._asdict()
        RUN_FORMAT.write(directory, content)

    @classmethod
    def read(cls, directory: Path) -> Self:
        with RUN_FORMAT.read(directory) as content:
            for field_name in ("attacks", "controls"):
                content[field_name] = {key: Result(**result) for key, result in content[field_name].items()}
            if content.get("identity"):
                content["identity"] = RunIdentity(**content["identity"])
            return cls(**content)
