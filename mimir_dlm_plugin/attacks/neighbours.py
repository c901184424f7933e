"""The neighbourhood attack (Mattern et al., 2023).

The score uses the neighbours' mean loss; MIMIR uses the worst neighbour's. Neighbours that the data set provides are
used unchanged. Otherwise a masked model proposes substitutions under masks that partition the text, whereas the paper
runs it once per token with dropout on that token's embedding.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mimir_dlm_plugin.core.attack import Setup
from mimir_dlm_plugin.core.document import Document, TextSegment
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.probes import CoveringAttack, read_masks, sample_partition_masks, together
from mimir_dlm_plugin.readouts import TopTokens

FILLER = "filler"


@dataclass(frozen=True)
class Neighbours(CoveringAttack):
    """The mean loss of perturbed copies of the text minus the loss of the original."""

    name = "ne"
    count: int = option(20, "neighbours per text", low=1, high=256)
    swap: float = option(0.05, "the fraction of tokens substituted in a neighbour", low=0, high=1)
    top_k: int = option(10, "the number of most probable filler tokens to sample from", low=2, high=1000)
    filler: str = option(
        "FacebookAI/roberta-base", "the masked model that proposes substitutions; none if the data has neighbours"
    )

    def helpers(self) -> Mapping[str, str]:
        return {} if self.filler == "none" else {FILLER: self.filler}

    def prepare(self, setup: Setup) -> Self:
        if not self.helpers() and not all(doc.neighbours for doc in setup.pool):
            raise AuditError(
                "ne:filler=none requires neighbours from a MIMIR cache for every text, and some texts have none. "
                "Set ne:filler to a masked model."
            )
        return self

    def measure(self, doc: Document) -> Steps[float]:
        if self.helpers():
            neighbours = yield from self._generate_neighbours(doc)
        else:
            neighbours = [doc.rewrite([text]) for text in doc.neighbours[: self.count]]
        scorable_neighbours = [neighbour for neighbour in neighbours if len(neighbour.positions)] or [doc]
        original_loss, *neighbour_losses = yield from together(self.loss(doc), *map(self.loss, scorable_neighbours))
        return float(np.mean(neighbour_losses) - original_loss)

    def _generate_neighbours(self, doc: Document) -> Steps[list[Document]]:
        filler_encoder = doc.encoders[FILLER]
        if filler_encoder.has_compatible_vocabulary(doc.encoder):
            # An equal length and seed give the same masks as the original, so the mask sampling noise cancels.
            variants = yield from self._sample_substitutions(doc)
            return [replace(doc, tokens=tokens) for tokens in variants]
        responses = [filler_encoder.encode_segments([TextSegment(text)], doc.seed) for text in doc.responses]
        variants_by_response = yield from together(*map(self._sample_substitutions, responses))
        texts_by_response = [
            [filler_encoder.decode_with_substitutions(response, tokens) for tokens in response_variants]
            for response, response_variants in zip(responses, variants_by_response, strict=True)
        ]
        return [doc.rewrite(neighbour_texts) for neighbour_texts in zip(*texts_by_response, strict=True)]

    def _sample_substitutions(self, doc: Document) -> Steps[list[Array]]:
        variants = [doc.tokens.copy() for _ in range(self.count)]
        if not len(doc.positions):
            return variants
        masks = sample_partition_masks(doc, self.masks)
        positions = np.concatenate(masks)
        proposals = np.concatenate((yield from read_masks(doc, masks, TopTokens(self.top_k), FILLER)))
        is_regular_token = ~np.isin(proposals, list(doc.encoder.special_ids)) & (proposals < doc.encoder.size)
        is_allowed = is_regular_token & (proposals != doc.tokens[positions, None])
        substitutable_indices = np.flatnonzero(is_allowed.any(axis=1))
        rng = doc.random("ne")
        for tokens in variants:
            selected_indices = rng.permutation(substitutable_indices)[: max(1, round(self.swap * len(positions)))]
            is_eligible = is_allowed[selected_indices]
            proposal_indices = np.argmax(is_eligible * (1 + rng.random(is_eligible.shape)), axis=1)
            tokens[positions[selected_indices]] = proposals[selected_indices, proposal_indices]
        return variants
