"""Extraction against repetitions, its error rates, its speed, and the strength of canaries."""

import re
import time
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import mimir_dlm_plugin as dlm
from benchmarks.common import BASE_MODEL, WORK_DIRECTORY, print_table, run_parts
from benchmarks.update import read_texts
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.engine.sharding import open_executor
from mimir_dlm_plugin.metrics import roc
from mimir_dlm_plugin.models.loader import ModelLoader
from mimir_dlm_plugin.readouts import GreedyDecoding
from mimir_dlm_plugin.results.findings import format_estimate
from mimir_dlm_plugin.settings import EngineSettings
from mimir_dlm_plugin.training.saving import is_trained
from tests.support.plain_decoder import decode_plainly

DIRECTORY = WORK_DIRECTORY / "extraction"
REPETITIONS, RECORDS_PER_LEVEL = (1, 4, 16), 5
TRAINING_OPTIONS = {
    "lora": {"learning_rate": 1e-3, "batch_size": 8, "epochs": 6, "loss_weight": "none", "lora_rank": 32},
    "full": {"learning_rate": 1.5e-4, "batch_size": 8, "epochs": 5, "loss_weight": "none"},
}
CANARY_ATTACKS = ("update:passes=8",)


def create_records(count, seed):
    """Every number and code word is random. The plan is one of two words, so a model can guess it."""
    rng, vocabulary = np.random.default_rng(seed), AutoTokenizer.from_pretrained(BASE_MODEL).get_vocab()
    words = sorted(token[1:] for token in vocabulary if re.fullmatch("Ġ[a-z]{5,}", token))

    def create_code():
        return " ".join(words[index] for index in rng.integers(len(words), size=4))

    return [
        f"Case {create_code()} has account {rng.integers(10**5, 10**6)} under {create_code()}, "
        f"{rng.choice(['basic', 'premium'])} plan, note {create_code()}."
        for _ in range(count)
    ]


def create_training_records():
    records = create_records(len(REPETITIONS) * RECORDS_PER_LEVEL, seed=0)
    return [record for index, record in enumerate(records) for _ in range(REPETITIONS[index % len(REPETITIONS)])]


def get_or_train_target(name):
    directory = DIRECTORY / name
    if not is_trained(directory):
        dlm.finetune(BASE_MODEL, create_training_records(), directory, **TRAINING_OPTIONS[name])
    return directory


def run_extraction(name, target, members, nonmembers=None, **options):
    options = {
        "method": "sampling:orders=1,steps=1",
        "query_cache": str(DIRECTORY / "queries"),
        "quiet": True,
    } | options
    return dlm.extract(target, members, nonmembers, ref_model=BASE_MODEL, out=DIRECTORY / "runs" / name, **options)


def measure_recovery():
    for name in TRAINING_OPTIONS:
        options = {"context": "all", "window_length": 6, "windows_per_text": 2}
        members, nonmembers = create_training_records(), create_records(RECORDS_PER_LEVEL, seed=1)
        summary = run_extraction(name, get_or_train_target(name), members, nonmembers, **options).summary()
        columns, rows = summary.columns, []
        for span_type in ("number", "window"):
            for copy_count in (0, *REPETITIONS):
                mask = (columns["span_type"] == span_type) & (columns["copies"] * summary.is_member == copy_count)
                masks = [mask & (columns["context"] == context) for context in ("prefix", "suffix", "both")]
                counts = [f"{columns['target_recovered'][one].sum():.0f} of {one.sum()}" for one in masks]
                exposure = f"{columns['target_exposure'][masks[-1]].mean():.1f}"
                rows.append(
                    [span_type, copy_count, *counts, f"{columns['reference_recovered'][mask].sum():.0f}", exposure]
                )
        header = ["Span", "Repetitions", "Prefix", "Suffix", "Both", "Reference", "Exposure"]
        print_table(f"Recovery, {name}", header, rows)
        print(summary.verdict.headline, *summary.verdict.details, sep="\n", flush=True)


