"""`update` against the other attacks after a LoRA or a large training set. It was developed on `mixed` only."""

import functools
import gzip
import json
from typing import NamedTuple

import numpy as np
lazy import datasets
lazy import peft
lazy import trl

import mimir_dlm_plugin as dlm
from benchmarks.common import (
    BASE_MODEL,
    METRIC_COLUMNS,
    SHARED_DIRECTORY,
    WORK_DIRECTORY,
    format_metrics,
    print_table,
    run_parts,
)
from benchmarks.precision import Float32Accumulation, print_precision_table
from mimir_dlm_plugin.training.saving import is_trained

RECIPES = {
    "lora": {"lora_rank": 16, "lora_alpha": 32, "learning_rate": 5e-4, "batch_size": 16},
    "full": {"learning_rate": 5e-5, "batch_size": 16},
}
UPDATE_ATTACKS = ("update", "update:passes=8")
# These share their forward passes.
COVERING_ATTACKS = ("ref", "wbc", "ez", "ht", "informia", "diana")
# Development used the texts from index 500 on.
SIDE_SIZE, VARIATION_SIDE_SIZE = 300, 150
CHAT_MODEL, CAUSAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


class Setting(NamedTuple):
    domain: str
    recipe: str
    text_count: int
    epochs: int
    base: str = BASE_MODEL
    max_length: int = 64
    seed: int = 0

    @property
    def name(self):
        changes = [str(value) for field, value in self._asdict().items() if value != self._field_defaults.get(field)]
        return "-".join(changes).replace("/", "_")


SETTINGS = {
    "mixed_lora": Setting("mixed", "lora", 1000, 2),
    "mixed_full": Setting("mixed", "full", 4000, 1),
    "law_lora": Setting("law", "lora", 1000, 4),
    "law_full": Setting("law", "full", 4000, 1),
    "code_lora": Setting("code", "lora", 1000, 2),
}
DEVELOPMENT_SETTING = SETTINGS["mixed_lora"]


def read_texts(domain, *parts):
    texts = []
    for part in parts:
        with gzip.open(SHARED_DIRECTORY / "corpus/large" / domain / f"{part}.jsonl.gz", "rt", encoding="utf-8") as file:
            texts += [json.loads(line)["text"] for line in file]
    return texts


def get_training_options(setting):
    return RECIPES[setting.recipe] | {"epochs": setting.epochs, "max_length": setting.max_length}


def get_or_train_model(setting):
    directory = WORK_DIRECTORY / "models" / setting.name
    if not is_trained(directory):
        texts = read_texts(setting.domain, "members", "filler")[: setting.text_count]
        dlm.finetune(setting.base, texts, directory, random_seed=setting.seed, **get_training_options(setting))
    return directory


def read_sides(setting, side_size):
    return [read_texts(setting.domain, side)[:side_size] for side in ("members", "nonmembers")]


def run_audit(name, target, sides, attacks, base=BASE_MODEL, **options):
    options = {"ref_model": base, "no_controls": True, "quantization": "none", "dtype": "float32"} | options
    out, query_cache = WORK_DIRECTORY / "runs" / name, str(WORK_DIRECTORY / "queries")
    return dlm.audit(target, *sides, attacks=list(attacks), out=out, query_cache=query_cache, **options).summary()


def print_summary(title, summary):
    results = sorted(summary.tested_attacks, key=lambda metrics: -metrics.auc.value)
    rows = [[f"`{metrics.key}`", *format_metrics(metrics), metrics.result.access] for metrics in results]
    print_table(title, ["Attack", *METRIC_COLUMNS, "Access"], rows)


def report_setting(setting, side_size=SIDE_SIZE, stages=None):
    """Each stage adds its attacks to the run, and prints all results so far."""
    is_masked = setting.base == BASE_MODEL
    target, sides = get_or_train_model(setting), read_sides(setting, side_size)
    name = f"{setting.name}-{side_size}"
    for attacks in stages or [UPDATE_ATTACKS, ["rarity", *COVERING_ATTACKS], *([["sama"]] if is_masked else [])]:
        print_summary(name, run_audit(name, target, sides, attacks, setting.base))


