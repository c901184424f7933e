"""Reads the examples of the manual, and creates the tiny models and files that they name."""

import json
import re
import shlex
import shutil
import string
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peft
from tokenizers import Regex, pre_tokenizers

from support.model_factory import (
    WORDS,
    build_checkpoint,
    create_network,
    create_sentences,
    create_tokenizer,
    edit_config,
    write_jsonl,
)

REPOSITORY_ROOT = Path(__file__).parents[2]
GUIDE_PAGES = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in (
            *("auditing", "verdicts", "data", "models", "attacks", "privacy_report", "formats", "extraction"),
            *("training", "defences", "sweeps", "comparing", "mimir"),
        )
    ),
]
"""These pages share one working directory, and a page may use the output of an earlier one."""
_REDUCED_VALUE_BY_FLAG = {"--canaries": "4"}
_CODE_BLOCK = re.compile(r"(?:as\s`([\w.]+)`[^\n]*\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


class CodeBlock(NamedTuple):
    filename: str
    """The name under which the page tells the reader to save the block, or an empty string."""
    language: str
    source: str


def read_code_blocks(page):
    return [CodeBlock(*groups) for groups in _CODE_BLOCK.findall((REPOSITORY_ROOT / page).read_text())]


def split_commands(source):
    """Return the arguments of each command that needs no network, with sizes reduced for tiny data sets."""
    commands = [shlex.split(line, comments=True) for line in source.replace("\\\n", "").splitlines()]
    return [
        [_REDUCED_VALUE_BY_FLAG.get(flag, argument) for flag, argument in zip(["", *command], command, strict=False)]
        for command in commands
        if command[0] != "pip" and command != ["mimir-dlm", "demo"]
    ]


def get_expected_status(command):
    """The data sets are too small to pass a gate."""
    return 3 if "--fail_above" in command else 0


def create_guide_inputs(directory, mimir_checkout=REPOSITORY_ROOT / "tests/support/mimir_stand_in"):
    order_numbers = [str(481900 + index) for index in range(40)]
    tokenizer = create_tokenizer(add_boundary_tokens=True, words=[*WORDS, "order", *order_numbers])
    for seed, name in enumerate(("base", "tuned", "training/checkpoint-10", "training/checkpoint-20")):
        tokenizer.save_pretrained(build_checkpoint("roberta", directory / name, seed))
    lora_config = peft.LoraConfig(target_modules=["query"])
    peft.get_peft_model(create_network("roberta"), lora_config).save_pretrained(directory / "my_lora")
    texts_by_name = {}
    for seed, name in enumerate(("members", "nonmembers", "candidates", "validation", "pool")):
        sentences = create_sentences(24 if name == "pool" else 4, seed, lengths=(8, 12))
        texts_by_name[name] = [f"{text} order {order_numbers.pop()}" for text in sentences]
        write_jsonl(directory / f"{name}.jsonl", texts_by_name[name])
    rows = [f"{text},{label}" for label, name in enumerate(("nonmembers", "members")) for text in texts_by_name[name]]
    (directory / "labelled.csv").write_text("\n".join(["note,label", *rows]))
    shutil.copytree(mimir_checkout, directory / "mimir", ignore=shutil.ignore_patterns(".git"))
    config = {
        "experiment_name": "trial",
        "base_model": "tuned",
        "dataset_member": "the_pile",
        "dataset_nonmember": "the_pile",
        "presampled_dataset_member": "members.jsonl",
        "presampled_dataset_nonmember": "nonmembers.jsonl",
        "specific_source": "orders",
        "min_words": 1,
        "n_samples": 4,
        "load_from_hf": False,
        "blackbox_attacks": ["loss"],
        "ref_config": {"models": ["base"]},
        "env_config": {"cache_dir": "cache", "results": "mimir_results"},
    }
    (directory / "config.json").write_text(json.dumps(config))


def create_walkthrough_inputs(directory):
    """Write a causal model whose tokens are words and digits, and chats that have an order number."""
    create_network("llama", scale=0.02).save_pretrained(directory / "base")
    edit_config(directory / "base", max_position_embeddings=512)
    tokenizer = create_tokenizer(words=[*string.ascii_lowercase, *string.digits])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[a-z]+|\S"), "removed", invert=True)
    tokenizer.save_pretrained(directory / "base")
    rng = np.random.default_rng(0)

    def create_message(role, suffix=""):
        return {"role": role, "content": " ".join(rng.choice(list(string.ascii_lowercase), 8)) + suffix}

    chats = [
        {"customer": f"c-{index}", "messages": [create_message("user"), create_message("assistant", f" {number}")]}
        for index, number in enumerate(rng.integers(10**6, 10**7, 60))
    ]
    write_jsonl(directory / "chats.jsonl", chats)
