"""The time from process start until both models have run a batch, against a process that only loads them."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.workload import MASK_ID
from benchmarks.speed.timing import time_interleaved
from mimir_dlm_plugin.utils.out_of_memory import release_memory

LOAD_SCRIPT = """
import os, sys, transformers
networks = [transformers.AutoModelForCausalLM.from_pretrained(path, device_map=sys.argv[1]) for path in sys.argv[2:]]
networks[-1].lm_head.weight[0, 0].item()
os._exit(0)
"""
AUDIT_SCRIPT = """
import os, sys
from mimir_dlm_plugin.cli import main
from mimir_dlm_plugin.stock import StockAdapter
compute_states, adapter_ids = StockAdapter.hidden, set()
def exit_at_second_model(adapter, network, batch):
    states = compute_states(adapter, network, batch)
    adapter_ids.add(id(adapter))
    if len(adapter_ids) == 2:
        states.sum().item()
        os._exit(0)
    return states
StockAdapter.hidden = exit_at_second_model
sys.exit(main(sys.argv[1:]) or "The second model ran no batch.")
"""


def save_checkpoints(workload, directories):
    for directory, network in zip(directories, workload.create_pair(), strict=True):
        network.save_pretrained(directory)
        workload.tokenizer.save_pretrained(directory)


def time_start_up(workload, **_):
    with tempfile.TemporaryDirectory() as directory:
        target, reference, members, nonmembers = (
            Path(directory, name) for name in ("target", "reference", "members.txt", "nonmembers.txt")
        )
        save_checkpoints(workload, [target, reference])
        release_memory()
        texts = workload.create_texts("short", 8)
        members.write_text("\n".join(texts[0:4:2]))
        nonmembers.write_text("\n".join(texts[1:4:2]))
        arguments = ["run", "--base_model", target, "--ref_model", reference, "--members", members, "--quiet"]
        arguments += ["--nonmembers", nonmembers, "--mask_token_id", MASK_ID, "--device", workload.device]

        def run_script(*command):
            subprocess.run([sys.executable, "-c", *map(str, command)], check=True)

        seconds = time_interleaved(
            load=lambda: run_script(LOAD_SCRIPT, workload.device, target, reference),
            audit=lambda: run_script(AUDIT_SCRIPT, *arguments, "--out", tempfile.mkdtemp(dir=directory)),
        )
    ratios = [audit / load for audit, load in zip(seconds["audit"], seconds["load"], strict=True)]
    yield {"load_seconds": seconds["load"], "audit_seconds": seconds["audit"], "ratios": ratios}
