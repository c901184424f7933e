"""The statistics of a whole run: metrics, significance, outliers and calibrated decisions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mimir_dlm_plugin.core.token_scores import WHOLE_TEXT
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.metrics import epsilon, means, roc, tails
from mimir_dlm_plugin.metrics.roc import Estimate
from mimir_dlm_plugin.results.canaries import CanaryLevel, summarize_canaries
from mimir_dlm_plugin.results.duplicates import Duplicates
from mimir_dlm_plugin.results.schema import NO_LABELS, SHADOW_LABELS, TARGET_LABELS, Result, RunRecord
from mimir_dlm_plugin.results.statistics import Calibration, Metrics, MetricsByKey
from mimir_dlm_plugin.tokenization.scopes import RESPONSE

SIGNIFICANCE_LEVEL = 0.05
# The fraction of the significance level that is allocated to the search over windows.
_WINDOW_LEVEL_FRACTION = 0.25
_CONTROL_SIGNIFICANCE_LEVEL = 0.02
# Out-of-fold scores are not independent: on permuted labels they reject at the 1% level two to three times as often.
_FOLD_DEPENDENCE_FACTOR = 3
# The false positives of weak attacks would hide what a strong one detects. A memorised text outweighs this prior.
_DOMINATED_WEIGHT = 1e-4


@dataclass(frozen=True)
class Analysis:
    run: RunRecord

    @cached_property
    def duplicates(self) -> Duplicates:
        return Duplicates.from_groups(self.run.alike, self._candidate_mask)

    @cached_property
    def _candidate_mask(self) -> Array:
        return self.run.candidate_mask

    def split_included_scores(self, scores: Array, mask: Array | bool = True) -> tuple[Array, Array]:
        """Return the candidates' and the non-members' scores, for the records that the statistics count."""
        is_included = ~np.isnan(scores) & self.duplicates.is_counted & mask
        return scores[is_included & self._candidate_mask], scores[is_included & ~self._candidate_mask]

    def _compute_metrics(self, key: str, result: Result) -> Metrics:
        return Metrics.compute(key, result, *self.split_included_scores(result.values))

    @cached_property
    def controls(self) -> dict[str, Metrics]:
        return {key: self._compute_metrics(key, result) for key, result in self.run.controls.items()}

    @cached_property
    def _whole_text_metrics(self) -> list[Metrics]:
        return [self._compute_metrics(key, result) for key, result in self.run.attacks.items() if not result.window]

    @cached_property
    def tested_attacks(self) -> list[Metrics]:
        """The attacks that queried the target, on whole texts."""
        return [metrics for metrics in self._whole_text_metrics if not metrics.result.is_target_independent]

    @cached_property
    def _window_count(self) -> int:
        return sum(len(metrics.result.window_scores or ()) for metrics in self.tested_attacks)

    @cached_property
    def _whole_set_test_level(self) -> float:
        """The significance level of the set-level test. `score` allocates the other half to per-text flags."""
        return SIGNIFICANCE_LEVEL if self.run.labelled else SIGNIFICANCE_LEVEL / 2

    def _is_significant(self, metrics: Metrics) -> bool:
        fraction = 1 - _WINDOW_LEVEL_FRACTION if self._window_count else 1
        return metrics.p_leak * len(self.tested_attacks) < fraction * self._whole_set_test_level

    @cached_property
    def searched_windows(self) -> list[Metrics]:
        """For each attack, the significant window with the highest AUC, if it improves on the whole-text result."""
        selected_windows = []
        for parent in self.tested_attacks:
            level = _WINDOW_LEVEL_FRACTION * self._whole_set_test_level / max(self._window_count, 1)
            auc_by_key = {
                key: roc.compute_auc_and_error(*class_scores)
                for key, scores in self._iterate_windows(parent)
                if all(map(len, class_scores := self.split_included_scores(scores)))
                and roc.compute_leak_p_value(*class_scores) < level
            }
            if auc_by_key:
                key, (auc, standard_error) = max(auc_by_key.items(), key=lambda item: item[1][0])
                if not self._is_significant(parent) or auc - standard_error > parent.auc.value:
                    selected_windows.append(self._compute_metrics(key, self.run.get_result(key)))
        return selected_windows

    @cached_property
    def significant_windows(self) -> list[Metrics]:
        """`searched_windows`, and the results of attacks that were run again on texts truncated to a window."""
        stored_windows = {
            key: self._compute_metrics(key, result) for key, result in self.run.attacks.items() if result.window
        }
        windows = ({metrics.key: metrics for metrics in self.searched_windows} | stored_windows).values()
        return [metrics for metrics in windows if not metrics.result.is_target_independent]

    def _iterate_windows(self, parent: Metrics) -> Iterator[tuple[str, Array]]:
        for name, scores in (parent.result.window_scores or {}).items():
            yield f"{parent.key}@{name}", np.array(scores, dtype=float)

    @cached_property
    def attacks(self) -> dict[str, Metrics]:
        """The metrics by result key. Significant windows follow the attacks, with keys such as `rarity@first16`."""
        return MetricsByKey(
            (metrics.key, metrics) for metrics in (*self._whole_text_metrics, *self.significant_windows)
        )

    @property
    def target_dependent_attacks(self) -> list[Metrics]:
        return [*self.tested_attacks, *self.significant_windows]

    @cached_property
    def significant_attacks(self) -> list[Metrics]:
        """The significant attacks and windows, with the family-wise error rate controlled over all of them."""
        return [*filter(self._is_significant, self.tested_attacks), *self.searched_windows]

    @cached_property
    def separating_controls(self) -> list[Metrics]:
        """The controls that distinguish the two sets without the target. They share one significance level."""
        target_independent_attacks = [
            metrics for metrics in self._whole_text_metrics if metrics.result.is_target_independent
        ]
        controls = [*self.controls.values(), *target_independent_attacks]
        level = _CONTROL_SIGNIFICANCE_LEVEL / max(len(controls), 2)

        def compute_p_value(control: Metrics) -> float:
            # Test a cross-validated classifier one-sided, since it can fall below chance with no difference in the
            # data. Test a fixed score two-sided.
            if control.result.knowledge == TARGET_LABELS:
                return control.p_leak * _FOLD_DEPENDENCE_FACTOR
            return 2 * min(control.p_leak, control.p_inverted)

        return [control for control in controls if compute_p_value(control) < level]

    @property
    def primary_attack(self) -> Metrics:
        """The attack with the highest AUC."""
        return max(self.target_dependent_attacks or self.attacks.values(), key=lambda metrics: metrics.auc.value)

    def _iterate_score_columns(self, attacks: list[Metrics]) -> Iterator[tuple[Array, float]]:
        """Yield the scores of each attack and window, with a prior weight that an attack's windows share."""
        for metrics in attacks:
            yield metrics.result.values, 1
            for _, scores in self._iterate_windows(metrics):
                yield scores, 1 / len(metrics.result.window_scores or ())

    @cached_property
    def outliers(self) -> list[int]:
        """The first copies of the few candidates that score far above the non-members, as indices into `texts`."""
        attacks = [metrics for metrics in self.tested_attacks if metrics.result.knowledge != TARGET_LABELS]
        # Without a reference, any text that is easy to predict is an outlier.
        attacks = [metrics for metrics in attacks if metrics.result.reference] or attacks
        columns = [scores for metrics in attacks for scores in self._iterate_shrunk_scores(metrics.result)]
        is_outlier = np.zeros(len(self._candidate_mask), dtype=bool)
        for scores in columns:
            # A record that is also listed as a non-member may still be memorised.
            indices = np.flatnonzero(self._candidate_mask & self.duplicates.is_first_copy & ~np.isnan(scores))
            is_outlier[indices] |= tails.find_outliers(
                scores[indices], self.split_included_scores(scores)[1], len(columns)
            )
        return np.flatnonzero(is_outlier).tolist()

    def _iterate_shrunk_scores(self, result: Result) -> Iterator[Array]:
        token_counts = self.run.token_counts.get(result.scope, {WHOLE_TEXT: [1] * len(result.scores)})
        for window, scores in ({WHOLE_TEXT: result.scores} | (result.window_scores or {})).items():
            counts = np.array(token_counts.get(window, token_counts[WHOLE_TEXT]))
            yield tails.shrink_short_texts(np.array(scores, dtype=float), counts)

    @cached_property
    def combined_scores(self) -> Array:
        """For each text, its highest tail score over the attacks, scopes and windows."""
        columns = list(self._iterate_score_columns(self.tested_attacks or self._whole_text_metrics))
        if len(columns) == 1:
            return columns[0][0]
        combined = np.full(len(self._candidate_mask), np.nan)
        best_attack = max(self.significant_attacks, key=lambda metrics: metrics.auc.value, default=None)
        # Without a significant attack the count is 0, so no column is dominated.
        best_scores = best_attack.result.values if best_attack else np.empty(0)
        best_count = self._count_top_candidates(self._compute_tail_scores(best_scores)) if best_attack else 0
        for scores, weight in columns:
            tail_scores = self._compute_tail_scores(scores)
            # Attacks of similar strength keep equal weights, because selecting among them would bias the p-values.
            is_dominated = (
                self._count_top_candidates(tail_scores) < best_count
                and self.compare_scores(best_scores, scores)[0].low > 0
            )
            tail_scores += math.log(weight)
            if is_dominated:
                tail_scores[~np.isnan(best_scores)] += math.log(_DOMINATED_WEIGHT)
            combined = np.fmax(combined, tail_scores)
        return combined[self.duplicates.representatives]

    def _compute_tail_scores(self, scores: Array) -> Array:
        """The result is NaN for unscored texts, and for all copies of a text but the first."""
        is_distinct = ~np.isnan(scores) & self.duplicates.is_first_copy
        is_candidate, is_nonmember = is_distinct & self._candidate_mask, is_distinct & ~self._candidate_mask
        tail_scores = np.full(len(scores), np.nan)
        tail_scores[is_candidate], tail_scores[is_nonmember] = tails.compute_tail_scores(
            scores[is_candidate], scores[is_nonmember]
        )
        return tail_scores

    def _count_top_candidates(self, tail_scores: Array) -> int:
        return tails.count_top_percentile(tail_scores[self._candidate_mask])

    def _calibrate(self, scores: Array) -> Calibration:
        return Calibration.compute(scores, self._candidate_mask, self.duplicates, self.run.settings["fdr"])

    @cached_property
    def calibration(self) -> dict[str, Calibration]:
        """For `score`, the calibration of each individual attack."""
        if self.run.labelled:
            return {}
        return {key: self._calibrate(metrics.result.values) for key, metrics in self.attacks.items()}

    @cached_property
    def decision(self) -> Calibration | None:
        """For `score`, the calibration of the combined scores, which determines the verdict."""
        return None if self.run.labelled else self._calibrate(self.combined_scores)

    @property
    def has_significant_flags(self) -> bool:
        return bool(
            self.tested_attacks
            and self.decision
            and self.decision.p_any <= SIGNIFICANCE_LEVEL - self._whole_set_test_level
        )

    @cached_property
    def epsilon_attacks(self) -> list[Metrics]:
        """The attacks whose scores are independent of the membership labels, as the epsilon bound requires."""
        if not (self.run.labelled and self.run.data["random_assignment"]):
            return []
        attacks = [metrics for metrics in self.tested_attacks if metrics.result.knowledge in (NO_LABELS, SHADOW_LABELS)]
        return [metrics for metrics in attacks if metrics.members + metrics.nonmembers]

    @cached_property
    def epsilon(self) -> float | None:
        """A lower bound at 95% confidence; None unless membership was assigned at random."""
        attacks = self.epsilon_attacks
        bounds = (
            epsilon.compute_lower_bound(
                metrics.member_scores, metrics.nonmember_scores, SIGNIFICANCE_LEVEL / len(attacks)
            )
            for metrics in attacks
        )
        return max(bounds, default=None)

    @cached_property
    def canaries(self) -> list[CanaryLevel]:
        return summarize_canaries(self.run.canaries)

    def estimate_token_mean(self, values: Array) -> tuple[Estimate, float] | None:
        """Return the mean of the counted non-members' `values` by token, and its p-value. None for fewer than 2."""
        token_counts = np.array(self.run.token_counts.get(RESPONSE, {}).get(WHOLE_TEXT, [1] * len(values)), dtype=float)
        weights = self.split_included_scores(token_counts, ~np.isnan(values))[1]
        return (
            means.estimate_weighted_mean(self.split_included_scores(values)[1], weights) if len(weights) > 1 else None
        )

    @cached_property
    def held_out_loss(self) -> dict[str, Estimate]:
        """For "target" and each reference's label, the training objective on the non-members, in nats per token."""
        return {
            key: result[0]
            for key, losses in self.run.held_out_loss.items()
            if (result := self.estimate_token_mean(np.array(losses, dtype=float)))
        }

    def compare(self, first: str, second: str) -> tuple[Estimate, float]:
        """Return the AUC of `first` minus that of `second` on the records both scored, and the two-sided p-value."""
        return self.compare_scores(self.run.get_result(first).values, self.run.get_result(second).values)

    def compare_scores(self, first: Array, second: Array) -> tuple[Estimate, float]:
        """As `compare`, for two arrays that have a score for each of this run's texts."""
        class_scores = [self.split_included_scores(values, ~np.isnan(first + second)) for values in (first, second)]
        return (
            roc.compute_paired_difference(*class_scores)
            if all(map(len, class_scores[0]))
            else (Estimate(0.0, -1.0, 1.0), 1.0)
        )
