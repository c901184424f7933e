"""Scheduling, background hashing, resuming and sampling, with their thresholds lowered to suit tiny audits."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest
from support.assertions import assert_same_scores

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.attacks.ref import Ref
from mimir_dlm_plugin.attacks.update import Update
from mimir_dlm_plugin.engine import executor, overlap, scheduler, score_cache, sharding
from mimir_dlm_plugin.engine.cache import QueryCache
from mimir_dlm_plugin.engine.runner import Runner
from mimir_dlm_plugin.models import loader, model
from mimir_dlm_plugin.stock import StockAdapter

ATTACKS = ["rarity", "ref", "its"]


def record_calls(monkeypatch, owner, name, describe=lambda *_: None):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(describe(*args)) or original(*args, **kwargs))
    return calls


@pytest.fixture(scope="module")
def expected_run(masked_fixture):
    return masked_fixture.audit(ATTACKS)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_CHUNK_DOCUMENTS", 8)


@pytest.fixture
def busy_device(monkeypatch, small_chunks):
    """Simulate a GPU that stays busy for five host steps after each batch. Return whether each step did work."""
    steps = []
    monkeypatch.setattr(overlap, "is_asynchronous", lambda device: True)
    monkeypatch.setattr(overlap, "run_while_busy", lambda device, step: steps.extend(step() for _ in range(5)))
    return steps


def test_host_work_during_batches_changes_no_score_and_is_cached(masked_fixture, expected_run, busy_device, tmp_path):
    assert_same_scores(masked_fixture.audit(ATTACKS, query_cache=tmp_path), expected_run)
    assert sum(busy_device) >= 48
    assert masked_fixture.audit(ATTACKS, query_cache=tmp_path).passes_run == 0


def test_attack_error_during_a_batch_is_not_mistaken_for_the_models(masked_fixture, busy_device):
    @dataclass(frozen=True)
    class Failing(Ref):
        def measure(self, doc):
            if busy_device:
                raise MemoryError("in the attack")
            return super().measure(doc)

    with pytest.raises(MemoryError, match="in the attack"):
        masked_fixture.audit(Failing(), no_model_check=True)


def test_swapped_models_load_once_for_all_documents(masked_fixture, expected_run, small_chunks, monkeypatch):
    monkeypatch.setattr(executor, "MAX_CHUNK_TOKENS", 2000)
    loads = record_calls(monkeypatch, StockAdapter, "load")
    assert_same_scores(masked_fixture.audit(ATTACKS, one_model_at_a_time=True), expected_run)
    # The attacks take two rounds, and the comparison of the models' weights takes one.
    assert len(loads) <= 2 + 2 + 2


def test_models_on_two_devices_run_in_two_threads(masked_fixture, expected_run, small_chunks, monkeypatch):
    calls = record_calls(monkeypatch, Runner, "run", lambda runner, *_: (runner.name, threading.current_thread()))
    assert_same_scores(masked_fixture.audit(ATTACKS, device="cpu", ref_device="cpu:1"), expected_run)
    assert {name for name, thread in calls if thread is not threading.main_thread()} == {masked_fixture.reference}


def test_batches_run_while_the_weights_are_hashed(masked_fixture, expected_run, monkeypatch, tmp_path):
    has_run, hash_files, model_names = threading.Event(), loader.hash_files, set()

    def hash_after_first_batches(paths):
        assert has_run.wait(60)
        return hash_files(paths)

    def record_model(runner, *_):
        model_names.add(runner.name)
        if len(model_names) == 2:
            has_run.set()

    monkeypatch.setattr(model, "_MIN_BACKGROUND_HASH_BYTES", 0)
    monkeypatch.setattr(loader, "hash_files", hash_after_first_batches)
    record_calls(monkeypatch, Runner, "compute_hidden_states", record_model)
    assert_same_scores(masked_fixture.audit(ATTACKS, out=tmp_path), expected_run)
    stored_run = dlm.load_run(tmp_path)
    assert (stored_run.target, stored_run.references) == (expected_run.target, expected_run.references)
    (tmp_path / "run.json").unlink()
    assert masked_fixture.audit(ATTACKS, out=tmp_path).passes_run == 0


def test_resumed_run_reuses_saved_measurements_unless_damaged_or_outdated(masked_fixture, monkeypatch, tmp_path):
    for module in (score_cache, sharding):
        monkeypatch.setattr(module, "DOCUMENTS_PER_FILE", 16)
    expected = masked_fixture.audit("ref", out=tmp_path, no_controls=False)
    lookups = record_calls(monkeypatch, QueryCache, "get", lambda cache, fingerprint, digests: len(digests))

    def resume(attack="ref"):
        (tmp_path / "run.json").unlink()
        lookups.clear()
        return masked_fixture.audit(attack, out=tmp_path, no_controls=False)

    resumed = resume()
    assert (resumed.attacks, resumed.controls) == (expected.attacks, expected.controls)
    assert sum(lookups) == 2, "only the samples of the two models' weights"
    for path in tmp_path.glob("queries/scores/*"):
        next(path.iterdir()).write_bytes(b"PK\x03\x04 damaged")
    assert resume().attacks == expected.attacks
    assert 2 < sum(lookups) < 48 * 8
    (tmp_path / "ref-base_results.json").unlink()
    assert_same_scores(resume(Ref(masks=2)), masked_fixture.audit(Ref(masks=2)))


def test_resumed_run_reuses_aggregated_scores(causal_fixture, monkeypatch, tmp_path):
    monkeypatch.setattr(score_cache, "DOCUMENTS_PER_FILE", 16)
    expected = causal_fixture.audit("update", out=tmp_path)
    (tmp_path / "run.json").unlink()
    monkeypatch.setattr(Update, "aggregate", lambda *_: pytest.fail("the texts were measured again"))
    assert causal_fixture.audit("update", out=tmp_path).attacks == expected.attacks


def test_max_texts_samples_each_side_by_seed_and_content(masked_fixture, run_cli, tmp_path):
    def list_hashes(**options):
        return set(masked_fixture.audit("loss", **options).texts["sha256"])

    run_cli("run", *masked_fixture.build_arguments(tmp_path), "--attack=loss", "--max_texts=6", "--no_controls")
    run = dlm.add(tmp_path, "zlib")
    assert run.texts["side"] == 6 * ["member"] + 6 * ["nonmember"]
    assert run.notes == ["A random sample of 12 of the 48 texts was audited (--max_texts)."]
    all_scores = np.concatenate(masked_fixture.audit("loss").scores("loss"))
    rows = np.array(run.texts["row"]) - 1 + np.repeat([0, 24], 6)
    np.testing.assert_allclose(np.concatenate(run.scores("loss")), all_scores[rows], atol=1e-4)
    sample = set(run.texts["sha256"])
    assert sample < list_hashes(max_texts=9, members=masked_fixture.members[::-1])
    assert sample != list_hashes(max_texts=6, random_seed=1)
    with pytest.raises(dlm.AuditError, match="--max_texts"):
        dlm.add(tmp_path, "min_k", max_texts=7)
    with pytest.raises(dlm.AuditError, match="--max_texts"):
        list_hashes(max_texts=6, random_assignment=True)