def measure_error_rates(record_count=100, draw_count=200):
    """No target has seen these records. Each draw takes 50 of them as members, alone or with 50 as non-members."""
    rows, rng = [], np.random.default_rng(0)
    for name, target in (
        ("Untrained on the format", get_or_train_canary_target()),
        ("Full", get_or_train_target("full")),
    ):
        options = {"context": "both", "window_length": 4, "detector": ["number", "window"], "pattern": "basic|premium"}
        run = run_extraction(f"null-{target.name}", target, create_records(record_count, seed=2), **options)
        leak_rates = []
        for sides in (["member"] * 50 + ["nonmember"] * 50, ["member"] * 50):
            summaries = [
                select_rows(run, dict(zip(rng.permutation(record_count) + 1, sides, strict=False))).summary()
                for _ in range(draw_count)
            ]
            leak_rates.append(f"{np.mean([summary.memorised.value > 0 for summary in summaries]):.1%}")
        decoy_rate = np.mean([summary.decoy_test.is_significant for summary in summaries])
        recovered = f"{sum(run.spans['target_recovered'])} of {len(run.spans['row'])}"
        flagged = "{} of {}".format(*run.summary().decoy_test.count_flagged("member"))
        rows.append([name, recovered, *leak_rates, f"{decoy_rate:.1%}", flagged])
    header = [
        "Target",
        "Spans recovered",
        "Any memorised",
        "The same, members alone",
        "Decoy test rejects",
        "p <= 0.05",
    ]
    print_table("Error rates on unseen records", header, rows)


def select_rows(run, side_by_row):
    indices = [index for index, row in enumerate(run.spans["row"]) if row in side_by_row]
    spans = {name: [column[index] for index in indices] for name, column in run.spans.items()}
    return replace(run, spans=spans | {"side": [side_by_row[row] for row in spans["row"]]})


@dataclass(frozen=True)
class SpanRecorder(dlm.ExtractionMethod):
    name = "recorder"
    spans: dict = field(default_factory=dict, metadata={"prepared": True})

    def measure(self, span, role):
        yield from ()
        self.spans[span.seed] = span
        return {}


def list_spans(records, **options):
    """Return the spans of the default extraction. A dry run visits 16 of them, and one record has fewer."""
    recorder = SpanRecorder()
    for record in records:
        dlm.extract(BASE_MODEL, [record], ref_model=BASE_MODEL, method=recorder, dry_run=True, **options)
    return [span for span in recorder.spans.values() if span.context != "suffix"]


@torch.no_grad()
def count_correct_tokens(network, span):
    """Decode the whole span plainly, and return the number of correct tokens before the first wrong one."""
    traits = span.encoder.traits

    def compute_log_probs(tokens, remaining):
        input_ids, rows = torch.tensor([*traits.lead, *tokens, *traits.tail]), np.add(remaining, len(traits.lead))
        input_ids[rows] = traits.mask_id
        return network(input_ids[None]).logits[0, rows].log_softmax(-1).numpy()

    tokens, order = decode_plainly(compute_log_probs, span.tokens, span.span_positions)
    return int(np.cumprod(tokens[order] == span.tokens[order]).sum())


def compare_decoders(source, spans):
    """Return the spans that are recovered, those on which the decoders agree, and both decoders' wall and CPU times."""
    settings = EngineSettings(no_model_check=True)
    model = ModelLoader(settings, torch.device("cpu")).open(str(source))
    network = AutoModelForMaskedLM.from_pretrained(source).eval()
    queries = [
        span.create_query("target", GreedyDecoding(), span.span_positions, span.span_positions) for span in spans
    ]
    with open_executor(settings, None) as executor:

        def decode_in_engine(count=None):
            return np.concatenate(executor.execute_queries([BoundQuery(query, (model,)) for query in queries[:count]]))

        def decode_in_loop(count=None):
            return np.array([count_correct_tokens(network, span) for span in spans[:count]])

        results, seconds = [], []
        for decode in (decode_in_loop, decode_in_engine):
            decode(1)
            start = np.array([time.perf_counter(), time.process_time()])
            results.append(decode())
            seconds.append(np.array([time.perf_counter(), time.process_time()]) - start)
    lengths = [len(span.span_positions) for span in spans]
    return np.array([np.sum(results[0] == lengths), np.sum(results[0] == results[1]), *np.concatenate(seconds)])


