"""The types of the JSON objects that several layers exchange. Their keys are stored in run.json."""

from typing import Any, NotRequired, TypedDict


class ModelDescription(TypedDict):
    """A model that only MIMIR has run lacks the optional keys."""

    name: str
    location: str | None
    revision: str | None
    fingerprint: str | None
    commit: NotRequired[str | None]
    lora_base: NotRequired[str | None]
    """A LoRA's base model, as a directory or `NAME@COMMIT`."""
    quantization: NotRequired[str | None]
    family: NotRequired[str]
    dtype: NotRequired[str]
    mask_token_id: NotRequired[int | None]
    shift_logits: NotRequired[bool]
    block_size: NotRequired[int]
    context: NotRequired[int]
    privacy: NotRequired[dict[str, float]]
    """The `epsilon` and `delta` that finetune.json claims, after DP-SGD."""
    relation: NotRequired[str]
    """For a reference, how its weights relate to the target's."""
    has_target_architecture: NotRequired[bool]
    """For a reference, whether `Need.WEIGHT_UPDATE` can be met with it."""


class RecordNote(TypedDict):
    """Why a record was truncated or excluded."""

    side: str
    row: int
    reason: str
    tokens: NotRequired[int]
    kept: NotRequired[int]


class TextColumns(TypedDict):
    side: list[str]
    row: list[int]
    sha256: list[str]
    id: NotRequired[list[str | None]]
    """The values of --id_column, with None for an empty cell."""


class Coverage(TypedDict):
    """Which tokens the run was required to test, and which it did not test."""

    scopes: list[str]
    is_truncation_known: bool
    flags_omitting_trained_tokens: list[str]
    unaudited_fields: list[str]
    possibly_trained_columns: list[str]
    """The unread columns whose content a trainer may have used."""
    rendering_note: str | None


class DataDescription(TypedDict):
    """A format 1 run lacks `tokenization` and `coverage`. A run imported from MIMIR also lacks `tokens`."""

    fingerprint: str
    source: dict[str, Any]
    random_assignment: bool
    tokens: NotRequired[str]
    tokenization: NotRequired[dict[str, Any]]
    coverage: NotRequired[Coverage]
    mimir_files: NotRequired[list[str]]