def report_lira():
    """Offline: the four references are tuned like the target, on filler texts."""
    setting, directory = DEVELOPMENT_SETTING, WORK_DIRECTORY / "models/mixed-references"
    pool = read_texts(setting.domain, "filler")[: 2 * setting.text_count]
    dlm.shadow(setting.base, pool, directory, attacks="lira", shadows=4, **get_training_options(setting))
    variants = ("lira:", "lira:unit=token,", "lira:unit=token,signal=log,", "lira:variance=individual,", "rmia:")
    report_setting(setting, stages=[[f"{variant}shadows={directory}" for variant in variants]])


def report_bfloat16():
    setting, attacks = DEVELOPMENT_SETTING, UPDATE_ATTACKS[1:]
    name, arguments = f"{setting.name}-{SIDE_SIZE}", (get_or_train_model(setting), read_sides(setting, SIDE_SIZE))
    float32_summary = run_audit(name, *arguments, attacks)
    with Float32Accumulation():
        print_precision_table(float32_summary, run_audit(f"{name}-bfloat16", *arguments, attacks, dtype="bfloat16"))


def create_chat(text):
    """The first 12 words are the prompt, and the next 36 the response."""
    words = text.split()
    turns = {"user": "Continue: " + " ".join(words[:12]), "assistant": " ".join(words[12:48]) or "."}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def train_with_trl(chats, directory):
    lora = peft.LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, task_type="CAUSAL_LM")
    options = trl.SFTConfig(
        str(directory),
        num_train_epochs=1,
        learning_rate=2e-4,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    dataset = datasets.Dataset.from_list(chats)
    trainer = trl.SFTTrainer(CHAT_MODEL, options, train_dataset=dataset, peft_config=lora)
    trainer.train()
    trainer.save_model()


def report_chat():
    """TRL's trainer with its default LoRA modules, the query and value projections."""
    directory = WORK_DIRECTORY / "models/mixed-chat"
    if not (directory / "adapter_config.json").exists():
        train_with_trl(list(map(create_chat, read_texts("mixed", "members"))), directory)
    sides = [list(map(create_chat, texts)) for texts in read_sides(DEVELOPMENT_SETTING, VARIATION_SIDE_SIZE)]
    attacks = ["update", "rarity", *COVERING_ATTACKS]
    print_summary("chat", run_audit("mixed-chat", directory, sides, attacks, CHAT_MODEL, score_on="response"))


def report_chance_level():
    """Non-members against non-members, and a model that was tuned on other texts."""
    setting, attacks = DEVELOPMENT_SETTING, UPDATE_ATTACKS[1:]
    target, nonmembers = get_or_train_model(setting), read_texts(setting.domain, "nonmembers")
    sides = nonmembers[:SIDE_SIZE], nonmembers[SIDE_SIZE : 2 * SIDE_SIZE]
    print_summary("Two sets of non-members", run_audit("mixed-nonmembers", target, sides, attacks))
    other_sides = read_sides(SETTINGS["law_lora"], SIDE_SIZE)
    print_summary("A model tuned on other texts", run_audit("law-untrained", target, other_sides, attacks))
    options = {"out": WORK_DIRECTORY / "runs/mixed-score", "query_cache": str(WORK_DIRECTORY / "queries")}
    summary = dlm.score(target, *sides, attacks=attacks, no_controls=True, dtype="float32", **options).summary()
    p_values = np.asarray(summary.decision.p_values)
    rates = [f"{np.mean(p_values[~np.isnan(p_values)] <= level):.3f}" for level in (0.01, 0.05)]
    print_table(
        "`score` on non-members", ["p <= 0.01", "p <= 0.05", "Flagged"], [[*rates, summary.decision.flagged_count]]
    )


def report_long_texts():
    """For a GPU."""
    for seed in range(3):
        report_setting(DEVELOPMENT_SETTING._replace(max_length=256, seed=seed), 1000)


PARTS = {name: functools.partial(report_setting, setting) for name, setting in SETTINGS.items()} | {
    "chance": report_chance_level,
    "causal": functools.partial(report_setting, DEVELOPMENT_SETTING._replace(base=CAUSAL_MODEL), VARIATION_SIDE_SIZE),
    "chat": report_chat,
    "bfloat16": report_bfloat16,
    "large": functools.partial(report_setting, Setting("mixed", "lora", 16000, 1)),
    "lira": report_lira,
    "long_texts": report_long_texts,
}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