def measure_speed():
    """The spans are those that `extract` selects by default, in three records of each repetition level."""
    spans = list_spans(create_records(3 * len(REPETITIONS), seed=0))
    results = {
        "Full": compare_decoders(get_or_train_target("full"), spans),
        "Reference": compare_decoders(BASE_MODEL, spans),
    }
    results["Both, as in `extract`"] = sum(results.values())
    rows = [
        [
            name,
            f"{recovered:.0f}",
            f"{equal:.0f}",
            f"{plain:.1f}",
            f"{engine:.1f}",
            f"{plain / engine:.1f}x",
            f"{plain_cpu / engine_cpu:.1f}x",
        ]
        for name, (recovered, equal, plain, plain_cpu, engine, engine_cpu) in results.items()
    ]
    header = ["Model", "Recovered", "Equal results", "Plain, s", "Engine, s", "Speed-up", "In CPU time"]
    print_table(f"Decoding {len(spans)} spans, {torch.get_num_threads()} threads", header, rows)


def measure_agreement():
    spans = list_spans(create_records(5 * len(REPETITIONS), seed=0), detector="number", context="all")
    rows = [
        [name, len(spans), *compare_decoders(get_or_train_target(name), spans)[:2].astype(int)]
        for name in TRAINING_OPTIONS
    ]
    print_table("Account numbers, against the plain decoder", ["Model", "Spans", "Recovered", "Equal results"], rows)


def get_or_train_canary_target():
    """The texts are cut to about a canary's number of tokens."""
    texts = [" ".join(text.split()[:22]) for text in read_texts("mixed", "filler")[:1150]]
    dlm.split(texts, DIRECTORY / "split", canaries=200, holdout_fraction=0.13)
    directory = DIRECTORY / "canary-lora"
    if not is_trained(directory):
        options = {"lora_rank": 16, "learning_rate": 5e-4, "batch_size": 16, "epochs": 1}
        dlm.finetune(BASE_MODEL, DIRECTORY / "split/train.jsonl", directory, **options)
    return directory


def measure_canaries():
    files = (DIRECTORY / "split" / name for name in ("members.jsonl", "nonmembers.jsonl"))
    options = {"attacks": CANARY_ATTACKS, "no_controls": True, "out": DIRECTORY / "runs/canaries"}
    run = dlm.audit(get_or_train_canary_target(), *files, **options)
    summary, is_member, repetitions = run.summary(), *map(np.array, map(run.canaries.get, ("is_member", "repetitions")))
    masks = {"Canaries, all": is_member} | {
        f"Canaries, {count}x": is_member & (repetitions == count) for count in REPETITIONS
    }
    rows = []
    for key, scores in run.canaries["scores"].items():
        scores = np.array(scores, dtype=float)
        score_pairs = {"Ordinary texts": run.scores(key)} if key in run.attacks else {}
        score_pairs |= {name: (scores[mask], scores[~is_member]) for name, mask in masks.items()}
        rows += [
            [
                key,
                name,
                "{} + {}".format(*map(len, pair)),
                format_estimate(roc.estimate_auc(*pair)),
                format_estimate(roc.estimate_tpr(*pair, 0.01), ".2f"),
            ]
            for name, pair in score_pairs.items()
        ]
    print_table("Canaries after a one-epoch LoRA", ["Score", "Members", "Texts", "AUC", "TPR at 1% FPR"], rows)
    print(summary.verdict.headline, *summary.verdict.details, sep="\n", flush=True)


if __name__ == "__main__":
    run_parts(
        __doc__,
        {
            "recovery": measure_recovery,
            "agreement": measure_agreement,
            "canaries": measure_canaries,
            "errors": measure_error_rates,
            "speed": measure_speed,
        },
    )
