"""Times the engine through the Python API, with loaded models, no query cache and no controls."""

import functools

import numpy as np
import torch
import transformers

import mimir_dlm_plugin as dlm
from benchmarks.common import BASE_MODEL, MAX_LENGTH, get_or_train_target, read_corpus
from benchmarks.speed.plain import record_batches, run_bare_passes, run_plain_sama
from benchmarks.speed.timing import print_ratio, time_interleaved
from mimir_dlm_plugin.probes import compute_interior_rates

RELEASED_SAMA = "sama:variant=released,steps=4,subset_size=8"
LLADA_CONFIG = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "vocab_size": 126464}


@functools.cache
def load_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(BASE_MODEL)


@functools.cache
def load_roberta_pair():
    return [
        transformers.AutoModelForMaskedLM.from_pretrained(name)
        for name in (get_or_train_target("wikipedia"), BASE_MODEL)
    ]


def read_sample(text_count):
    return read_corpus("uspto")[-text_count:]


def audit_networks(networks, sample, attacks, **options):
    options = {"ref_model": networks[1], "tokenizer": load_tokenizer(), "no_controls": True, "quiet": True} | options
    return dlm.audit(networks[0], sample[::2], sample[1::2], attacks=attacks, **options)


def compare_with_plain_sama(title, networks, sample, **options):
    seconds = time_interleaved(
        plain=lambda: run_plain_sama(networks, load_tokenizer(), sample, compute_interior_rates(0.05, 0.5, 4), 8),
        plugin=lambda: audit_networks(networks, sample, RELEASED_SAMA, **options),
    )
    print_ratio(title, seconds["plain"], seconds["plugin"])


def time_released_sama():
    for domain, text_count in (("wikipedia", 24), ("uspto", 24), ("uspto", 8)):
        compare_with_plain_sama(
            f"Plain SAMA / mimir-dlm, {text_count} whole texts of {domain}",
            load_roberta_pair(),
            read_corpus(domain)[-text_count:],
        )


def compare_with_bare_passes(attack, text_count):
    sample = read_sample(text_count)
    with record_batches() as batches:
        audit_networks(load_roberta_pair(), sample, attack, max_length=MAX_LENGTH, no_model_check=True)
    seconds = time_interleaved(
        plugin=lambda: audit_networks(load_roberta_pair(), sample, attack, max_length=MAX_LENGTH),
        bare=lambda: run_bare_passes(load_roberta_pair()[0], batches, MAX_LENGTH),
    )
    print_ratio(f"`{attack}` / its bare passes, {text_count} texts", seconds["plugin"], seconds["bare"])


def time_attack_overhead():
    """Time one attack for each type of logit readout."""
    for attack, text_count in (("sama", 8), ("min_k++", 64), ("ez", 24), ("informia", 24), ("rarity", 32)):
        compare_with_bare_passes(attack, text_count)


def time_shared_passes():
    eight_attacks, sample = ["loss", "zlib", "ref", "min_k", "min_k++", "wbc", "ez", "ht"], read_sample(8)
    seconds = time_interleaved(
        eight=lambda: audit_networks(load_roberta_pair(), sample, eight_attacks),
        ref=lambda: audit_networks(load_roberta_pair(), sample, "ref"),
    )
    print_ratio("Eight attacks / `ref` alone, 8 whole texts", seconds["eight"], seconds["ref"])


def time_rarity_against_sama():
    """One pass of rarity reaches SAMA's AUC (benchmarks.power). Plain SAMA has no set-up cost, so 1/32 is timed."""
    sample, rates = read_sample(256), np.linspace(0.05, 0.5, 16)
    chunks = (sample[start::32] for start in range(32))
    seconds = time_interleaved(
        plain=lambda: run_plain_sama(load_roberta_pair(), load_tokenizer(), next(chunks), rates, 10, MAX_LENGTH),
        plugin=lambda: audit_networks(load_roberta_pair(), sample, "rarity:passes=1", max_length=MAX_LENGTH),
    )
    print_ratio(
        "Plain SAMA / `rarity:passes=1`, 256 texts", [32 * value for value in seconds["plain"]], seconds["plugin"]
    )


def time_trajectory():
    sample = read_sample(10)
    seconds = time_interleaved(
        **{
            features: functools.partial(
                audit_networks,
                load_roberta_pair(),
                sample,
                f"trajectory:features={features},importance=false",
                max_length=MAX_LENGTH,
            )
            for features in ("46", "8")
        }
    )
    print_ratio("46 features / 8 features, 10 texts", seconds["46"], seconds["8"])
    compare_with_bare_passes("trajectory:importance=false", 10)


def create_llada_pair(layer_count, device, dtype):
    """Random weights. The reference shares all but one tensor with the target, to save memory."""
    config = transformers.LlamaConfig(**LLADA_CONFIG, num_hidden_layers=layer_count, is_causal=False, use_cache=False)
    with torch.device(device):
        target = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    reference.load_state_dict(target.state_dict() | {"model.norm.weight": target.model.norm.weight * 0.9}, assign=True)
    reference.model.rotary_emb = target.model.rotary_emb
    return target, reference


def time_llada_shape():
    networks = create_llada_pair(4, "cpu", torch.float32)
    sample = [" ".join(text.split()[: len(text.split()) // 8]) for text in read_sample(8)]
    options = {"mask_token_id": load_tokenizer().mask_token_id, "no_model_check": True}
    compare_with_plain_sama(
        "Plain SAMA / mimir-dlm, LLaDA's shape at 4 layers, 8 short texts", networks, sample, **options
    )
