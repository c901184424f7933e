"""Tiny models that leak moderately: a reference attack detects the leak, and the loss alone barely does."""

import functools
import json
import shutil

import numpy as np
import torch
import transformers

import mimir_dlm_plugin as dlm
from support.model_factory import DECODER_CONFIG, create_tokenizer, edit_config

WORDS = [f"x{number}" for number in range(200)]
SIDE_SIZE = 400


def create_texts(count, seed, length=12):
    """Word frequencies follow a power law whose exponent varies by text, so the loss varies widely too."""
    rng, ranks = np.random.default_rng(seed), np.arange(1, len(WORDS) + 1)
    frequencies = ranks ** -rng.uniform(0, 1.2, (count, 1))
    return [" ".join(rng.choice(WORDS, length, p=row / row.sum())) for row in frequencies]


def create_chat(prompt, response):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]}


def create_chats(count, seed):
    return list(map(create_chat, create_texts(count, [seed, 0], 8), create_texts(count, [seed, 1], 8), strict=True))


def save_untrained_model(directory, objective, seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**DECODER_CONFIG | {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128})
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    create_tokenizer(declare_mask=objective == "masked").save_pretrained(directory)
    if objective == "masked":
        edit_config(directory, model_type="illada")
    return directory


class LeakFixture:
    """Each model is trained on first use. None has a finetune.json, as if a third-party trainer had saved it."""

    def __init__(self, directory, objective):
        self.directory, self.objective = directory, objective
        self.members, self.nonmembers = create_texts(SIDE_SIZE, 1), create_texts(SIDE_SIZE, 2)
        self.base = self.train_base("base", seed=0)

    def train_base(self, name, seed):
        untrained = save_untrained_model(self.directory / f"{name}-untrained", self.objective, seed)
        texts = [*create_texts(600, 3), *create_texts(100, 4, length=44), *create_chats(300, 5)]
        return self.train(name, texts, base=untrained, epochs=1, score_on="all")

    def train(self, name, texts, base=None, *, keep_record=False, **options):
        epochs = {"causal": 6, "masked": 40}[self.objective]
        training_options = {
            "epochs": epochs,
            "learning_rate": 3e-3,
            "batch_size": 50,
            "loss_weight": "none",
            "quiet": True,
        }
        dlm.finetune(base or self.base, texts, self.directory / name, **training_options | options)
        if not keep_record:
            (self.directory / name / "finetune.json").rename(self.directory / f"{name}.json")
        return self.directory / name

    @functools.cached_property
    def target(self):
        return self.train("target", self.members)

    def copy_with_record(self, name, destination, omit=(), **changes):
        shutil.copytree(self.target if name == "target" else self.directory / name, destination)
        record = json.loads((self.directory / f"{name}.json").read_text()) | changes
        retained_fields = {key: value for key, value in record.items() if key not in omit}
        (destination / "finetune.json").write_text(json.dumps(retained_fields))
        return destination

    def audit(self, **options):
        """Return the summary, whether or not the gate passed. SAMA is omitted for its cost; it only adds power."""
        defaults = {"members": self.members, "nonmembers": self.nonmembers, "ref_model": self.base, "quiet": True}
        defaults |= {"attacks": ["update:passes=2", "rarity", "loss", "ref"], "fail_above": "auc=0.6"}
        arguments = defaults | options
        target = arguments.pop("base_model", None) or self.target
        try:
            return dlm.audit(target, **arguments).summary()
        except dlm.GateError as error:
            return error.run.summary()
