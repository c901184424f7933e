"""Infers how the trainer rendered the rows, from the models' losses on a sample that is drawn without labels.

Training lowers the loss most in the form that it saw. Two signs of that are compared for each open choice: the target's
loss, and its gain over the reference. If they disagree about the chat template, both forms are audited.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.runs.loss_comparison import compute_z_score, measure_losses
from mimir_dlm_plugin.tokenization.chat_template import ChatTemplateError
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.plan import TokenizationPlan
from mimir_dlm_plugin.tokenization.rendering import Rendering
from mimir_dlm_plugin.utils.distributed import get_distributed_context

_SAMPLE_SIZE = 64
_MIN_Z_SCORE = 3.0
# The gain counts less, since it also rises wherever the reference is poor, and falls with overfitting.
_LOSS_WEIGHT = 2.0
# The template comes first, since the other options apply only inside it.
_OPTIONS = ("chat_template", "standardize_roles", "add_special_tokens")


class RenderingSelector:
    def __init__(self, corpus: Corpus, stated_options: Collection[str]) -> None:
        """`stated_options` are the fields of `Rendering` that are known and must not be inferred."""
        self._corpus, self._options = corpus, [option for option in _OPTIONS if option not in stated_options]
        records = {record.sha256: record for record in corpus.records}
        self._passages = [passage for digest in sorted(records) for passage in records[digest].passages]

    @property
    def has_open_choice(self) -> bool:
        rendering = self._corpus.plan.rendering
        return any(self._encode_sample(rendering, _toggle(rendering, option)) for option in self._options)

    def select_plan(self, models: Mapping[str, Model], executor: QueryExecutor) -> TokenizationPlan:
        plan = self._corpus.plan
        for option in self._options:
            candidate = _toggle(plan.rendering, option)
            sample = self._encode_sample(plan.rendering, candidate)
            if not sample:
                continue
            current, toggled = (measure_losses(documents, models, executor) for documents in zip(*sample, strict=True))
            # Each is positive for a text that favours the candidate.
            loss_margins, gain_margins = current.target - toggled.target, toggled.gain - current.gain
            z_score = compute_z_score(_LOSS_WEIGHT * loss_margins + gain_margins)
            is_better = z_score > _MIN_Z_SCORE
            if option == "chat_template":
                sign = 1 if is_better else -1
                is_contradicted = (
                    min(compute_z_score(sign * margins) for margins in (loss_margins, gain_margins)) < -_MIN_Z_SCORE
                )
                plan = replace(plan, includes_alternative=is_contradicted or abs(z_score) <= _MIN_Z_SCORE)
            plan = replace(plan, rendering=candidate) if is_better else plan
        # Rounding differs between devices, and every process must score the same tokens.
        return get_distributed_context().gather(plan)[0]

    def _encode_sample(self, first: Rendering, second: Rendering) -> list[tuple[Document, Document]]:
        """Return pairs of documents for the sampled passages that the two renderings tokenize differently."""
        corpus, pairs = self._corpus, []
        changes_template = first.chat_template != second.chat_template

        def is_affected(passage: Passage) -> bool:
            return passage.has_prompt_columns if changes_template else bool(passage.messages or passage.prompt)

        for passage in [passage for passage in self._passages if is_affected(passage)][:_SAMPLE_SIZE]:
            try:
                left, right = (
                    corpus.encoder.encode(passage, corpus.seed, corpus.plan.max_length, one) for one in (first, second)
                )
            except ChatTemplateError:
                return []
            if (
                len(left.positions)
                and len(right.positions)
                and (left.seed, left.is_framed) != (right.seed, right.is_framed)
            ):
                pairs.append((left, right))
        return pairs


def _toggle(rendering: Rendering, option: str) -> Rendering:
    changes: dict[str, Any] = {option: not getattr(rendering, option)}
    return replace(rendering, **changes)
