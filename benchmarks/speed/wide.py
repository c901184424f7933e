"""Times every command, attack and model family on tiny models, where this package's overhead dominates."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from safetensors.torch import load_file, save_file

import mimir_dlm_plugin as dlm
from benchmarks.common import SHARED_DIRECTORY, print_table
from mimir_dlm_plugin import registry

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.model_factory import (
    CAUSAL_CONFIGS,
    DIFFUSION_CONFIGS,
    MASKED_CONFIGS,
    build_checkpoint,
    build_mdlm_checkpoint,
    copy_golden_checkpoint,
    create_sentences,
    write_jsonl,
)

WORD_COUNT_RANGE = (4, 90)
GOLDEN_ONLY_FAMILIES = ("llada-moe", "llada2-moe")
# dllm's configs do not say which attention a model was trained with.
BLOCK_SIZES = {"a2d-qwen2": 0, "a2d-llama": 8}


def run_cli(*arguments):
    """Run the CLI, and return its duration in seconds and its peak memory in megabytes."""
    start = time.perf_counter()
    redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    child, peak_bytes = (
        psutil.Popen([sys.executable, "-m", "mimir_dlm_plugin", *map(str, arguments)], **redirections),
        0,
    )
    # Sampled, because the kernel's peak RSS for a child process starts at that of its parent.
    while child.poll() is None:
        peak_bytes = max(peak_bytes, child.memory_info().rss)
        time.sleep(0.02)
    if child.returncode:
        raise RuntimeError(f"The command with arguments {arguments} exited with status {child.returncode}.")
    return time.perf_counter() - start, peak_bytes / 2**20


def create_inputs(directory, text_count):
    target, reference = (build_checkpoint("llada", directory / f"model{seed}", seed) for seed in (0, 1))
    members, nonmembers = (
        write_jsonl(directory / f"{seed}.jsonl", create_sentences(text_count // 2, seed, WORD_COUNT_RANGE))
        for seed in (0, 1)
    )
    return ["--base_model", target, "--ref_model", reference, "--nonmembers", nonmembers], members


def time_commands():
    columns = []
    for text_count in (20, 2000):
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            flags, members = create_inputs(directory, text_count)
            pool = write_jsonl(directory / "pool.jsonl", create_sentences(max(text_count, 40), 2, WORD_COUNT_RANGE))
            arguments_by_command = {
                "--help": ["--help"],
                "list": ["list"],
                "run --dry_run": ["run", *flags, "--members", members, "--dry_run"],
                "run": ["run", *flags, "--members", members, "--out", directory / "run"],
                "add --attack ht": ["add", directory / "run", "--attack", "ht"],
                "report": ["report", directory / "run", "--out", directory / "page.html"],
                "score": ["score", *flags, "--texts", members, "--out", directory / "score"],
                "finetune": ["finetune", *flags[:2], "--members", members, "--out", directory / "tuned"],
                "shadow (8 features)": [
                    "shadow",
                    *flags[:2],
                    "--pool",
                    pool,
                    "--attack",
                    "trajectory:features=8",
                    "--out",
                    directory / "shadow",
                ],
            }
            columns.append([f"{run_cli(*arguments)[0]:.1f}" for arguments in arguments_by_command.values()])
    print_table(
        "Commands: seconds", ["Command", "20 texts", "2,000 texts"], zip(arguments_by_command, *columns, strict=True)
    )


def create_model_pair(family, directory):
    """Return a target and a reference with different weights."""
    reference = directory / "reference"
    if family in GOLDEN_ONLY_FAMILIES:
        copy_golden_checkpoint(SHARED_DIRECTORY, family, reference)
    elif family == "mdlm":
        build_mdlm_checkpoint(reference)
    else:
        build_checkpoint(family, reference)
    target = shutil.copytree(reference, directory / "target")
    weights = load_file(reference / "model.safetensors")
    save_file({name: 0.99 * tensor for name, tensor in weights.items()}, target / "model.safetensors")
    return target, reference


def time_api_overhead():
    texts = create_sentences(100, 0, WORD_COUNT_RANGE), create_sentences(100, 1, WORD_COUNT_RANGE)
    with tempfile.TemporaryDirectory() as directory_name:
        directory, rows = Path(directory_name), []
        families = ["llada", *MASKED_CONFIGS, *CAUSAL_CONFIGS, *DIFFUSION_CONFIGS, "mdlm", *GOLDEN_ONLY_FAMILIES]
        models = {family: create_model_pair(family, directory / family) for family in families}
        frequencies_path = write_jsonl(directory / "counts.jsonl", texts[0])
        option_suffixes = {"dc_pdd": f":frequencies={frequencies_path}", "ne": f":filler={models['llada'][1]}"}
        cases = [(family, "ref") for family in families] + [
            ("llada", attack) for attack in registry.load_registry().attacks if attack != "lira"
        ]
        for family, attack in cases:
            (target, reference), start = models[family], time.perf_counter()
            audit_options = {
                "ref_model": reference,
                "no_controls": True,
                "quiet": True,
                "block_size": BLOCK_SIZES.get(family),
            }
            pass_count = dlm.audit(
                target, *texts, attacks=attack + option_suffixes.get(attack, ""), **audit_options
            ).passes_run
            seconds = time.perf_counter() - start
            rows.append([family, attack, f"{seconds:.1f}", f"{1000 * seconds / pass_count:.2f}" if pass_count else ""])
    print_table("The Python API on 200 texts", ["Family", "Attack", "Seconds", "Milliseconds per pass"], rows)
