"""Records with random account numbers, and a tiny model that has memorised those of its members."""

import numpy as np
from tokenizers import pre_tokenizers

import mimir_dlm_plugin as dlm
from support.model_factory import build_checkpoint, create_tokenizer, write_jsonl

HELP_DESK_NUMBER = "700100"
LETTER_PAIRS = [first + second for first in "abcde" for second in "abcdefgh"]


def create_digit_tokenizer():
    tokenizer = create_tokenizer(words=[*LETTER_PAIRS, *"0123456789-"])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Digits(individual_digits=True)]
    )
    return tokenizer


def create_rows(count, seed):
    """Each row has a random number between random words, and then a number that all rows share."""
    rng = np.random.default_rng(seed)

    def create_words():
        return " ".join(rng.choice(LETTER_PAIRS, 3))

    accounts = rng.integers(10**5, 10**6, count)
    return [
        {"text": f"{create_words()} {account} {create_words()} {HELP_DESK_NUMBER}", "account": str(account)}
        for account in accounts
    ]


class SecretFixture:
    def __init__(self, directory, family, epochs):
        self.members, self.nonmembers = create_rows(12, seed=1), create_rows(12, seed=2)
        self.member_file = write_jsonl(directory / "members.jsonl", self.members)
        self.nonmember_file = write_jsonl(directory / "nonmembers.jsonl", self.nonmembers)
        self.reference, self.target = build_checkpoint(family, directory / "base", scale=0.1), directory / "tuned"
        create_digit_tokenizer().save_pretrained(self.reference)
        dlm.finetune(
            self.reference,
            self.members,
            self.target,
            epochs=epochs,
            learning_rate=1e-2,
            batch_size=12,
            loss_weight="none",
        )

    def extract(self, **options):
        inputs = {"members": self.members, "nonmembers": self.nonmembers, "ref_model": self.reference}
        return dlm.extract(**{"target_model": self.target, "detector": "number"} | inputs | options)

    def build_arguments(self, output_directory):
        models = ["--target_model", self.target, "--ref_model", self.reference]
        return [*models, "--members", self.member_file, "--out", output_directory]
