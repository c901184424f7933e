"""Slow implementations of three block-diffusion families on transformers' own forward passes, and a trainer for them.

Nothing here uses the adapters or the packed model.
"""

import json
import re

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from support.model_factory import DECODER_CONFIG, MASK_ID, create_tokenizer

BLOCK_SIZE, PADDING_ID = 4, 254
NEMOTRON_CONFIG = DECODER_CONFIG | {
    "mask_token_id": MASK_ID,
    "block_size": BLOCK_SIZE,
    # As on the hub, whatever the paradigm of a later LoRA.
    "dlm_paradigm": "bidirectional",
    "max_position_embeddings": 64,
    # The original context is short, so that the tests reach positions whose queries are scaled.
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 8.0,
        "original_max_position_embeddings": 8,
        "llama_4_scaling_beta": 0.1,
    },
}
EXPERT_CONFIG = DECODER_CONFIG | {
    "block_size": BLOCK_SIZE,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
}
LLADA22_CONFIG = EXPERT_CONFIG | {
    "expert_capacity": 3,
    "num_shared_experts": 1,
    "first_k_dense_replace": 0,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "partial_rotary_factor": 0.5,
    "pad_token_id": PADDING_ID,
}
_LLADA2_NAMES = {
    "embed_tokens": "word_embeddings",
    "self_attn": "attention",
    "o_proj": "dense",
    "q_norm": "query_layernorm",
    "k_norm": "key_layernorm",
    "e_score_correction_bias": "expert_bias",
}


class NemotronNetwork(nn.Module):
    """The module names are those of the authors' class, so PEFT writes a LoRA as it does for that class."""

    def __init__(self, scale):
        super().__init__()
        self.encoder = transformers.Ministral3Model(
            transformers.Ministral3Config(**NEMOTRON_CONFIG, initializer_range=scale)
        )
        self.diffusion_head = nn.Linear(32, 256, bias=False)

    def forward(self, input_ids, **inputs):
        logits = self.diffusion_head(self.encoder(input_ids, **inputs).last_hidden_state)
        return transformers.modeling_outputs.CausalLMOutput(logits=logits)


class BlockRouter(nn.Module):
    """An expert is a candidate in a block if its best score there is among the `expert_capacity` highest."""

    def __init__(self, scale):
        super().__init__()
        self.weight = nn.Parameter(scale * torch.randn(8, 32))
        self.e_score_correction_bias = nn.Buffer(scale * torch.randn(8) / 2)

    def forward(self, states):
        scores = (states @ self.weight.T).sigmoid().view(-1, BLOCK_SIZE, 8)
        biased_scores = scores + self.e_score_correction_bias
        ranks = biased_scores.amax(1, keepdim=True).argsort(descending=True).argsort()
        indices = biased_scores.masked_fill(ranks >= LLADA22_CONFIG["expert_capacity"], -torch.inf).topk(2).indices
        weights = scores.gather(2, indices)
        return None, (2.5 * weights / weights.sum(2, keepdim=True)).flatten(0, 1), indices.flatten(0, 1)


def create_family_network(family, scale=0.3):
    torch.manual_seed(0)
    if family == "nemotron":
        return NemotronNetwork(scale).eval()
    if family == "sdar-moe":
        config = transformers.Qwen3MoeConfig(**EXPERT_CONFIG, initializer_range=scale)
        return transformers.Qwen3MoeForCausalLM(config).eval()
    config = transformers.Glm4MoeConfig(**LLADA22_CONFIG, n_routed_experts=8, use_qk_norm=True, initializer_range=scale)
    network = transformers.Glm4MoeForCausalLM(config)
    for layer in network.model.layers:
        layer.mlp.gate = BlockRouter(scale)
    return network.eval()


