"""The options with which a trainer converts a row to tokens."""

from dataclasses import dataclass

DEFAULT_TEMPLATE_DATE = "2025-01-01"


@dataclass(frozen=True)
class Rendering:
    """Stored in run.json and finetune.json under these field names. The defaults are what most trainers do."""

    chat_template: bool = False
    """Whether prompt and response columns go through the chat template. Conversations always do."""
    add_special_tokens: bool = False
    """Whether a rendered conversation also gets the special tokens that surround a plain text."""
    standardize_roles: bool = True
    """Whether ShareGPT's role names become `user` and `assistant`. TRL leaves them unchanged."""
    date: str = DEFAULT_TEMPLATE_DATE
    """The ISO date that a template's `strftime_now` returns."""


DEFAULT_RENDERING = Rendering()
