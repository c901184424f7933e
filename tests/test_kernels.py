"""The optimised kernels against the oracle, and the fallback to the plain implementation."""

import functools
import itertools

import numpy as np
import peft
import pytest
import torch
from support.model_factory import (
    MASKED_CONFIGS,
    build_checkpoint,
    create_network,
    create_tokenizer,
    get_stock_model_type,
    open_model,
)
from support.oracle import FullDistribution, compute_log_probs, create_random_queries, execute_queries

from mimir_dlm_plugin import Query
from mimir_dlm_plugin.engine import compilation, cpu_matmul, head
from mimir_dlm_plugin.engine.batch_limits import BatchLimits
from mimir_dlm_plugin.engine.windowing import build_windows
from mimir_dlm_plugin.models.fused_lora import FusedLoraLinear
from mimir_dlm_plugin.models.inference_copy import create_inference_copy
from mimir_dlm_plugin.packing import Batch, OutputHead, fused_attention
from mimir_dlm_plugin.packing.fused_attention import FlexAttention, VarlenAttention
from mimir_dlm_plugin.packing.verification import VerifiedKernel
from mimir_dlm_plugin.stock import packed_model
from mimir_dlm_plugin.stock.packed_model import PackedModel

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def reset_kernels(monkeypatch):
    for owner in (VarlenAttention, FlexAttention, PackedModel, cpu_matmul.OneDnnMode):
        monkeypatch.setattr(owner, "kernel", VerifiedKernel(owner.kernel.name))


@pytest.fixture
def graphs(monkeypatch):
    """Replace the compiler's back end by one that records each graph and runs it unchanged."""
    recorded = []
    compile_graph = functools.partial(torch.compile, backend=lambda graph, _: recorded.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", compile_graph)
    yield recorded
    packed_model._compile_method.cache_clear()
    fused_attention._compile_flex_attention.cache_clear()
    torch.compiler.reset()


def assert_equals_oracle(family, directory, queries=None, **options):
    model = open_model(build_checkpoint(family, directory), device="cpu")
    network, queries = (
        create_network(get_stock_model_type(family)),
        queries or create_random_queries(model.traits.causal),
    )
    expected = [compute_log_probs(network, model.traits, query, family not in MASKED_CONFIGS) for query in queries]
    actual = execute_queries(model, queries, **options)
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=2e-3)


def create_masks_of_two_texts():
    texts = np.arange(2, 47), np.arange(60, 90)
    masks = [(tokens, np.arange(offset, len(tokens), 9)) for tokens in texts for offset in range(3)]
    return [Query(tokens, mask, mask, FullDistribution()) for tokens, mask in masks]


