import argparse

import transformers

from benchmarks.speed import __doc__, against_mimir, engine, sweep, wide
from mimir_dlm_plugin.utils.hub import clamp_hub_timeouts

parts = {
    "released": engine.time_released_sama,
    "floor": engine.time_attack_overhead,
    "sharing": engine.time_shared_passes,
    "to_samas_auc": engine.time_rarity_against_sama,
    "trajectory": engine.time_trajectory,
    "llada_shaped": engine.time_llada_shape,
    "whole_process": against_mimir.time_whole_process,
    "hosting": against_mimir.time_hosting_overhead,
    "metrics": against_mimir.time_metrics,
    "sweep": sweep.time_sweep,
    "commands": wide.time_commands,
    "overhead": wide.time_api_overhead,
}
parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
arguments = parser.parse_args()
clamp_hub_timeouts()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
for name in arguments.parts or parts:
    parts[name]()
