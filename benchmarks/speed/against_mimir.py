"""Timings against MIMIR, from the checkout at MIMIR_CHECKOUT."""

import json
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
lazy from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks.common import SHARED_DIRECTORY
from benchmarks.speed.timing import ROUND_COUNT, measure_seconds, print_ratio, time_interleaved
from mimir_dlm_plugin.harness.checkout import import_run_module
from mimir_dlm_plugin.metrics import roc
from mimir_dlm_plugin.mimir_io import result_writer


def get_run_py_path():
    return Path(os.environ["MIMIR_CHECKOUT"]).resolve() / "run.py"


def run_process(side_size, *arguments):
    """Run six attacks on `side_size` members and non-members of pubmed, in a temporary directory."""
    lines = (SHARED_DIRECTORY / "corpus/pubmed.jsonl").read_bytes().splitlines(keepends=True)
    config = {
        "experiment_name": "speed",
        "base_model": "distilbert/distilgpt2",
        "dataset_member": "the_pile",
        "dataset_nonmember": "the_pile",
        "presampled_dataset_member": "members.jsonl",
        "presampled_dataset_nonmember": "nonmembers.jsonl",
        "n_samples": side_size,
        "load_from_hf": False,
        "blackbox_attacks": ["loss", "ref", "zlib", "min_k", "min_k++", "recall"],
        "ref_config": {"models": ["openai-community/gpt2"]},
        "recall_config": {"num_shots": 1},
        "env_config": {"cache_dir": HF_HUB_CACHE, "data_source": ".", "device": "cpu", "device_aux": "cpu"},
    }
    files = {
        "members.jsonl": lines[:side_size],
        "nonmembers.jsonl": lines[side_size : 2 * side_size],
        "config.json": [json.dumps(config).encode()],
        # MIMIR imports these two and does not use them here.
        "hf_olmo.py": [],
        "openai.py": [],
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(b"".join(content))
        command = [sys.executable, *arguments, "--config", "config.json"]
        completed = subprocess.run(
            command, cwd=directory, env=os.environ | {"PYTHONPATH": directory}, capture_output=True
        )
    if completed.returncode:
        raise RuntimeError(completed.stderr.decode())


def run_hosted(side_size):
    run_process(side_size, "-m", "mimir_dlm_plugin", get_run_py_path(), "--no_controls")


def time_whole_process():
    seconds = time_interleaved(mimir=lambda: run_process(100, get_run_py_path()), hosted=lambda: run_hosted(100))
    print_ratio("MIMIR's run.py / our hosted run, whole process, 100 + 100 texts", seconds["mimir"], seconds["hosted"])


def time_hosting_overhead():
    seconds = time_interleaved(
        hosted=lambda: run_hosted(10),
        standalone=lambda: run_process(10, "-m", "mimir_dlm_plugin", "run", "--no_controls"),
    )
    print_ratio("Hosted / standalone, whole process, 10 + 10 texts", seconds["hosted"], seconds["standalone"])


def time_metrics():
    """MIMIR takes minutes per attack, so its time for one attack is measured once and multiplied by 20."""
    mimir, rng = import_run_module(get_run_py_path()), np.random.default_rng(0)
    mimir.config = types.SimpleNamespace(fpr_list=[0.001, 0.01], pretokenized=False)
    attacks = [(rng.normal(0.5, 1, 10_000), rng.normal(0, 1, 10_000)) for _ in range(20)]

    def compute_plugin_metrics():
        for sides in attacks:
            result_writer.compute_mimir_metrics(*sides, mimir.config.fpr_list)
            roc.estimate_auc(*sides)
            roc.compute_leak_p_value(*sides)
            for fpr in (0.1, 0.01, 0.001):
                roc.estimate_tpr(*sides, fpr)

    scores = [{"attack": (-side).tolist()} for side in attacks[0]]
    mimir_seconds = 20 * measure_seconds(lambda: mimir.compute_metrics_from_scores(*scores, [], [], 10_000))
    print_ratio(
        "MIMIR's metrics / mimir-dlm, 20 attacks x 20,000 texts",
        [mimir_seconds] * ROUND_COUNT,
        time_interleaved(plugin=compute_plugin_metrics)["plugin"],
    )
