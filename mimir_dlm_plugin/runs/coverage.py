"""Records which parts of the rows a run tests, for the verdict."""

from collections.abc import Mapping
from typing import Any

from mimir_dlm_plugin.core.records import Coverage
from mimir_dlm_plugin.data.unread_columns import find_possibly_trained_columns
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.scopes import RESPONSE, VERBATIM


def compute_coverage(corpus: Corpus, training_record: Mapping[str, Any]) -> Coverage:
    passages = [passage for record in corpus.records for passage in record.passages]
    documents = (corpus.scopes[RESPONSE] | corpus.scopes.get(VERBATIM, {})).values()
    unaudited_fields = set().union(
        *(passage.unused_columns for passage in passages), *(document.unrendered_fields for document in documents)
    )
    max_length, has_training_length = corpus.plan.max_length, "max_length" in training_record
    training_length = training_record.get("max_length") or float("inf")
    truncates_trained_tokens = bool(
        has_training_length and corpus.truncated_records and (max_length or 0) < training_length
    )
    omits_trained_prompts = (
        training_record.get("score_on") == "all"
        and not corpus.plan.includes_prompts
        and any(len(document.prompt_positions) for document in corpus.documents)
    )
    return Coverage(
        scopes=list(corpus.scopes),
        is_truncation_known=has_training_length or max_length is not None,
        flags_omitting_trained_tokens=[
            flag
            for flag, omits in (("--max_length", truncates_trained_tokens), ("--score_on", omits_trained_prompts))
            if omits
        ],
        unaudited_fields=sorted(unaudited_fields),
        possibly_trained_columns=find_possibly_trained_columns(passages),
        rendering_note=_describe_rendering(corpus) if any(passage.has_prompt_columns for passage in passages) else None,
    )


def _describe_rendering(corpus: Corpus) -> str | None:
    if corpus.plan.includes_alternative:
        return (
            "The losses do not show whether training put prompt and response into the chat template, so both forms "
            "were audited. --chat_template selects one."
        )
    if not corpus.encoder.tokenizer.chat_template:
        return None
    preposition = "inside" if corpus.plan.rendering.chat_template else "without"
    return f"Prompt and response were scored {preposition} the chat template."
