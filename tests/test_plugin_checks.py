"""`check_attack` and `check_adapter` accept correct plugins and detect injected faults."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support.model_factory import build_checkpoint, create_network, create_sentences, write_jsonl
from support.oracle import run_forward

from mimir_dlm_plugin import CoveringAttack, packing, prepared, registry
from mimir_dlm_plugin.engine import windowing
from mimir_dlm_plugin.testing import check_adapter, check_attack, fake_world

FAST_OPTIONS = {
    "update": ":passes=4",
    "trajectory": ":masks=2,importance=false",
    "ne": ":count=2",
    "sama": ":steps=4",
    "qskew": ":rounds=2",
}


@pytest.mark.parametrize(
    "name", [name for plugin_type, name in registry.load_registry().distributions if plugin_type == "attack"]
)
def test_built_in_attack_passes_check_attack(name, tmp_path):
    frequency_file = write_jsonl(tmp_path / "counts.jsonl", fake_world().nonmembers)
    check_attack(name + (f":frequencies={frequency_file}" if name == "dc_pdd" else FAST_OPTIONS.get(name, "")))


@dataclass(frozen=True)
class FaultyAttack(CoveringAttack):
    name = "broken"
    fault: str = ""
    state: dict = prepared()

    def prepare(self, setup):
        return replace(self, state={"started": 0, "count": itertools.count()})

    def measure(self, doc):
        self.state["started"] += 1
        call_index = next(self.state["count"])
        values = yield from self.per_token(doc)
        if self.fault == "one token":
            return values.mean() + 0 * values[1]
        offset_by_fault = {"finite": np.nan, "repeatable": np.random.default_rng().random(), "order": 0.01 * call_index}
        offset_by_fault |= {"batch": 0.01 * self.state["started"], "direction": -2 * values.mean()}
        return values.mean() + offset_by_fault.get(self.fault, 0)


@pytest.mark.parametrize("fault", ["finite", "repeatable", "order", "batch", "direction", "one token"])
def test_check_attack_detects_each_injected_fault(fault):
    with pytest.raises(AssertionError, match=f"model [a-z ]* {fault}"):
        check_attack(FaultyAttack(fault=fault))


def test_check_adapter_detects_each_injected_fault(masked_fixture, tmp_path, monkeypatch):
    directory, texts, network = build_checkpoint("dream", tmp_path), create_sentences(3, 0), create_network("qwen2")

    def compute_expected_logits(input_ids):
        return run_forward(network, input_ids[0], block_size=0).logits[0].roll(1, 0)

    check_adapter(directory, texts, compute_expected_logits)
    for model, options in (
        (directory, {"shift_logits": False, "expected": compute_expected_logits}),
        (masked_fixture.target, {"shift_logits": True}),
    ):
        with pytest.raises(AssertionError, match="not aligned"):
            check_adapter(model, masked_fixture.members, **options)
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="depends on the masked token"):
        patch.setattr(
            windowing,
            "_iterate_masked_windows",
            lambda query, traits, iterate=windowing._iterate_masked_windows: iterate(replace(query, masked=[]), traits),
        )
        check_adapter(directory, texts)
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="in a batch"):
        patch.setattr(
            packing.Batch, "attend", lambda _, q, k, v, *__: ((q @ k[:, :1].mT).softmax(-1) @ v[:, :1]).transpose(1, 2)
        )
        check_adapter(directory, texts)
