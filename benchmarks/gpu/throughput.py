"""The wall time of audits of loaded models. Each function yields its results one at a time."""

import numpy as np
import peft
import torch

import mimir_dlm_plugin as dlm
from benchmarks.gpu.workload import MASK_ID
from benchmarks.speed.plain import record_batches, run_plain_sama
from benchmarks.speed.timing import measure_seconds
from mimir_dlm_plugin.models.loader import ModelLoader
from mimir_dlm_plugin.packing.fused_attention import FlexAttention, VarlenAttention
from mimir_dlm_plugin.settings import ModelSettings
from mimir_dlm_plugin.stock.packed_model import PackedModel

PASSES_PER_TEXT = {"sama": 32, "rarity": 8, "default": 80}
KERNELS = [VarlenAttention.kernel, FlexAttention.kernel, PackedModel.kernel]


def open_models(workload, networks, block_size=0):
    """Each model keeps its fingerprint, so only the first audit hashes the weights."""
    settings = ModelSettings(tokenizer=workload.tokenizer, mask_token_id=MASK_ID, block_size=block_size)
    return [ModelLoader(settings, torch.device(workload.device)).open(network) for network in networks]


def time_audit(workload, models, attack, texts, **options):
    """Return the seconds and the batches. The default audit has its controls, and a LoRA is its own reference."""
    options |= {"attacks": []} if attack == "default" else {"attacks": attack, "no_controls": True}
    options |= {"ref_model": models[1:], "device": workload.device, "no_model_check": True, "quiet": True}
    with record_batches() as batches:
        return measure_seconds(lambda: dlm.audit(models[0], texts[::2], texts[1::2], **options)), batches


def time_warm_audit(workload, models, attack, lengths, **options):
    texts = workload.create_texts(lengths, PASSES_PER_TEXT[attack])
    warm_up_seconds, _ = time_audit(workload, models, attack, texts[:4], **options)
    seconds, batches = time_audit(workload, models, attack, texts, **options)
    tokens_per_second = sum(batch.input_ids.numel() - batch.padding_count for batch in batches) / seconds
    result = {"attack": attack, "lengths": lengths, **options, "texts": len(texts), "warm_up_seconds": warm_up_seconds}
    result["kernels"] = {
        kernel.name: "used" if kernel.is_enabled else "disabled"
        for kernel in KERNELS
        if kernel.verified_cases or not kernel.is_enabled
    }
    return result | {"seconds": seconds, "tokens_per_second": tokens_per_second}, batches


def count_flops(batches, config):
    """Count the products of the layers and the head. Rows that the engine skips, and padding, are not counted."""
    hidden_size, layer_count = config["hidden_size"], config["num_hidden_layers"]
    products_per_row, total = 2 * hidden_size**2 + 3 * hidden_size * config["intermediate_size"], 0
    for batch in batches:
        token_count, row_count = batch.input_ids.numel() - batch.padding_count, len(batch.rows)
        # The first n odd numbers sum to n squared.
        attention_pair_count = int((2 * batch.position_ids + 1).sum()) - batch.padding_count
        total += layer_count * 2 * hidden_size * (token_count * hidden_size + attention_pair_count)
        total += token_count * (layer_count - 1) * products_per_row
        total += row_count * (products_per_row + hidden_size * config["vocab_size"])
        total -= (token_count - len(batch.find_distinct_rows()[0])) * 3 * hidden_size**2
    return 2 * total


def time_dense_model(workload, **options):
    models = open_models(workload, workload.create_pair())
    for lengths in workload.length_ranges:
        for attack in PASSES_PER_TEXT:
            result, batches = time_warm_audit(workload, models, attack, lengths, **options)
            yield result | {"tflops": count_flops(batches, workload.dense_config) / result["seconds"] / 1e12}


def time_lora_and_blocks(workload, **options):
    """`ratio` is the time relative to the dense model with full attention, on the same texts."""
    networks = workload.create_pair()

    def time_model(models):
        return time_warm_audit(workload, models, "sama", "mixed", **options)[0]

    dense = time_model(open_models(workload, networks))
    yield {"model": "dense"} | dense
    result = time_model(open_models(workload, networks, block_size=4))
    yield {"model": "blocks of 4"} | result | {"ratio": result["seconds"] / dense["seconds"]}
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    result = time_model(open_models(workload, [peft.get_peft_model(networks[0], config)]))
    yield {"model": "LoRA"} | result | {"ratio": result["seconds"] / dense["seconds"]}


def time_experts(workload, **options):
    """`ratio` is the time relative to transformers' layers on the same tokens, with no head."""
    networks = workload.create_pair("qwen3_moe", **workload.expert_config)
    result, batches = time_warm_audit(workload, open_models(workload, networks), "sama", "full", **options)

    @torch.no_grad()
    def run_bare_layers(inputs):
        sum(networks[0].model(input_ids.view(-1, workload.max_length))[0].sum() for input_ids in inputs).item()

    inputs = [batch.input_ids[0, : batch.input_ids.numel() - batch.padding_count] for batch in batches]
    run_bare_layers(inputs[:1])
    yield result | {"ratio": result["seconds"] / measure_seconds(lambda: run_bare_layers(inputs))}


def time_plain_sama(workload, **options):
    networks = workload.create_pair()
    texts, rates = workload.create_texts("mixed", PASSES_PER_TEXT["sama"]), np.linspace(0.05, 0.5, 16)
    result, _ = time_warm_audit(workload, open_models(workload, networks), "sama", "mixed", **options)
    run_plain_sama(networks, workload.tokenizer, texts[:8], rates[:1], 10)
    plain_seconds = measure_seconds(lambda: run_plain_sama(networks, workload.tokenizer, texts, rates, 10))
    yield result | {"plain_seconds": plain_seconds, "speed_up": plain_seconds / result["seconds"]}
