"""Peak memory use, and recovery from out-of-memory errors."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.processes import PROCESS_TIMEOUT_SECONDS

from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.engine import residency, runner
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.utils import devices, out_of_memory


def test_out_of_memory_error_is_retried_with_smaller_batches(masked_fixture, monkeypatch, caplog):
    baseline, compute_hidden_states = masked_fixture.audit("ref"), runner.Runner.compute_hidden_states

    def raise_oom_on_large_batch(self, batch):
        if batch.input_ids.shape[1] > 200:
            raise torch.OutOfMemoryError
        return compute_hidden_states(self, batch)

    monkeypatch.setattr(runner.Runner, "compute_hidden_states", raise_oom_on_large_batch)
    np.testing.assert_allclose(
        masked_fixture.audit("ref").attacks["ref-base"].scores, baseline.attacks["ref-base"].scores, atol=1e-4
    )
    assert "Out of memory" in caplog.text


def test_persistent_out_of_memory_error_suggests_max_length(masked_fixture, monkeypatch):
    def raise_allocation_error(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(runner.Runner, "compute_hidden_states", raise_allocation_error)
    monkeypatch.setattr(out_of_memory, "release_memory", lambda: None)
    with pytest.raises(AuditError, match="--max_length"):
        masked_fixture.audit("loss")


@pytest.mark.parametrize("cause", ["flag", "memory estimate", "failed load"])
def test_models_are_loaded_one_at_a_time_if_both_do_not_fit(masked_fixture, monkeypatch, cause):
    attacks = ["ref", "informia", "jump"]
    baseline, load_network, handles, other_loaded_counts = masked_fixture.audit(attacks), Model.network.fget, set(), []

    def load_and_record(model):
        handles.add(model.weights_handle)
        other_loaded_count = sum(handle.is_loaded for handle in handles - {model.weights_handle})
        if other_loaded_count and cause == "failed load":
            raise torch.OutOfMemoryError
        other_loaded_counts.append(other_loaded_count)
        return load_network(model)

    monkeypatch.setattr(Model, "network", property(load_and_record))
    if cause == "memory estimate":
        monkeypatch.setattr(residency, "get_free_memory_bytes", lambda device: 1)
    swapping_run = masked_fixture.audit(attacks, one_model_at_a_time=cause == "flag")
    assert len(handles) == 2
    assert not any(other_loaded_counts)
    for key in baseline.attacks:
        np.testing.assert_allclose(swapping_run.attacks[key].scores, baseline.attacks[key].scores, atol=1e-4)


PEAK_MEMORY_SCRIPT = """
import resource, numpy as np, transformers
from support.model_factory import DECODER_CONFIG, create_tokenizer, open_model
from support.oracle import execute_queries
from mimir_dlm_plugin import Query
config = transformers.LlamaConfig(**DECODER_CONFIG | {"vocab_size": 126464, "max_position_embeddings": 512})
network = transformers.LlamaForCausalLM(config)
model = open_model(network, tokenizer=create_tokenizer(), mask_token_id=255, device="cpu")
queries = [Query(np.arange(512) + n, np.arange(0, 512, 2), np.arange(0, 512, 2)) for n in range(8)]
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
execute_queries(model, queries)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in other units elsewhere")
def test_peak_memory_is_below_the_size_of_a_batchs_logits():
    completed = subprocess.run(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT],
        cwd=Path(__file__).parent,
        capture_output=True,
        check=True,
        timeout=PROCESS_TIMEOUT_SECONDS,
    )
    # A CPU batch holds four sequences, whose full logits would need twice this limit.
    assert int(completed.stdout) < 2 * 512 * 126464 * 4


@pytest.mark.parametrize("process_count", [1, 8])
def test_buffers_of_all_processes_take_an_eighth_of_the_host_memory(process_count, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(process_count))
    monkeypatch.setattr(devices, "get_free_memory_bytes", lambda device: 6400)
    assert process_count * devices.get_host_buffer_bytes() == 800
