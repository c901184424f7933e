"""Random models and synthetic texts, at full size or at a size for rehearsing on a CPU."""

import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.speed.engine import LLADA_CONFIG

MASK_ID = 0


@dataclass(frozen=True)
class Workload:
    device: str
    dense_config: dict
    expert_config: dict
    """The settings in which the mixture of experts differs from the dense model."""
    max_length: int
    token_count: int
    """The approximate number of tokens that the models process in one timed audit."""

    @cached_property
    def tokenizer(self):
        words = ["[MASK]", "[PAD]", *(f"w{index}" for index in range(2, self.dense_config["vocab_size"]))]
        backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[PAD]"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, mask_token="[MASK]", pad_token="[PAD]")

    @property
    def length_ranges(self):
        length = self.max_length
        return {"full": (length, length), "mixed": (length // 8, length), "short": (length // 32 + 4, length // 8 + 4)}

    def create_texts(self, lengths, passes_per_text):
        """`lengths` is a key of `length_ranges`. Each word is one token, and the words follow Zipf's law."""
        rng, (low, high) = np.random.default_rng(0), self.length_ranges[lengths]
        text_count = max(4, round(self.token_count / passes_per_text / ((low + high) / 2)))
        return [
            " ".join(f"w{int(index)}" for index in np.exp(rng.uniform(1, np.log(len(self.tokenizer)), length)))
            for length in rng.integers(low, high + 1, text_count)
        ]

    def create_network(self, model_type="llama", **changes):
        settings = self.dense_config | {"is_causal": False, "use_cache": False, "max_position_embeddings": 4096}
        config = transformers.AutoConfig.for_model(model_type, **settings | changes)
        with torch.device(self.device):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def create_pair(self, model_type="llama", **changes):
        """The reference differs in its head, as after a full fine-tune, and shares the other weights to save memory."""
        target = self.create_network(model_type, **changes)
        shared_weights = {id(weight): weight for weight in target.model.parameters()}
        reference = copy.deepcopy(target, shared_weights)
        reference.lm_head.weight.data += 1e-3 * torch.randn_like(reference.lm_head.weight)
        return target, reference


def create_workload(device, is_tiny):
    if is_tiny:
        dense = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "vocab_size": 300}
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_key_value_heads": 2}
        return Workload(device, dense | {"num_hidden_layers": 2}, experts, 32, 1000)
    # The dimensions of LLaDA-MoE-7B-A1B.
    experts = {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 16}
    experts |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 1024}
    return Workload(device, LLADA_CONFIG | {"num_hidden_layers": 32}, experts, 512, 500_000)
