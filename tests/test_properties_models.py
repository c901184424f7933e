"""Properties of model fingerprints and of token spans, on generated inputs."""

import copy
import functools
import itertools
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support.model_factory import build_checkpoint, create_network, create_tokenizer, edit_config, open_model
from support.oracle import FullDistribution, execute_queries
from support.properties import limit_examples
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from mimir_dlm_plugin import Query
from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.tokenization.encoder import Encoder

ADAPTER_NAMES = ["default", "second"]


def assert_outputs_determined_by_fingerprint(observations):
    """`observations` has pairs of a fingerprint and the model's output for one fixed input."""
    for (fingerprint, output), (other_fingerprint, other_output) in itertools.combinations(observations, 2):
        assert fingerprint != other_fingerprint or np.allclose(output, other_output, atol=1e-5)


@functools.cache
def create_peft_model():
    settings = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(create_network("llama"), peft.LoraConfig(**settings, modules_to_save=["lm_head"]))
    model.add_adapter("second", peft.LoraConfig(**settings))
    return model.eval()


def apply_peft_operation(model, operation, number):
    name = ADAPTER_NAMES[number % 2]
    layers = [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
    match operation:
        case "activate":
            model.set_adapter(name)
        case "scale":
            layers[number // 2 % len(layers)].set_scale(name, 2 + number % 3)
        case "disable":
            model.unmerge_adapter()
            model.disable_adapter_layers()
        case "merge":
            model.enable_adapter_layers()
            model.merge_adapter([name])
        case "enable":
            model.enable_adapter_layers()
            model.unmerge_adapter()
        case _:
            parameters = [value for key, value in model.named_parameters() if operation in key]
            parameters[number % len(parameters)].data.view(-1)[-1 - number % 32] += 1


PEFT_OPERATIONS = st.sampled_from(
    ["activate", "scale", "disable", "merge", "enable", "lora_", "modules_to_save", "base_layer", "norm"]
)


@pytest.mark.filterwarnings("ignore:.*merged:UserWarning")
@limit_examples(15)
@given(st.lists(st.tuples(PEFT_OPERATIONS, st.integers(0, 63)), min_size=3, max_size=6))
@example([("scale", 0), ("activate", 1), ("merge", 0), ("disable", 0), ("enable", 0), ("lora_", 1)])
def test_change_to_the_logits_of_a_loaded_peft_model_changes_its_fingerprint(operations):
    model, tokenizer = copy.deepcopy(create_peft_model()), create_tokenizer()

    @torch.no_grad()
    def compute_fingerprint_and_logits():
        return open_model(model, tokenizer=tokenizer).fingerprint, model(torch.tensor([[5, 6, 7, 8]])).logits

    observations = [compute_fingerprint_and_logits()]
    for operation, number in operations:
        apply_peft_operation(model, operation, number)
        observations.append(compute_fingerprint_and_logits())
    assert_outputs_determined_by_fingerprint(observations)


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    return build_checkpoint("dream", tmp_path_factory.mktemp("checkpoint"))


CHECKPOINT_CHANGES = {
    "rms_norm_eps": st.floats(0.01, 1),
    "hidden_act": st.sampled_from(["gelu", "relu"]),
    "mask_token_id": st.integers(10, 250),
    "shift_logits": st.just(False),
    "block_size": st.integers(1, 4),
    "dtype": st.just("bfloat16"),
    "weight_index": st.integers(0, 1000),
}


@limit_examples(3)
@given(st.fixed_dictionaries(CHECKPOINT_CHANGES), st.permutations(list(CHECKPOINT_CHANGES)))
def test_change_to_the_output_of_a_checkpoint_changes_its_fingerprint(checkpoint_directory, values, change_order):
    query, options = Query([2, 3, 4, 5, 6, 7], [1, 4], [1, 4], FullDistribution()), {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = shutil.copytree(checkpoint_directory, Path(temporary_directory, "model"))

        def compute_fingerprint_and_logits():
            model = open_model(directory, **options)
            return model.fingerprint, execute_queries(model, [query])[0]

        observations = [compute_fingerprint_and_logits()]
        for name in change_order:
            if name == "weight_index":
                weights = {key: value.clone() for key, value in load_file(directory / "model.safetensors").items()}
                weights[sorted(weights)[values[name] % len(weights)]].view(-1)[-1] += 1
                save_file(weights, directory / "model.safetensors", {"format": "pt"})
            elif name in ("rms_norm_eps", "hidden_act"):
                edit_config(directory, **{name: values[name]})
            else:
                options[name] = values[name]
            observations.append(compute_fingerprint_and_logits())
    assert_outputs_determined_by_fingerprint(observations)


def create_vocabulary(tokens):
    return {token: index for index, token in enumerate(["[UNK]", "[MASK]", "[END]", *tokens])}


@functools.cache
def create_encoder(algorithm):
    """The three algorithms differ in how offsets cover whitespace, removed characters and multibyte characters."""
    if algorithm == "byte_level":
        vocabulary = create_vocabulary([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "Ġa"])
        backend = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("Ġ", "a")]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
    elif algorithm == "byte_fallback":
        vocabulary = create_vocabulary([*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"])
        backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
        backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    else:
        letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
        backend = Tokenizer(models.WordPiece(create_vocabulary(letters), unk_token="[UNK]"))
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    special_tokens = {"unk_token": "[UNK]", "mask_token": "[MASK]", "eos_token": "[END]"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens)
    return Encoder(tokenizer, Traits(context=64, mask_id=tokenizer.mask_token_id))


FRAGMENTS = [
    "a",
    "ab",
    " ",
    "  ",
    "\r\n",
    "\0",
    "[MASK]",
    "[END]",
    "e\u0301",
    "\ufb01",
    "\u200d",
    "\u4e2d",
    "\U0001f600",
]
UNICODE_TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=8).map("".join)


@pytest.mark.parametrize("algorithm", ["byte_level", "byte_fallback", "word_piece"])
@limit_examples(100)
@given(prompt=UNICODE_TEXTS, text=UNICODE_TEXTS)
@example(prompt="", text=" a \U0001f600 [MASK] ")
def test_token_spans_concatenate_to_the_input(algorithm, prompt, text):
    encoder = create_encoder(algorithm)
    document = encoder.encode(Passage(text, prompt=prompt), 0)
    spans = encoder.get_token_strings(document)
    assert "".join(spans) == prompt + text
    assert len(spans) == max(len(document.tokens), 1)
