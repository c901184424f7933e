"""Audits of many short texts on tiny models, and released SAMA on a CPU. Finished measurements are reused."""

import argparse
import contextlib
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import transformers

import mimir_dlm_plugin as dlm
from benchmarks.common import BASE_MODEL, WORK_DIRECTORY, print_table, read_corpus
from benchmarks.speed.engine import RELEASED_SAMA, audit_networks, load_tokenizer
from benchmarks.speed.plain import run_plain_sama
from benchmarks.speed.timing import format_median_and_range, time_interleaved
from benchmarks.speed.wide import build_checkpoint, create_sentences, run_cli, write_jsonl
from mimir_dlm_plugin.engine.reducers import TokenReducer
from mimir_dlm_plugin.engine.runner import Runner
from mimir_dlm_plugin.probes import compute_interior_rates
from mimir_dlm_plugin.runs import audit
from mimir_dlm_plugin.utils.files import read_json, write_json
from mimir_dlm_plugin.utils.hub import clamp_hub_timeouts

WORD_COUNT_RANGE = (8, 24)


def create_inputs(directory, text_count):
    """Return the paths of a target, a reference, members and non-members."""
    return [build_checkpoint("llada", directory / f"model{seed}", seed) for seed in (0, 1)] + [
        write_jsonl(directory / f"{seed}.jsonl", create_sentences(text_count // 2, seed, WORD_COUNT_RANGE))
        for seed in (0, 1)
    ]


def time_run(text_count, *options, resumes=False):
    """Return the seconds and the peak megabytes of a whole process, and of one that finds only the cache."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        flags = ("--target_model", "--ref_model", "--members", "--nonmembers")
        arguments = [f"{flag}={path}" for flag, path in zip(flags, create_inputs(directory, text_count), strict=True)]
        measurements = [run_cli("run", *arguments, *options, "--out", directory / "first")]
        if resumes:
            shutil.copytree(directory / "first/queries", directory / "second/queries")
            measurements.append(run_cli("run", *arguments, *options, "--out", directory / "second"))
    return measurements


@contextlib.contextmanager
def record_seconds(owner, name):
    original, seconds = getattr(owner, name), []

    def call_and_record(*arguments, **options):
        start = time.perf_counter()
        result = original(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(owner, name, call_and_record):
        yield seconds


def time_engine(text_count, attack):
    """Return the milliseconds a pass of scoring, without and with the model's layers and head."""
    with tempfile.TemporaryDirectory() as directory:
        target, reference, *sides = create_inputs(Path(directory), text_count)
        options = {"ref_model": reference, "attacks": attack, "no_controls": True, "quiet": True}
        dlm.audit(target, *sides, max_texts=2, **options)
        with (
            record_seconds(audit, "measure_sharded") as total,
            record_seconds(Runner, "compute_hidden_states") as layers,
            record_seconds(TokenReducer, "reduce") as head,
        ):
            pass_count = dlm.audit(target, *sides, **options).passes_run
    return [1000 * seconds / pass_count for seconds in (sum(total) - sum(layers) - sum(head), sum(total))]


def time_released_sama(text_count):
    """The speed does not depend on the weights, so the target is the reference with another bias."""
    clamp_hub_timeouts()
    networks = [transformers.AutoModelForMaskedLM.from_pretrained(BASE_MODEL) for _ in range(2)]
    networks[0].lm_head.dense.bias.data += 0.01
    texts, rates = read_corpus("uspto")[-text_count:], compute_interior_rates(0.05, 0.5, 4)
    return time_interleaved(
        plain=lambda: run_plain_sama(networks, load_tokenizer(), texts, rates, 8),
        plugin=lambda: audit_networks(networks, texts, RELEASED_SAMA),
    )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.speed.large", description=__doc__)
    parser.add_argument("--texts", type=int, default=100_000, help="the size of the largest audit")
    parser.add_argument("--sama_texts", type=int, default=24)
    arguments = parser.parse_args()
    path, text_count = WORK_DIRECTORY / "large_audits.json", arguments.texts
    results = read_json(path) if path.exists() else {}

    def measure_once(function, *inputs, **options):
        key = " ".join(map(str, [function.__name__, *inputs]))
        if key not in results:
            results[key] = function(*inputs, **options)
            write_json(path, results, indent=2)
            print(key, results[key], flush=True)
        return results[key]

    def format_resume(first, resumed):
        return f"{resumed[0]:.1f} s / {first[0]:.1f} s = {resumed[0] / first[0]:.1%}"

    rows = []
    for attack in ("ref", "sama"):
        overhead, total = measure_once(time_engine, text_count // 100, attack)
        rows.append([f"Overhead a pass, `{attack}`", f"{overhead:.3f} ms ({total:.3f} ms with the model)"])
    (small,) = measure_once(time_run, text_count // 10, "--attack=ref")
    large, resumed = measure_once(time_run, text_count, "--attack=ref", resumes=True)
    default_runs = measure_once(time_run, text_count // 10, resumes=True)
    seconds = measure_once(time_released_sama, arguments.sama_texts)
    ratios = [plain / plugin for plain, plugin in zip(seconds["plain"], seconds["plugin"], strict=True)]
    comparison = f"`ref`, {text_count:,} texts against {text_count // 10:,}"
    rows += [
        [f"{comparison}: time", f"{large[0]:.1f} s / {small[0]:.1f} s = {large[0] / small[0]:.1f}x"],
        [f"{comparison}: peak memory", f"{large[1]:.0f} MB - {small[1]:.0f} MB = {large[1] - small[1]:.0f} MB"],
        [f"Resuming `ref`, {text_count:,} texts", format_resume(large, resumed)],
        [f"Resuming the default attacks, {text_count // 10:,} texts", format_resume(*default_runs)],
        [
            f"Plain SAMA / released SAMA, {arguments.sama_texts} texts of uspto",
            " / ".join(f"{statistics.median(values):.1f} s" for values in seconds.values())
            + f" = {format_median_and_range(ratios, 'x')}",
        ],
    ]
    print_table("Large audits on a CPU", ["Measurement", "Result"], rows)


if __name__ == "__main__":
    main()
