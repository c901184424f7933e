"""Reads presampled texts."""

import json
from pathlib import Path


class Data:
    def __init__(self, name, config, presampled=None):
        self.config, self.path = config, presampled

    def load(self):
        lines = Path(self.path).read_text().splitlines()[self.config.skipped_row_count :]
        return [json.loads(line)[self.config.dataset_key] for line in lines]
