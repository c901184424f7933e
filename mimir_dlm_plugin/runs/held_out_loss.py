"""Measures the training objective on the non-members, as the model's quality beside its leakage."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from mimir_dlm_plugin.core.attack import Attack
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.query import REFERENCE, ROLE_SEPARATOR, TARGET, Steps
from mimir_dlm_plugin.core.texts import NONMEMBER
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.probes import read_masks
from mimir_dlm_plugin.runs.model_set import AttackBinding
from mimir_dlm_plugin.runs.scoring import Scorer
from mimir_dlm_plugin.runs.specs import Spec
from mimir_dlm_plugin.tokenization.corpus import Corpus


@dataclass(frozen=True)
class ObjectiveLoss(Attack):
    """An unbiased estimate of the loss per token: the negative ELBO, or the exact loss of a left-to-right model.

    The negative ELBO per token is the mean loss of k masked tokens, for k uniform from 1 to their number. The two masks
    have antithetic sizes, which cancels most of the variance that k causes.
    """

    name = "held-out loss"
    role: str = TARGET

    def measure(self, doc: Document) -> Steps[float]:
        masks = [doc.positions]
        if not doc.causal:
            rng = doc.random("objective")
            positions = rng.permutation(doc.positions)
            split_index = rng.integers(len(positions))
            masks = [np.sort(positions[: split_index + 1]), np.sort(positions[split_index:])]
        log_probs = yield from read_masks(doc, masks, role=self.role)
        return -float(np.mean([values.mean() for values in log_probs]))


class HeldOutLossScorer(Scorer):
    def __init__(self, loss_key: str, models: dict[str, Model], corpus: Corpus) -> None:
        """`loss_key` is the key in `RunRecord.held_out_loss`. The reference in `models` is measured, if any."""
        self.loss_key, key = loss_key, f"held-out loss of {loss_key}"
        attack = ObjectiveLoss(REFERENCE if REFERENCE in models else TARGET)
        super().__init__(AttackBinding(key, Spec(attack, key), models), corpus)
        documents = {
            index: document
            for index, document in self.job.documents.items()
            if corpus.records[corpus.record_indices[index]].side == NONMEMBER
        }
        self.job = replace(self.job, documents=documents)

    def _reduce_to_records(self, scores: Array, record_indices: tuple[int, ...]) -> list[float | None]:
        """The loss of a record with several passages is the mean over all their tokens."""
        token_counts = np.array([len(self.job.documents[index].positions) for index in sorted(self.job.documents)])
        totals, counts = (
            np.bincount(record_indices, weights, len(self._corpus.records)).tolist()
            for weights in (scores * token_counts, token_counts)
        )
        return [total / count if count else None for total, count in zip(totals, counts, strict=True)]


def create_loss_scorers(target: Model, references: Mapping[str, Model], corpus: Corpus) -> list[HeldOutLossScorer]:
    """A reference with another vocabulary or objective is omitted, since its loss is not comparable."""
    scorers = [HeldOutLossScorer(TARGET, {TARGET: target}, corpus)]
    for label, reference in references.items():
        if reference.encoder.has_compatible_vocabulary(target.encoder):
            loss_key = f"{REFERENCE}{ROLE_SEPARATOR}{label}" if label == TARGET else label
            scorers.append(HeldOutLossScorer(loss_key, {TARGET: target, REFERENCE: reference}, corpus))
    return scorers
