"""Tiny random checkpoints of each model family, a common tokenizer, and synthetic texts."""

import json
import shutil

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from mimir_dlm_adapters.mdlm_network import Network
from mimir_dlm_plugin import registry
from mimir_dlm_plugin.core.traits import Hints
from mimir_dlm_plugin.models.loader import ModelLoader
from mimir_dlm_plugin.settings import ModelSettings
from mimir_dlm_plugin.utils.devices import choose_device

WORDS = [f"w{number}" for number in range(40)]
SPECIAL_TOKEN_IDS = {"[START]": 0, "[PAD]": 1, "[UNK]": 253, "[END]": 254, "[MASK]": 255}
MASK_ID, CONTEXT_LENGTH = 255, 48
CHAT_TEMPLATE = "{% for m in messages %}[START] {{ m.role }} {{ m.content | trim }} [END] {% endfor %}"
BASE_CONFIG = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER_CONFIG = BASE_CONFIG | {
    "max_position_embeddings": CONTEXT_LENGTH,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "bos_token_id": 0,
    "eos_token_id": 254,
}
ENCODER_CONFIG = BASE_CONFIG | {"max_position_embeddings": CONTEXT_LENGTH, "pad_token_id": 1}
BOUNDARY_TOKEN_IDS = {"bos_token_id": 0, "eos_token_id": 254}
MASKED_CONFIGS = {
    "bert": ENCODER_CONFIG,
    "roberta": ENCODER_CONFIG | {"max_position_embeddings": CONTEXT_LENGTH + 2},
    "xlm-roberta": ENCODER_CONFIG | {"max_position_embeddings": CONTEXT_LENGTH + 2},
    "modernbert": ENCODER_CONFIG | BOUNDARY_TOKEN_IDS | {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 254},
    "distilbert": {
        "vocab_size": 256,
        "dim": 32,
        "hidden_dim": 64,
        "n_layers": 2,
        "n_heads": 4,
        "max_position_embeddings": CONTEXT_LENGTH,
    },
}
CAUSAL_CONFIGS = {
    "gpt2": {"vocab_size": 256, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT_LENGTH}
    | BOUNDARY_TOKEN_IDS,
    "gpt_neox": BASE_CONFIG | BOUNDARY_TOKEN_IDS | {"max_position_embeddings": CONTEXT_LENGTH},
    "llama": DECODER_CONFIG,
    "mistral": DECODER_CONFIG | {"sliding_window": 6},
    "qwen2": DECODER_CONFIG,
    "qwen3": DECODER_CONFIG,
    "gemma2": DECODER_CONFIG | {"final_logit_softcapping": 2.0},
}
# Diffusion family -> (model type of the stock class that holds its weights, config overrides).
DIFFUSION_CONFIGS = {
    "dream": ("qwen2", {"model_type": "Dream"}),
    "illada": ("llama", {"model_type": "illada"}),
    "sdar": ("qwen3", {"model_type": "sdar", "block_size": 4}),
    "fast_dllm": ("qwen2", {"model_type": "Fast_dLLM_Qwen", "bd_size": 4}),
    "a2d-qwen2": ("qwen2", {"model_type": "a2d-qwen2"}),
    "a2d-llama": ("llama", {"model_type": "a2d-llama"}),
}
LLADA_CONFIG = {
    "model_type": "llada",
    "vocab_size": 256,
    "d_model": 32,
    "mlp_hidden_size": 64,
    "n_layers": 2,
    "n_heads": 4,
    "n_kv_heads": 2,
    "max_sequence_length": CONTEXT_LENGTH,
    "rope_theta": 10000.0,
    "rms_norm_eps": 1e-6,
    "weight_tying": False,
}


MDLM_CONFIG = {
    "model_type": "mdlm",
    "vocab_size": 256,
    "model_length": 48,
    "hidden_dim": 32,
    "cond_dim": 12,
    "n_blocks": 2,
    "n_heads": 4,
}
# The families that the oracle can reproduce with a stock class, and those that have golden checkpoints.
ORACLE_FAMILIES = [*MASKED_CONFIGS, *CAUSAL_CONFIGS, "llada", "dream", "illada", "sdar", "fast_dllm"]
GOLDEN_FAMILIES = ["llada", "dream", "a2d-qwen3", "llada-moe", "llada2-moe"]


