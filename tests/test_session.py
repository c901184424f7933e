"""Consecutive audits in one session give the results of separate audits, and repeat none of their work."""

import contextlib
from collections import Counter

import peft
import pytest
import torch
import transformers
from support.assertions import assert_same_scores
from support.model_factory import build_checkpoint, create_sentences, open_model

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.attacks import update_direction
from mimir_dlm_plugin.attacks.rarity import Rarity
from mimir_dlm_plugin.data.sources import read_texts
from mimir_dlm_plugin.engine.runner import Runner
from mimir_dlm_plugin.models import loader
from mimir_dlm_plugin.results.identity import RunIdentity
from mimir_dlm_plugin.runs.session import AuditSession
from mimir_dlm_plugin.runs.specs import parse_specs
from mimir_dlm_plugin.settings import AuditSettings, ColumnSettings
from mimir_dlm_plugin.stock import StockAdapter
from mimir_dlm_plugin.tokenization.encoder import Encoder

TEXTS = {"member": create_sentences(4, 0), "nonmember": create_sentences(4, 1)}
ATTACKS = ["rarity", "ref", "update:passes=2"]
OPTIONS = {"quantization": "none", "no_model_check": True, "no_controls": True}


def open_session(references=(), **options):
    texts, settings = read_texts(TEXTS, ColumnSettings()), AuditSettings(**OPTIONS | options)
    return contextlib.closing(AuditSession(texts, references, parse_specs(ATTACKS), settings))


def save_loras(base, directory, *, save_embedding_layers=False, **settings):
    for step in (1, 2):
        network = open_model(base).trainable_network
        network.name_or_path = str(base)
        config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["up_proj"], **settings)
        peft_model = peft.get_peft_model(network, config)
        for name, weight in peft_model.named_parameters():
            if "modules_to_save" in name or (save_embedding_layers and "embed_tokens" in name):
                weight.data += 0.1 * torch.randn_like(weight)
        peft_model.save_pretrained(directory / f"checkpoint-{step}", save_embedding_layers=save_embedding_layers)
        yield directory / f"checkpoint-{step}"


def assert_same_run(actual, target, **options):
    expected = dlm.audit(target, *TEXTS.values(), attacks=ATTACKS, **OPTIONS | options)
    assert_same_scores(actual, expected)
    assert (actual.target, actual.references, actual.data) == (expected.target, expected.references, expected.data)
    for key, losses in expected.held_out_loss.items():
        assert actual.held_out_loss[key] == pytest.approx(losses, abs=1e-4)


def test_loras_share_the_base_the_tokens_and_the_reference_passes(tmp_path, monkeypatch):
    base = build_checkpoint("llada", tmp_path / "base")
    first, second = save_loras(base, tmp_path, modules_to_save=["model.norm"])
    call_counts = Counter()

    def count_calls(owner, name, weigh=lambda *_: 1):
        function = getattr(owner, name)

        def count_and_call(*arguments, **keywords):
            call_counts[name] += weigh(*arguments)
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, count_and_call)

    for owner, name in ((StockAdapter, "load"), (Encoder, "encode"), (Rarity, "prepare"), (loader, "hash_files")):
        count_calls(owner, name)
    count_calls(update_direction._Eigenbasis, "__init__", lambda _, blocks: blocks.shape[-1] > 2)
    count_calls(Runner, "run", lambda runner, requests, *_: len(requests) * (runner.name == str(base)))
    with open_session() as session:
        runs = [session.audit(first)]
        assert (call_counts["load"], call_counts["encode"]) == (1, 8)
        assert min(call_counts["run"], call_counts["__init__"]) > 0
        call_counts.clear()
        runs.append(session.audit(second))
        assert +call_counts == {"hash_files": 1}
        reseeded = session.audit(second, identity=RunIdentity("lora", 2, "texts", 5))
        assert call_counts["load"] == call_counts["encode"] == 0
    assert_same_run(runs[0], first)
    assert_same_run(runs[1], second)
    assert_same_run(reseeded, second, random_seed=5)


def test_lora_that_overwrites_base_weights_does_not_affect_the_next_audit(tmp_path):
    base = build_checkpoint("llama", tmp_path / "base")
    _, overwriting = save_loras(base, tmp_path / "overwriting", save_embedding_layers=True)
    _, plain = save_loras(base, tmp_path / "plain")
    with open_session() as session:
        runs = [session.audit(target) for target in (overwriting, plain)]
    assert_same_run(runs[0], overwriting)
    assert_same_run(runs[1], plain)


@pytest.mark.parametrize("is_swapping", [False, True])
def test_only_the_current_target_and_the_reference_stay_loaded(is_swapping, tmp_path):
    base, *targets = (build_checkpoint("llama", tmp_path / str(seed), seed) for seed in range(3))
    with open_session([base], one_model_at_a_time=is_swapping) as session:
        runs = [session.audit(target) for target in targets]
        model_sets = [session.create_audit(target).model_set for target in targets]
        handles = [model.weights_handle for model in (*(one.target for one in model_sets), *model_sets[0].references)]
        assert not handles[0].is_loaded
        assert sum(handle.is_loaded for handle in handles) == (1 if is_swapping else 2)
    assert not any(handle.is_loaded for handle in handles)
    assert_same_run(runs[1], targets[1], ref_model=base)


def test_loaded_target_is_audited_with_its_current_weights(tmp_path):
    base = build_checkpoint("llama", tmp_path)
    target, reference = (transformers.AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    with open_session([reference]) as session:
        for _ in range(2):
            for weight in target.parameters():
                weight.data += 0.05 * torch.randn_like(weight)
            run = session.audit(target)
    assert_same_run(run, target, ref_model=reference)
