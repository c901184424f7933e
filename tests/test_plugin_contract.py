"""Valid plugins that use parts of the contract that no built-in attack uses."""

import gc
import itertools
import weakref
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from support.model_factory import BASE_CONFIG, build_checkpoint, create_sentences, write_jsonl

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.readouts import NetworkReadout, PairReadout, TokenReadout
from mimir_dlm_plugin.utils.devices import choose_device

TEXTS = create_sentences(4, 0), create_sentences(4, 1)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return build_checkpoint("llama", tmp_path_factory.mktemp("model"))


def audit_checkpoint(checkpoint, attacks, **options):
    return dlm.audit(checkpoint, *TEXTS, attacks=attacks, no_controls=True, **options)


@dataclass(frozen=True)
class TokenColumn(TokenReadout):
    token_id: int = field(repr=False, compare=False)

    def read(self, log_probs, tokens):
        return log_probs[:, self.token_id]


@dataclass(frozen=True)
class ColumnDifference(dlm.Attack):
    name = "column_difference"

    def measure(self, doc):
        first, second = yield [dlm.Query(doc.tokens, [], doc.positions, TokenColumn(index)) for index in (100, 200)]
        return float(np.abs(first - second).mean())


@dataclass(frozen=True)
class ParameterShape(NetworkReadout):
    def run(self, network, query):
        return np.array(next(network.module.parameters()).shape)


@dataclass(frozen=True)
class EmbeddingWidth(dlm.Attack):
    name = "embedding_width"

    def measure(self, doc):
        (shape,) = yield [dlm.Query(doc.tokens, readout=ParameterShape())]
        return shape[1]


def test_readouts_that_differ_only_in_an_uncompared_field_get_separate_results(checkpoint):
    assert min(audit_checkpoint(checkpoint, ColumnDifference()).attacks["column_difference"].scores) > 0


def test_cost_estimate_tolerates_an_attack_that_indexes_a_network_readout(checkpoint):
    assert set(audit_checkpoint(checkpoint, EmbeddingWidth()).attacks["embedding_width"].scores) == {
        BASE_CONFIG["hidden_size"]
    }


@dataclass(frozen=True)
class FirstDocumentLength(dlm.Attack):
    name = "first_length"
    file: str = dlm.option("")
    length: int = dlm.prepared()

    def prepare(self, setup):
        return replace(self, length=len(next(itertools.islice(setup.read(self.file), 1)).tokens))

    def measure(self, doc):
        return self.length


def test_partially_read_file_is_fingerprinted_in_full(checkpoint, tmp_path):
    attack = FirstDocumentLength(file=str(write_jsonl(tmp_path / "texts.jsonl", ["w1 w2", "w3"])))
    audit_checkpoint(checkpoint, attack, out=tmp_path / "out")
    write_jsonl(tmp_path / "texts.jsonl", ["w1 w2 w4", "w3"])
    with pytest.raises(dlm.AuditError, match="other options or files"):
        audit_checkpoint(checkpoint, attack, out=tmp_path / "out")


PREPARED_READOUTS = weakref.WeakSet()


@dataclass(frozen=True)
class LargePairReadout(PairReadout):
    def compare(self, target, reference, tokens):
        return target[:, 0]

    def with_heads(self, target, reference):
        prepared = LargePairReadout()
        PREPARED_READOUTS.add(prepared)
        return prepared


@dataclass(frozen=True)
class PairAttack(dlm.Attack):
    name = "pair"

    def needs(self):
        return dlm.Need.SAME_TOKENS | dlm.Need.BOTH_HEADS

    def measure(self, doc):
        (values,) = yield [dlm.Query(doc.tokens, [], doc.positions, LargePairReadout())]
        return values.mean()


def test_release_frees_the_state_of_pair_readouts(checkpoint, monkeypatch):
    release, live_counts = QueryExecutor.release, []

    def release_and_count(executor, **options):
        live_counts.append(len(PREPARED_READOUTS))
        release(executor, **options)
        gc.collect()
        live_counts.append(len(PREPARED_READOUTS))

    monkeypatch.setattr(QueryExecutor, "release", release_and_count)
    audit_checkpoint(checkpoint, PairAttack(), ref_model=checkpoint)
    assert live_counts == [1, 0]


def test_each_process_uses_its_current_gpu_regardless_of_the_requested_index(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert choose_device("cuda:0") == torch.device("cuda", 1)