def save_family_checkpoint(family, network, directory, **config_changes):
    """Write the tensor names and the config of the family's hub checkpoints."""
    create_tokenizer().save_pretrained(directory)
    weights = {}
    for name, tensor in network.state_dict().items():
        if match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            projections = match[2].split("_")
            for index, expert in enumerate(tensor):
                for projection, part in zip(projections, expert.chunk(len(projections)), strict=True):
                    weights[f"{match[1]}.{index}.{projection}_proj.weight"] = part.clone()
        else:
            weights[name] = tensor.clone()
    if family == "llada22":
        for name in [name for name in weights if "q_proj" in name]:
            parts = [weights.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
            weights[name.replace("q_proj", "query_key_value")] = torch.cat(parts)
        weights = {
            ".".join(_LLADA2_NAMES.get(part, part) for part in name.split(".")): tensor
            for name, tensor in weights.items()
        }
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    config = {
        "nemotron": NEMOTRON_CONFIG | {"model_type": "nemotron_labs_diffusion"},
        "sdar-moe": EXPERT_CONFIG | {"model_type": "sdar_moe"},
        "llada22": LLADA22_CONFIG | {"model_type": "llada2_moe"},
    }[family]
    (directory / "config.json").write_text(json.dumps(config | config_changes))
    return directory


def stack_experts(directory):
    """Rewrite a checkpoint as dFactory exports it: one tensor for each projection of all experts."""
    weights = load_file(directory / "model.safetensors")
    expert_count = json.loads((directory / "config.json").read_text())["num_experts"]
    for name in [name for name in weights if ".experts.0." in name]:
        experts = [weights.pop(name.replace(".experts.0.", f".experts.{index}.")) for index in range(expert_count)]
        weights[name.replace(".experts.0.", ".experts.").removesuffix(".weight")] = torch.stack(experts)
    save_file({name: tensor.clone() for name, tensor in weights.items()}, directory / "stacked", {"format": "pt"})
    (directory / "stacked").replace(directory / "model.safetensors")


def _compute_logits(network, input_ids, is_visible, positions=None):
    """`is_visible(i, j)` tells whether token i attends to token j."""
    indices = range(input_ids.shape[1])
    mask = torch.tensor([[0.0 if is_visible(i, j) else -torch.inf for j in indices] for i in indices])
    return network(
        input_ids,
        attention_mask=mask.expand(len(input_ids), 1, -1, -1),
        position_ids=torch.tensor([positions or indices]),
        use_cache=False,
    ).logits


@torch.no_grad()
def compute_family_log_probs(family, paradigm, network, query):
    """Return the distribution at each position in `query.read`, from one forward pass for each position."""
    clean_ids = [*query.prefix, *query.tokens]
    if family == "llada22":
        clean_ids += [PADDING_ID] * (-len(clean_ids) % BLOCK_SIZE)
    noisy_ids = [
        MASK_ID if index - len(query.prefix) in query.masked else token for index, token in enumerate(clean_ids)
    ]

    def predict(position):
        if paradigm == "bidirectional":
            return _compute_logits(network, torch.tensor([noisy_ids]), lambda i, j: True)[0, position]
        if paradigm == "autoregressive":
            return _compute_logits(network, torch.tensor([clean_ids[:position]]), lambda i, j: j <= i)[0, -1]
        start = position - position % BLOCK_SIZE

        def is_visible(i, j):
            return (j <= i or i >= start) if family == "nemotron" else j // BLOCK_SIZE <= i // BLOCK_SIZE

        input_ids = torch.tensor([clean_ids[:start] + noisy_ids[start : start + BLOCK_SIZE]])
        return _compute_logits(network, input_ids, is_visible)[0, position]

    return np.array([predict(position).log_softmax(-1).numpy() for position in query.read + len(query.prefix)])


def _compute_training_loss(family, paradigm, network, input_ids):
    length = input_ids.shape[1]

    def compute_next_token_loss(logits):
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), input_ids[:, 1:].flatten())

    def is_visible(i, j):
        query_block, key_block = i % length // BLOCK_SIZE, j % length // BLOCK_SIZE
        if i < length:
            return key_block == query_block if j < length else key_block < query_block
        return j >= length and (j <= i if family == "nemotron" else key_block <= query_block)

    if paradigm == "autoregressive":
        return compute_next_token_loss(_compute_logits(network, input_ids, lambda i, j: j <= i))
    is_masked = torch.rand(input_ids.shape) < 0.4
    noisy_ids = input_ids.masked_fill(is_masked, MASK_ID)
    if paradigm == "bidirectional":
        logits = _compute_logits(network, noisy_ids, lambda i, j: True)
    else:
        logits = _compute_logits(network, torch.cat([noisy_ids, input_ids], 1), is_visible, [*range(length)] * 2)
    loss = nn.functional.cross_entropy(logits[:, :length][is_masked], input_ids[is_masked])
    if (family, paradigm) == ("nemotron", "block_diff"):
        return 0.3 * loss + compute_next_token_loss(logits[:, length:])
    return loss


def train_family_network(family, paradigm, network, texts, step_count, learning_rate=1e-2):
    """Full-batch training on texts of one length, a multiple of `BLOCK_SIZE`.

    The paradigm "block_diff_only" is "block_diff" without Nemotron's next-token loss on the clean copy.
    """
    input_ids = torch.tensor(create_tokenizer()(texts)["input_ids"])
    optimizer = torch.optim.Adam([weight for weight in network.parameters() if weight.requires_grad], learning_rate)
    for _ in range(step_count):
        optimizer.zero_grad()
        _compute_training_loss(family, paradigm, network, input_ids).backward()
        optimizer.step()
