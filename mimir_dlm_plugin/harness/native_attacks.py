"""Runs the attacks that only the hosted checkout has, with MIMIR's scoring loop and model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mimir_dlm_plugin.core.errors import AuditError, summarize_exception
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.results.schema import Result
from mimir_dlm_plugin.runs.scoring import ScoringOutput
from mimir_dlm_plugin.utils.files import sanitize_filename
from mimir_dlm_plugin.utils.stored_formats import infer_access

_ALIAS_PREFIX = "native_"


class NativeAttacks:
    def __init__(self, mimir: Any, names: list[str]) -> None:
        self.names = names
        self._get_mia_scores = mimir.get_mia_scores
        self._call_by_side: dict[str, tuple[dict[str, Any], Any, dict[str, Any]]] = {}

    def record_scoring_call(self, attackers: dict[str, Any], source: Any, kwargs: dict[str, Any]) -> None:
        """Record the arguments that `main` passed to `get_mia_scores` for one side."""
        self._call_by_side[MEMBER if kwargs["is_train"] else NONMEMBER] = (attackers, source, kwargs)

    def score(self, run: Run, data_by_side: dict[str, Sequence[Any]]) -> dict[str, ScoringOutput]:
        outputs: dict[str, ScoringOutput] = {}
        for name, attacker in self._call_by_side[MEMBER][0].items():
            if not any(result.name == name for result in run.attacks.values()):
                outputs |= self._score_attack(name, _AveragingAttacker(attacker), run, data_by_side)
        return outputs

    def _score_attack(
        self, name: str, attacker: Any, run: Run, data_by_side: dict[str, Sequence[Any]]
    ) -> dict[str, ScoringOutput]:
        batch_sizes: list[int] = []
        scores: dict[str, list[float]] = {}
        model = self._call_by_side[MEMBER][2]["target_model"].model
        with model.register_forward_hook(lambda _, __, output: batch_sizes.append(len(output.logits))):
            for side, (_, source, kwargs) in self._call_by_side.items():
                rows = [
                    row for row_side, row in zip(run.texts["side"], run.texts["row"], strict=True) if row_side == side
                ]
                data = {"records": [data_by_side[side][row - 1] for row in rows], "neighbors": None}
                # MIMIR skips an attack whose name starts with "ref".
                alias = _ALIAS_PREFIX + name if name.startswith("ref") else name
                try:
                    scores_by_key, _ = self._get_mia_scores(
                        data, {alias: attacker}, source, **kwargs | {"n_samples": None}
                    )
                except SystemExit:
                    # MIMIR exits after dumping one side's neighbours. Continue with the other side.
                    continue
                except Exception as error:
                    raise AuditError(
                        f"MIMIR's {name} failed ({summarize_exception(error)}). The other attacks are saved."
                    ) from error
                for key, values in scores_by_key.items():
                    if key != "loss":
                        scores.setdefault(sanitize_filename(key.removeprefix(_ALIAS_PREFIX)), []).extend(
                            map(float, values)
                        )
        return {
            key: ScoringOutput(_create_result(name, values, sum(batch_sizes), run)) for key, values in scores.items()
        }


class _AveragingAttacker:
    """Averages the per-neighbour values of MIMIR's neighbour attack, of which its loop would keep the minimum."""

    def __init__(self, attacker: Any) -> None:
        self._attacker = attacker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attacker, name)

    def attack(self, *args: Any, **kwargs: Any) -> float:
        value = self._attacker.attack(*args, **kwargs)
        return float(np.mean(value.tolist() if hasattr(value, "tolist") else value))


def _create_result(name: str, values: list[float], pass_count: int, run: Run) -> Result:
    scores = [-value if math.isfinite(value) else None for value in values]
    result = Result(name, scores, access=infer_access(name, {}), forward_passes={"target": pass_count}, origin="MIMIR")
    for side, row, score in zip(run.texts["side"], run.texts["row"], scores, strict=True):
        if score is None:
            result.left_out.append({"side": side, "row": row, "reason": "MIMIR gave no finite score"})
    if not all(map(len, run.split_by_membership(result.values))):
        raise AuditError(f"MIMIR's {name} returned no finite score for one of the sides. The other attacks are saved.")
    return result
