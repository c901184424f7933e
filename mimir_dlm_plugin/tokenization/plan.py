"""The tokenization choices of a run. Flags take precedence over finetune.json, and that over the defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mimir_dlm_plugin.settings import ModelSettings
from mimir_dlm_plugin.tokenization.rendering import DEFAULT_RENDERING, Rendering


@dataclass(frozen=True)
class TokenizationPlan:
    """Stored as `data.tokenization` in run.json."""

    max_length: int | None = None
    rendering: Rendering = field(default_factory=Rendering)
    includes_prompts: bool = False
    """Whether prompts are a scope."""
    includes_labelled_prompts: bool = False
    """Whether that scope also has the tokens that a `labels` column excludes from the loss."""
    includes_alternative: bool = False
    """Whether the opposite of `rendering.chat_template` is audited too, because the losses did not rule it out."""
    includes_omitted_text: bool = False
    """Whether the assistant's text that the chat template omits is a scope."""


def get_stated_rendering(settings: ModelSettings, training_record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Rendering` that the flags or finetune.json determine."""
    stated_options = dict(training_record.get("rendering", {}))
    if settings.chat_template != "auto":
        stated_options["chat_template"] = settings.chat_template == "on"
    return stated_options | {"date": settings.template_date or stated_options.get("date", DEFAULT_RENDERING.date)}


def create_audit_plan(
    settings: ModelSettings, training_record: Mapping[str, Any], stored_plan: Mapping[str, Any] | None = None
) -> TokenizationPlan:
    """`stored_plan` is that of an earlier run in the same directory, whose inferred choices are kept."""
    stated_options = get_stated_rendering(settings, training_record)
    stored = stored_plan or {
        "rendering": {},
        "includes_alternative": False,
        "max_length": training_record.get("max_length"),
    }
    score_on = settings.score_on if settings.score_on != "auto" else training_record.get("score_on", "all")
    return TokenizationPlan(
        max_length=settings.max_length or stored["max_length"],
        rendering=Rendering(**stored["rendering"] | stated_options),
        includes_prompts=score_on == "all",
        includes_labelled_prompts=settings.score_on == "all",
        includes_alternative=stored["includes_alternative"] and "chat_template" not in stated_options,
        includes_omitted_text="rendering" not in training_record,
    )