def create_sentences(count, seed, lengths=(14, 28)):
    """Each word is followed by its successor with probability 0.75: a pattern that generalises."""
    rng, texts = np.random.default_rng(seed), []
    for _ in range(count):
        words = [rng.integers(len(WORDS))]
        for _ in range(rng.integers(*lengths) - 1):
            words.append((words[-1] + 1) % len(WORDS) if rng.random() < 0.75 else rng.integers(len(WORDS)))
        texts.append(" ".join(WORDS[word] for word in words))
    return texts


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text} if isinstance(text, str) else text) + "\n" for text in texts))
    return path


def create_tokenizer(add_boundary_tokens=False, mask_token="[MASK]", declare_mask=True, words=WORDS):
    named_tokens = [*words, "user", "assistant", "[", "MASK]"]
    vocabulary = {
        word: index for index, word in enumerate([*named_tokens, *(f"x{n}" for n in range(251 - len(named_tokens)))], 2)
    }
    special_token_ids = {
        mask_token if token == "[MASK]" else token: index for token, index in SPECIAL_TOKEN_IDS.items()
    }
    backend = Tokenizer(models.WordLevel(vocabulary | special_token_ids, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if add_boundary_tokens:
        backend.post_processor = processors.TemplateProcessing(
            "[START] $A [END]", None, [("[START]", 0), ("[END]", 254)]
        )
    special_tokens = {"unk_token": "[UNK]", "bos_token": "[START]", "eos_token": "[END]", "pad_token": "[PAD]"}
    special_tokens |= {"mask_token": mask_token} if declare_mask else {}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special_tokens)


def create_network(family, seed=0, scale=0.3):
    """`scale` is large by default, so that a wrong mask or position moves the logits far past any tolerance."""
    torch.manual_seed(seed)
    auto_class = transformers.AutoModelForMaskedLM if family in MASKED_CONFIGS else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(
        family, initializer_range=scale, **(MASKED_CONFIGS | CAUSAL_CONFIGS)[family]
    )
    return auto_class.from_config(config, attn_implementation="eager").eval()


def get_stock_model_type(family):
    return "llama" if family == "llada" else DIFFUSION_CONFIGS.get(family, (family,))[0]


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def build_checkpoint(family, directory, seed=0, scale=0.3):
    create_network(get_stock_model_type(family), seed, scale).save_pretrained(directory)
    create_tokenizer(add_boundary_tokens=family in MASKED_CONFIGS).save_pretrained(directory)
    if family in DIFFUSION_CONFIGS:
        edit_config(directory, **DIFFUSION_CONFIGS[family][1])
    if family == "llada":
        (directory / "config.json").write_text(json.dumps(LLADA_CONFIG))
        weights = (
            registry.load_registry()
            .create_adapter(LLADA_CONFIG, Hints())
            .from_stock(load_file(directory / "model.safetensors"))
        )
        save_file({name: tensor.clone() for name, tensor in weights.items()}, directory / "model.safetensors")
    return directory


def build_mdlm_checkpoint(directory):
    torch.manual_seed(0)
    weights = {name: 0.3 * torch.randn_like(tensor) for name, tensor in Network(MDLM_CONFIG).state_dict().items()}
    create_tokenizer().save_pretrained(directory)
    save_file(weights | {"backbone.rotary_emb.inv_freq": torch.ones(4)}, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(MDLM_CONFIG))
    return {name.removeprefix("backbone."): tensor for name, tensor in weights.items()}


def copy_golden_checkpoint(shared_directory, name, directory, **changes):
    shutil.copytree(shared_directory / "goldens/models" / name, directory, copy_function=shutil.copyfile)
    directory.chmod(0o755)
    create_tokenizer(mask_token="<|mask|>", declare_mask=False).save_pretrained(directory)
    edit_config(directory, **changes)
    return directory


def open_model(source, **options):
    """Use the default device, which is a GPU if available. The oracles always run on the CPU."""
    return ModelLoader(ModelSettings(**options), choose_device(options.get("device"))).open(source)
