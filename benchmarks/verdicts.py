"""The verdict's error rates on models that were fine-tuned on other texts, at 400 + 400 texts.

An attack's scores do not depend on the labels. So each pool of 800 texts is audited once, and each draw assigns new
labels to it and fits the bag-of-words control again.
"""

import collections
import gzip
import json
from dataclasses import replace

import numpy as np
import torch
import transformers
from sklearn.feature_extraction.text import TfidfVectorizer
from tokenizers import ByteLevelBPETokenizer

import mimir_dlm_plugin as dlm
from benchmarks.common import SHARED_DIRECTORY, WORK_DIRECTORY, print_table, run_parts
from mimir_dlm_plugin.classifiers import cross_validation

POOL_COUNT, DRAWS_PER_POOL, SIDE_SIZE, TRAINING_SIZE = 5, 40, 400, 400
# The outlier thresholds were set on the texts before this index.
FIRST_POOL_INDEX = 4400
CHAT_TEMPLATE = "{% for m in messages %}<|endoftext|>{{ m.role }}\n{{ m.content }}{% endfor %}"
OUTPUT_DIRECTORY = WORK_DIRECTORY / "verdicts"


def read_filler():
    with gzip.open(SHARED_DIRECTORY / "corpus/large/mixed/filler.jsonl.gz", "rt", encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]


def split_into_scopes(text, layout):
    """Lengths vary, since short texts have the heaviest tails."""
    text = text[: 100 + sum(text.encode()) % 200]
    return (
        {"response": text}
        if layout == "plain"
        else {"prompt": text[: len(text) // 3], "response": text[len(text) // 3 :]}
    )


def create_row(scopes):
    if "prompt" not in scopes:
        return scopes["response"]
    return {
        "messages": [
            {"role": "user", "content": scopes["prompt"]},
            {"role": "assistant", "content": scopes["response"]},
        ]
    }


def train_small_base(objective):
    """Train a two-layer model on 6,000 texts that no audit uses."""
    untrained_directory, base = OUTPUT_DIRECTORY / f"{objective}-untrained", OUTPUT_DIRECTORY / f"{objective}-base"
    if not (base / "config.json").exists():
        texts, backend = read_filler()[-6000:], ByteLevelBPETokenizer()
        backend.train_from_iterator(texts, 2048, special_tokens=["<|endoftext|>", "<mask>"], show_progress=False)
        mask = {"mask_token": "<mask>"} if objective == "masked" else {}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", **mask)
        tokenizer.save_pretrained(untrained_directory)
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, **sizes)).save_pretrained(
            untrained_directory
        )
        if objective == "masked":
            config = json.loads((untrained_directory / "config.json").read_text())
            (untrained_directory / "config.json").write_text(json.dumps(config | {"model_type": "illada"}))
        dlm.finetune(untrained_directory, texts, base, epochs=2, learning_rate=3e-3, batch_size=32, max_length=96)
    return base


def train_target(name, base, layout, learning_rate):
    """finetune.json is deleted, so that the audit has no more information than with a third-party trainer."""
    target = OUTPUT_DIRECTORY / f"{name}-{layout}"
    if not (target / "config.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        tokenizer.chat_template = CHAT_TEMPLATE
        rows = [create_row(split_into_scopes(text, layout)) for text in read_filler()[:TRAINING_SIZE]]
        dlm.finetune(base, rows, target, epochs=2, learning_rate=learning_rate, score_on="all", tokenizer=tokenizer)
        (target / "finetune.json").unlink()
    return target


def draw_runs(run, pool, seed):
    """Yield a labelled run for each random assignment of the pool to the two sides."""
    features = {
        scope: TfidfVectorizer(max_features=5000, min_df=0.05).fit_transform(row[scope] for row in pool).toarray()
        for scope in pool[0]
    }
    rng = np.random.default_rng(seed)
    for _ in range(DRAWS_PER_POOL):
        labels, controls = rng.permutation(np.repeat([1, 0], SIDE_SIZE)), dict(run.controls)
        for key, control in run.controls.items():
            if control.name == "bow":
                table = cross_validation.FeatureTable((), features[control.scope], labels, run.texts["sha256"])
                controls[key] = replace(
                    control, scores=cross_validation.predict_out_of_fold(table, "forest", 0).tolist()
                )
        yield replace(
            run,
            settings=run.settings | {"fail_above": "auc=0.6"},
            texts=run.texts | {"side": ["member" if label else "nonmember" for label in labels]},
            attacks={key: result for key, result in run.attacks.items() if result.window is None},
            controls=controls,
        )


def measure_rates(name, base, learning_rate):
    rows = []
    for layout in ("plain", "chat"):
        target = train_target(name, base, layout, learning_rate)
        counts = {"run": collections.Counter(), "score": collections.Counter()}
        for index in range(POOL_COUNT):
            texts = read_filler()[FIRST_POOL_INDEX + 2 * SIDE_SIZE * index :][: 2 * SIDE_SIZE]
            pool = [split_into_scopes(text, layout) for text in texts]
            sides = (list(map(create_row, side)) for side in (pool[:SIDE_SIZE], pool[SIDE_SIZE:]))
            audited_run = dlm.audit(
                target, *sides, ref_model=base, out=OUTPUT_DIRECTORY / "runs" / f"{name}-{layout}-{index}"
            )
            for run in draw_runs(audited_run, pool, index):
                sides = [side if side == "nonmember" else "unknown" for side in run.texts["side"]]
                for command, variant in (("run", run), ("score", replace(run, texts=run.texts | {"side": sides}))):
                    summary = variant.summary()
                    is_cleared = summary.verdict.kind == "no leak found" and summary.gates[0].passed
                    counts[command].update(cleared=is_cleared, outliers=bool(summary.outliers))
                    counts[command][summary.verdict.kind] += 1
        for command, count in counts.items():
            rates = (
                count[key] / (POOL_COUNT * DRAWS_PER_POOL) for key in ("cleared", "leak", "data differ", "outliers")
            )
            rows.append([layout, command, *(f"{rate:.1%}" for rate in rates)])
    print_table(name, ["Texts", "Command", "Cleared", "Leak", "Data differ", "Outliers"], rows)


def measure_small_causal():
    measure_rates("small-causal", train_small_base("causal"), 1e-3)


def measure_small_masked():
    measure_rates("small-masked", train_small_base("masked"), 1e-3)


def measure_distilgpt2():
    measure_rates("distilgpt2", "distilbert/distilgpt2", 5e-5)


if __name__ == "__main__":
    run_parts(
        __doc__,
        {"small_causal": measure_small_causal, "small_masked": measure_small_masked, "distilgpt2": measure_distilgpt2},
    )