def attend_each_sequence(query, key, value, query_offsets, key_offsets, max_q, max_k, scale, window_size, **options):
    """`varlen_attn` as torch documents it, for a CPU."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert (max_q, max_k) == (query_offsets.diff().max(), key_offsets.diff().max())
    outputs, (left, right) = [], (10**6 if size < 0 else size for size in window_size)
    for queries, keys in zip(*map(itertools.pairwise, (query_offsets, key_offsets)), strict=True):
        heads = [query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]]
        distances = torch.arange(-len(heads[1]), 0) - torch.arange(-len(heads[0]), 0)[:, None]
        output = torch.nn.functional.scaled_dot_product_attention(
            *(tensor.transpose(0, 1)[None] for tensor in heads),
            attn_mask=(distances >= -left) & (distances <= right),
            scale=scale,
            **options,
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def replace_varlen(monkeypatch):
    monkeypatch.setattr(VarlenAttention, "supports", staticmethod(lambda query: True))

    def replace_kernel(function):
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", function)
        monkeypatch.setattr(fused_attention, "varlen_attn", function)

    return replace_kernel


@pytest.mark.parametrize("family", ["llada", "mistral", "modernbert"])
def test_arguments_of_varlen_attn_describe_each_pattern(family, replace_varlen, tmp_path):
    replace_varlen(attend_each_sequence)
    assert_equals_oracle(family, tmp_path)
    assert VarlenAttention.kernel.is_enabled and VarlenAttention.kernel.verified_cases


@pytest.mark.parametrize("fault", ["error", "one wrong token", "nan"])
def test_faulty_kernel_is_replaced_by_the_plain_implementation(fault, replace_varlen, tmp_path, caplog):
    def attend_incorrectly(*arguments, **options):
        if fault == "error":
            raise TypeError("unexpected keyword argument")
        output = attend_each_sequence(*arguments, **options)
        output[5] *= torch.nan if fault == "nan" else 1.1
        return output

    replace_varlen(attend_incorrectly)
    assert_equals_oracle("llada", tmp_path)
    assert caplog.text.count("varlen_attn is disabled") == 1


def test_compiled_layers_are_reused_for_other_token_counts(graphs, tmp_path):
    queries = [*create_masks_of_two_texts(), *create_random_queries(causal=False)]
    assert_equals_oracle("llada", tmp_path, queries, compile="on", batch_size=9)
    assert PackedModel.kernel.is_enabled
    assert len(graphs) == 2


def test_flex_attention_equals_the_oracle_for_a_block_model(graphs, monkeypatch, tmp_path):
    monkeypatch.setattr(PackedModel.kernel, "is_enabled", False)
    queries = [*create_masks_of_two_texts(), *create_random_queries(causal=False, count=4)]
    assert_equals_oracle("sdar", tmp_path, queries, compile="on")
    assert FlexAttention.kernel.is_enabled and graphs


def test_masks_of_a_text_share_its_clean_copy_unless_gradients_are_enabled(tmp_path):
    queries = create_masks_of_two_texts()
    assert_equals_oracle("sdar", tmp_path, queries)
    traits = open_model(tmp_path).traits
    windows = [build_windows(query, traits)[0] for query in queries]
    inputs = [window.sequence for window in windows], [window.rows for window in windows], traits, CPU
    assert Batch(*inputs, is_compiled=True).input_ids.numel() == 3 * (45 + 30 + 44 + 28)
    with torch.no_grad():
        assert Batch(*inputs).input_ids.numel() == 3 * (45 + 30) + 44 + 28


def test_only_long_runs_on_a_gpu_compile_by_default():
    model = open_model(create_network("llama"), tokenizer=create_tokenizer(), device="cpu")
    assert not compilation.should_compile("auto", model, 10**15)
    model.weights_handle.device = torch.device("cuda")
    assert compilation.should_compile("auto", model, 10**15)
    assert not compilation.should_compile("auto", model, 10**6)
    assert not compilation.should_compile("off", model, 10**15)


@pytest.mark.parametrize("soft_cap", [None, 3.0])
@torch.no_grad()
def test_tiled_head_equals_log_softmax(soft_cap, monkeypatch):
    monkeypatch.setattr(head, "_TILE_SIZE", 16)
    torch.manual_seed(0)
    module = OutputHead(torch.nn.Tanh(), torch.nn.Linear(8, 64), 50, soft_cap=soft_cap)
    module.projection.weight *= 30
    module.projection.bias[16:32] = -torch.inf
    rows, target_ids = torch.randn(50, 8), torch.randperm(50)
    actual = torch.cat(list(head.Head(module, CPU, BatchLimits(64, 7, 4)).iterate_token_log_probs(rows, target_ids)))
    torch.testing.assert_close(actual, module(rows).log_softmax(-1)[torch.arange(50), target_ids])


def test_fused_lora_equals_peft_and_keeps_its_submodules_for_gradients():
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False)
    network, input_ids, calls = peft.get_peft_model(create_network("qwen2"), config).eval(), torch.arange(9)[None], []
    copied = create_inference_copy(network)
    layer = next(module for module in copied.modules() if isinstance(module, FusedLoraLinear))
    layer.lora_B["default"].register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    for is_grad_enabled in (False, True):
        with torch.set_grad_enabled(is_grad_enabled):
            torch.testing.assert_close(copied(input_ids).logits, network(input_ids).logits, atol=1e-4, rtol=1e-4)
    assert calls == [True]
    assert not any(isinstance(module, FusedLoraLinear) for module in network.modules())


def test_onednn_equals_the_oracle(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(cpu_matmul, "_MIN_WEIGHT_COUNT", 0)
    monkeypatch.setattr(cpu_matmul, "_MIN_SPEED_UP", 0)
    monkeypatch.setattr(cpu_matmul, "_is_onednn_faster", functools.cache(cpu_matmul._is_onednn_faster.__wrapped__))
    assert_equals_oracle("roberta", tmp_path)
    assert cpu_matmul.OneDnnMode.kernel.is_enabled and cpu_matmul.OneDnnMode.kernel.verified_cases
