"""The inputs of the samples in tests/stored. They depend on no library's initialisation or random number generator."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from support.model_factory import WORDS, build_checkpoint, write_jsonl

MEMBERS, NONMEMBERS = ([" ".join(WORDS[index + side : index + side + 9]) for index in range(3)] for side in (0, 20))
POOL = [" ".join(WORDS[start::step][:6]) for step in (2, 3, 5) for start in range(8)]
# Together these use every built-in readout but that of a wrapped MIMIR class.
READOUT_ATTACKS = ["min_k++", "informia", "ez", "gradnorm", "its", "ne:count=1,filler=base"]
READOUT_ATTACKS += ["trajectory:masks=2,classifier=logistic,importance=false"]
SHADOW_OPTIONS = {"attacks": "trajectory:features=8,masks=2,classifier=logistic", "shadows": 1, "epochs": 1}


def create_weights(shape, name, seed):
    return np.float32((np.arange(np.prod(shape)) ** 2 * seed + len(name)) % 257 / 256 - 0.5).reshape(shape)


def build_inputs():
    """Write the models and data files into the working directory."""
    for seed, name in enumerate(("base", "tuned"), 1):
        path = build_checkpoint("llada", Path(name)) / "model.safetensors"
        save_file({key: create_weights(tensor.shape, key, seed) for key, tensor in load_file(path).items()}, path)
    Path("lora").mkdir()
    shapes = {"lora_A": (2, 32), "lora_B": (32, 2)}
    names = {
        f"base_model.model.model.transformer.blocks.{layer}.q_proj.{factor}.weight": shape
        for layer in (0, 1)
        for factor, shape in shapes.items()
    }
    save_file({name: create_weights(shape, name, 3) for name, shape in names.items()}, "lora/adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 4,
        "target_modules": ["q_proj"],
        "base_model_name_or_path": "base",
    }
    Path("lora/adapter_config.json").write_text(json.dumps(config))
    for side, texts in (("members", POOL[:5]), ("nonmembers", POOL[16:21])):
        write_jsonl(Path(f"{side}.jsonl"), texts)
        chats = [{"system": "w7", "messages": [{"role": "assistant", "content": text}]} for text in texts]
        write_jsonl(Path(f"chat_{side}.jsonl"), chats)
