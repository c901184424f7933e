"""A model that the caller has loaded is scored as it currently computes, and is never modified."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
import transformers
from support.assertions import assert_same_scores
from support.model_factory import build_checkpoint, create_network, create_sentences, create_tokenizer

import mimir_dlm_plugin as dlm

TEXTS = create_sentences(4, 0), create_sentences(4, 1)


def audit_network(network, attacks="loss", **options):
    return dlm.audit(network, *TEXTS, attacks=attacks, tokenizer=create_tokenizer(), no_controls=True, **options)


def create_lora_config(**settings):
    defaults = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**defaults | settings)


def create_peft_model(**settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(create_network("llama"), create_lora_config(**settings))
    model.add_adapter("second", create_lora_config())
    return model


@torch.no_grad()
def compute_expected_scores(network):
    """Return transformers' negated loss per text. Use a copy, since a forward pass can change PEFT's state."""
    network = copy.deepcopy(network).eval()
    token_ids = [torch.tensor([create_tokenizer().encode(text)]) for side in TEXTS for text in side]
    return [-network(input_ids=input_ids, labels=input_ids).loss.item() for input_ids in token_ids]


def scale_lora(model):
    for module in model.modules():
        if hasattr(module, "lora_A"):
            module.set_scale("default", 3)


STATE_CHANGES = {
    "active adapter": lambda model: model.set_adapter("second"),
    "both adapters": lambda model: model.base_model.set_adapter(["default", "second"]),
    "disabled": lambda model: model.disable_adapter_layers(),
    "scaling": scale_lora,
    "merged": lambda model: model.merge_adapter(["second"]),
    "weights": lambda model: model.base_model.model.model.layers[0].mlp.down_proj.lora_B.default.weight.data.mul_(2),
}


@pytest.mark.parametrize("change", STATE_CHANGES)
def test_query_cache_is_invalidated_by_a_change_of_peft_state(change, tmp_path):
    model = create_peft_model()
    scores_before = audit_network(model, query_cache=tmp_path).attacks["loss"].scores
    STATE_CHANGES[change](model)
    expected = compute_expected_scores(model)
    assert not np.allclose(scores_before, expected, atol=1e-3)
    np.testing.assert_allclose(audit_network(model, query_cache=tmp_path).attacks["loss"].scores, expected, atol=1e-4)


@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {}], ids=str)
def test_lora_that_modified_its_base_weights_requires_an_explicit_reference(settings):
    model = create_peft_model(**settings)
    if not settings:
        model.merge_adapter()
    with pytest.raises(dlm.AuditError, match="needs a reference model"):
        audit_network(model, "ref")


def capture_state(network):
    attributes = {
        name: (type(module), {key: repr(value) for key, value in vars(module).items() if key != "_modules"})
        for name, module in network.named_modules()
    }
    return attributes, [(parameter.requires_grad, parameter.grad) for parameter in network.parameters()]


@pytest.mark.parametrize("change", ["scaling", "disabled", "merged"])
def test_audit_does_not_modify_a_peft_model_even_temporarily(change):
    model, observed_states = create_peft_model(modules_to_save=["lm_head"], lora_dropout=0.5).train(), []
    STATE_CHANGES[change](model)
    model.get_input_embeddings().register_forward_hook(lambda *_: observed_states.append(capture_state(model)))
    expected = capture_state(model)
    audit_network(model, ["loss", "gradnorm"] if change == "merged" else ["gradnorm", "rarity"])
    assert observed_states
    assert all(state == expected for state in [*observed_states, capture_state(model)])


def test_concurrent_audits_do_not_affect_the_callers_forward_passes():
    model = create_peft_model().eval()
    input_ids = torch.tensor([[5, 6, 7, 8]])
    expected_logits, expected = model(input_ids).logits, audit_network(model, "ref")
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(audit_network, model, "ref") for _ in range(6)]
        while not all(future.done() for future in futures):
            assert torch.equal(model(input_ids).logits, expected_logits)
    for future in futures:
        assert future.result().attacks == expected.attacks


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_model_with_offloaded_weights_gives_the_same_scores(family, tmp_path):
    directory = build_checkpoint(family, tmp_path / "model")
    network = create_network(family)
    prefix, layers = network.base_model_prefix, {"llama": "layers", "gpt2": "h"}[family]
    device_map = {f"{prefix}.{name}": "cpu" for name, _ in network.base_model.named_children() if name != layers}
    device_map |= {f"{prefix}.{layers}.0": "cpu", f"{prefix}.{layers}.1": "disk", "lm_head": "cpu"}
    offloaded = transformers.AutoModelForCausalLM.from_pretrained(
        directory, device_map=device_map, offload_folder=tmp_path / "offload"
    )
    assert any(parameter.is_meta for parameter in offloaded.parameters())
    np.testing.assert_allclose(
        audit_network(offloaded).attacks["loss"].scores, compute_expected_scores(network), atol=1e-4
    )


@pytest.mark.parametrize("family", ["bert", "llama", "gemma2"])
def test_loaded_model_scores_as_its_checkpoint_and_is_not_modified(family, tmp_path):
    network, input_ids = create_network(family).train(), torch.tensor([[0, 5, 6, 254]])
    expected_state, expected_logits = capture_state(network), create_network(family)(input_ids).logits
    options = {"attacks": ["loss", "gradnorm"], "no_controls": True}
    tokenizer = create_tokenizer(add_boundary_tokens=family == "bert")
    loaded_run = dlm.audit(network, *TEXTS, tokenizer=tokenizer, **options)
    assert_same_scores(loaded_run, dlm.audit(build_checkpoint(family, tmp_path), *TEXTS, **options), atol=1e-4)
    assert capture_state(network) == expected_state
    assert torch.equal(network.eval()(input_ids).logits, expected_logits)
