import argparse
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import torch

from benchmarks.common import WORK_DIRECTORY
from benchmarks.gpu import __doc__, start_up, throughput, white_box
from benchmarks.gpu.workload import create_workload
from mimir_dlm_plugin.utils.out_of_memory import release_memory

TEST_TIMEOUT_SECONDS = 450


def run_tests(workload, **_):
    """pytest prints each test's outcome as soon as it ends."""
    command = [sys.executable, "-m", "pytest", "tests/test_gpu.py", "-v", "--tb=short", "-n"]
    completed = subprocess.run(
        [*command, "0" if workload.device == "cpu" else "4"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"MIMIR_DLM_TEST_DEVICE": workload.device},
        timeout=TEST_TIMEOUT_SECONDS,
        check=True,
    )
    yield {"exit_status": completed.returncode}


PARTS = {
    "tests": run_tests,
    "dense": throughput.time_dense_model,
    "variants": throughput.time_lora_and_blocks,
    "experts": throughput.time_experts,
    "sama": throughput.time_plain_sama,
    "update": white_box.time_update,
    "start_up": start_up.time_start_up,
}


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--compile", choices=("on", "off"), default="on", help="on is what a long audit does")
    parser.add_argument("--tiny", action="store_true", help="use tiny models, to rehearse with --device cpu")
    parser.add_argument("--out", type=Path, default=WORK_DIRECTORY, help="the directory of gpu.jsonl")
    arguments = parser.parse_args(argv)
    if unknown_parts := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown_parts)}")
    workload, has_failed = create_workload(arguments.device, arguments.tiny), False
    device_name = "cpu" if arguments.device == "cpu" else torch.cuda.get_device_name(arguments.device)
    arguments.out.mkdir(parents=True, exist_ok=True)

    def write_result(part, result):
        line = json.dumps({"part": part, **result, "device": device_name, "torch": torch.__version__})
        print(json.loads(line, parse_float=lambda text: float(f"{float(text):.4g}")), flush=True)
        with (arguments.out / "gpu.jsonl").open("a") as file:
            print(line, file=file)

    for part in arguments.parts or PARTS:
        try:
            for result in PARTS[part](workload, compile=arguments.compile):
                write_result(part, result)
        except Exception as error:
            traceback.print_exc()
            write_result(part, {"error": repr(error)})
            has_failed = True
        release_memory()
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
