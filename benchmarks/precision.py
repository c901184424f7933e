"""Compares the scores of an audit in bfloat16 with those in float32."""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from benchmarks.common import print_table
from mimir_dlm_plugin.metrics import roc
from mimir_dlm_plugin.results.findings import format_estimate


class Float32Accumulation(TorchFunctionMode):
    """Emulates a GPU's bfloat16 products: sum in float32, round once. Native bfloat16 is far slower on most CPUs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and args[0].dtype == torch.bfloat16:
            return function(*(tensor if tensor is None else tensor.float() for tensor in args)).bfloat16()
        return function(*args, **kwargs or {})


def print_precision_table(float32_summary, bfloat16_summary):
    rows, runs = [], (bfloat16_summary.run, float32_summary.run)
    # `Summary.attacks` also has token windows, which the two runs select independently.
    for key in (metrics.key for metrics in bfloat16_summary.tested_attacks):
        auc_difference = roc.compute_paired_difference(*(run.scores(key) for run in runs))[0]
        correlation = np.corrcoef(*(run.attacks[key].values for run in runs))[0, 1]
        rows.append(
            [
                key,
                f"{float32_summary.attacks[key].auc.value:.3f}",
                f"{bfloat16_summary.attacks[key].auc.value:.3f}",
                format_estimate(auc_difference),
                f"{correlation:.3f}",
            ]
        )
    print_table("bfloat16", ["Attack", "float32", "bfloat16", "Change in AUC", "Correlation of scores"], rows)
