"""LiRA, the likelihood-ratio attack (Carlini et al., 2022, arXiv 2112.03570).

The offline score is the paper's one-sided z-score; the authors' code uses the two-sided density instead. The centre is
the paper's mean, or that code's median. `unit=token` treats a text's tokens as that code treats an image's
augmentations: each has its own Gaussians, and the scores are averaged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mimir_dlm_plugin.core.attack import Setup
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import option
from mimir_dlm_plugin.core.token_scores import TokenScore
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.reference_probes import ReferenceLogProbs, ReferenceSetAttack

# Float32 does not resolve a log probability above this value, whose logit would be infinite at 0.
_MAX_LOG_PROB = -1e-6
_MIN_STD = 1e-3


@dataclass(frozen=True)
class LiRA(ReferenceSetAttack):
    """The target's confidence, tested against Gaussians that are fitted to several references."""

    name = "lira"
    variance: str = option("global", "`individual` needs dozens of references", choices=("global", "individual"))
    signal: str = option("logit", "the scale of the probability", choices=("logit", "log"))
    unit: str = option("text", "what each Gaussian is fitted to", choices=("text", "token"))
    centre: str = option("mean", "the estimate of each Gaussian's mean", choices=("mean", "median"))

    def prepare(self, setup: Setup) -> Self:
        if len(setup.reference_roles) < 2:
            raise AuditError(
                "lira needs at least 2 distinct references that were fine-tuned like the target, but has 1. Repeat "
                "--ref_model, or pass lira:shadows=DIR from `mimir-dlm shadow --attack lira`."
            )
        return super().prepare(setup)

    def check_model_counts(self, in_count: int, out_count: int) -> None:
        if self.variance == "individual" and (out_count < 2 or (self.online and in_count < 2)):
            raise AuditError(
                f"lira:variance=individual needs 2 OUT models for each text, and 2 IN models if online=true, but has "
                f"{out_count} and {in_count}. Add references, or use variance=global."
            )

    def aggregate(self, values: Sequence[ReferenceLogProbs]) -> list[float]:
        target = np.concatenate([self._compute_signal(value.target) for value in values])
        out_signals = np.hstack([self._compute_signal(value.out_models) for value in values])
        out_z_scores, out_std = self._standardize(target, out_signals, out_signals.std())
        evidence = out_z_scores
        if self.online:
            in_signals = np.hstack([self._compute_signal(value.in_models) for value in values])
            # As in the authors' code, both Gaussians have the same global variance.
            in_z_scores, in_std = self._standardize(target, in_signals, out_signals.std())
            evidence = (out_z_scores**2 - in_z_scores**2) / 2 + np.log(out_std / in_std)
        if self.unit == "text":
            return evidence.tolist()
        ends = np.cumsum([len(value.positions) for value in values])
        return [
            TokenScore(value.positions, token_evidence)
            for value, token_evidence in zip(values, np.split(evidence, ends[:-1]), strict=True)
        ]

    def _compute_signal(self, log_probs: Array) -> Array:
        if self.unit == "text":
            log_probs = log_probs.mean(-1, keepdims=True)
        if self.signal == "log":
            return log_probs
        return log_probs - np.log(-np.expm1(np.minimum(log_probs, _MAX_LOG_PROB)))

    def _standardize(self, target: Array, signals: Array, global_std: float) -> tuple[Array, Array]:
        """Return the z-scores of `target` among `signals` (models, units), and the standard deviations."""
        centre = signals.mean(0) if self.centre == "mean" else np.median(signals, axis=0)
        std = np.maximum(global_std if self.variance == "global" else signals.std(0), _MIN_STD)
        return (target - centre) / std, std
