"""Decoders with a mask token, Dream's context length, and checkpoint code that was written for transformers 4."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.model_factory import MASK_ID, build_checkpoint, create_network, create_tokenizer, edit_config, open_model
from support.oracle import FullDistribution, compute_log_probs, create_random_queries, execute_queries
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mimir_dlm_plugin import AuditError, Query
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.tokenization.encoder import Encoder

DFACTORY_CONFIG = {"architectures": ["Qwen3ForBDLM"], "mask_token_id": MASK_ID}


def open_qwen3(directory, config_changes, **options):
    edit_config(build_checkpoint("qwen3", directory), **config_changes)
    return open_model(directory, **options)


@pytest.mark.parametrize(
    ("config_changes", "options", "message"),
    [
        (DFACTORY_CONFIG, {}, "Qwen3ForBDLM.*--block_size"),
        (DFACTORY_CONFIG, {"mask_token_id": MASK_ID}, "Qwen3ForBDLM.*--block_size"),
        ({"mask_token_id": MASK_ID}, {}, "mask_token_id=255.*--block_size.*0 for full attention"),
        ({"mask_token_id": 0}, {}, "mask_token_id=0.*--block_size"),
        ({"architectures": ["Qwen3ForBDLM"]}, {}, "Qwen3ForBDLM.*--mask_token_id"),
    ],
)
def test_decoder_with_unknown_attention_pattern_is_refused(config_changes, options, message, tmp_path):
    with pytest.raises(AuditError, match=message):
        open_qwen3(tmp_path, config_changes, **options)


@pytest.mark.parametrize(
    ("config_changes", "options", "block_size"),
    [
        (DFACTORY_CONFIG, {"block_size": 4}, 4),
        (DFACTORY_CONFIG, {"block_size": 0}, 0),
        (DFACTORY_CONFIG | {"block_size": 8}, {}, 8),
        ({"mask_token_id": MASK_ID, "is_causal": False}, {}, 0),
    ],
)
def test_decoder_with_mask_token_runs_as_masked_model(config_changes, options, block_size, tmp_path):
    model = open_qwen3(tmp_path, config_changes, **options)
    assert (model.traits.mask_id, model.traits.shifted, model.traits.block_size) == (MASK_ID, False, block_size)
    query = create_random_queries(causal=False)[0]
    expected = compute_log_probs(create_network("qwen3"), model.traits, query, is_decoder=True)
    np.testing.assert_allclose(execute_queries(model, [query])[0], expected, atol=1e-4)


def test_soldiff_order_head_is_ignored(tmp_path):
    model = open_qwen3(tmp_path, DFACTORY_CONFIG, block_size=4)
    path = tmp_path / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(weights | {"p_head.norm.weight": torch.ones(32)}, path)
    assert torch.equal(model.network.lm_head.weight.cpu(), weights["lm_head.weight"])


@pytest.mark.parametrize("config_changes", [{"mask_token_id": None}, {"architectures": ["DiffLlamaForCausalLM"]}])
def test_decoder_without_mask_token_remains_causal(config_changes, tmp_path):
    assert open_qwen3(tmp_path, config_changes).traits.causal


def test_dream_windows_are_2048_tokens_and_only_longer_queries_get_new_cache_keys(tmp_path):
    edit_config(build_checkpoint("dream", tmp_path), max_position_embeddings=131072)
    model = open_model(tmp_path)
    previous_traits = replace(model.traits, context=8192, fingerprint_context=None)
    previous_model = replace(model, encoder=Encoder(model.encoder.tokenizer, previous_traits, 256))
    assert model.fingerprint == previous_model.fingerprint
    for token_count, window_lengths in [(2047, [2048]), (2048, [2048, 2])]:
        query = Query(np.full(token_count, 5), [0, token_count - 1], [0, token_count - 1])
        current, previous = (BoundQuery(query, (bound_model,)) for bound_model in (model, previous_model))
        assert [window.sequence.length for window in current.windows[0]] == window_lengths
        assert (current.digest == previous.digest) == (len(window_lengths) == 1)


LEGACY_CODE = """
import torch, transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

class LegacyConfig(transformers.PretrainedConfig):
    model_type = "legacy"

    def __init__(self, rope_theta=1e4, rope_scaling=None, **arguments):
        self.rope_theta, self.rope_scaling = rope_theta, rope_scaling
        super().__init__(**arguments)

class LegacyModel(transformers.PreTrainedModel):
    config_class = LegacyConfig

    def __init__(self, config):
        super().__init__(config)
        frequencies, self.scale = ROPE_INIT_FUNCTIONS["default"](config, None)
        self.register_buffer("inv_freq", frequencies, persistent=False)
        self.head = torch.nn.Linear(4, 256, bias=False)
        {constructor_statement}

    def forward(self, input_ids):
        {forward_statement}
        return self.head(self.scale * (input_ids[..., None] * self.inv_freq).cos())
"""


def open_legacy_model(directory, constructor_statement="pass", forward_statement="pass"):
    create_tokenizer().save_pretrained(directory)
    code = LEGACY_CODE.format(constructor_statement=constructor_statement, forward_statement=forward_statement)
    (directory / "legacy.py").write_text(code)
    (directory / "config.json").write_text("{}")
    auto_map = {"AutoConfig": "legacy.LegacyConfig", "AutoModel": "legacy.LegacyModel"}
    sizes = {"vocab_size": 256, "hidden_size": 32, "num_attention_heads": 4}
    edit_config(directory, model_type="legacy", auto_map=auto_map, rope_theta=81, transformers_version="4.46", **sizes)
    save_file({"head.weight": torch.eye(256, 4)}, directory / "model.safetensors")
    return open_model(directory, trust_remote_code=True, mask_token_id=MASK_ID)


def test_checkpoint_code_gets_default_rope_frequencies(tmp_path):
    log_probs = execute_queries(open_legacy_model(tmp_path), [Query([5, 7], [0], [1], FullDistribution())])[0][0]
    np.testing.assert_allclose(log_probs[:4] - log_probs[4], np.cos(7 / np.array([1, 3, 9, 27])), atol=1e-5)
    assert "default" not in ROPE_INIT_FUNCTIONS


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        ({"constructor_statement": "from transformers.utils import LossKwargs"}, "ImportError.*LossKwargs"),
        ({"forward_statement": "self.config.use_cache"}, "AttributeError.*use_cache"),
    ],
)
def test_incompatible_checkpoint_code_names_transformers_versions(statements, cause, tmp_path):
    with pytest.raises(AuditError, match=rf"{transformers.__version__} \({cause}.*'4\.46'.*transformers 4\.x"):
        execute_queries(open_legacy_model(tmp_path, **statements), [Query([5, 7], [0], [0])])
    assert "default" not in ROPE_INIT_FUNCTIONS
