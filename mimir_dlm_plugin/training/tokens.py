"""Which tokens `finetune` trains on, and its record of them for a later audit."""

from collections.abc import Sequence
from typing import Any

from mimir_dlm_plugin.core.texts import Record
from mimir_dlm_plugin.settings import ModelSettings
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.encoder import Encoder
from mimir_dlm_plugin.tokenization.plan import TokenizationPlan, get_stated_rendering
from mimir_dlm_plugin.tokenization.rendering import Rendering


def create_training_plan(settings: ModelSettings, records: Sequence[Record], encoder: Encoder) -> TokenizationPlan:
    """By default, prompt and response columns use the chat template only if a row has fields that require one."""
    passages = (passage for record in records for passage in record.passages if passage.has_prompt_columns)
    needs_template = any(passage.messages or passage.template_arguments for passage in passages)
    defaults: dict[str, Any] = {"chat_template": needs_template and bool(encoder.tokenizer.chat_template)}
    return TokenizationPlan(
        max_length=settings.max_length,
        rendering=Rendering(**defaults | get_stated_rendering(settings, {})),
        includes_prompts=settings.score_on == "all",
        includes_labelled_prompts=settings.score_on == "all",
    )


def describe_training_tokens(corpus: Corpus) -> dict[str, Any]:
    """Return the entries of finetune.json. An audit may get the texts in another layout, so omit what had no effect.

    For example, a model that was trained on whole texts did train on the part that an audit calls the prompt.
    """
    passages = [passage for record in corpus.records for passage in record.passages]
    rendering = corpus.plan.rendering
    stated: dict[str, Any] = {"date": rendering.date}
    if all(passage.has_prompt_columns for passage in passages):
        stated["chat_template"] = rendering.chat_template
    if all(passage.is_conversation or passage.has_prompt_columns for passage in passages):
        stated |= {"add_special_tokens": rendering.add_special_tokens, "standardize_roles": rendering.standardize_roles}
    has_masked_prompts = all(len(doc.prompt_positions) for doc in corpus.documents) and not corpus.plan.includes_prompts
    return {"score_on": "response" if has_masked_prompts else "all", "rendering": stated}
