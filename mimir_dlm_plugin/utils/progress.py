"""Progress bars."""

import sys

from tqdm import tqdm

from mimir_dlm_plugin.utils.distributed import is_main_process


def create_progress_bar(title: str, total: int, unit: str, *, silent: bool) -> tqdm:
    # Update less often when stderr is a log file.
    update_interval_seconds = 0.1 if sys.stderr.isatty() else 30
    return tqdm(
        desc=title,
        total=total,
        unit=unit,
        disable=silent or not is_main_process(),
        mininterval=update_interval_seconds,
        smoothing=0.05,
    )
