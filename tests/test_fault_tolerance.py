"""Recovery from killed processes, a corrupted query cache and a full disk."""

import errno
import itertools
import os
import resource
import signal
import subprocess
import sys

import pytest
from support.assertions import assert_same_scores
from support.model_factory import create_sentences, write_jsonl
from support.processes import MODULE_COMMAND, PROCESS_TIMEOUT_SECONDS, find_free_port, run_torchrun

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.engine.cache import QueryCache

# Runs the CLI, and sends itself SIGKILL inside the transaction of its third write to the query cache.
SELF_KILLING_SCRIPT = """
import functools, itertools, os, signal, sqlite3, sys
from mimir_dlm_plugin.cli import main
write_counter = itertools.count(1)
class Connection(sqlite3.Connection):
    def executemany(self, *arguments):
        super().executemany(*arguments)
        if next(write_counter) == 3:
            os.kill(os.getpid(), signal.SIGKILL)
sqlite3.connect = functools.partial(sqlite3.connect, factory=Connection)
main(sys.argv[1:])
"""
SELF_KILLING_COMMAND = [sys.executable, "-c", SELF_KILLING_SCRIPT]


def test_killed_run_resumes_in_two_processes_with_the_same_scores(masked_fixture, tmp_path):
    # Each of the two shards is larger than one chunk of 64 documents.
    members = write_jsonl(tmp_path / "members.jsonl", create_sentences(107, 5))
    attacks = ["sama:steps=2", "rarity", "recall", "trajectory:features=8,masks=2,classifier=logistic"]
    arguments = ["run", *masked_fixture.build_arguments(tmp_path / "out", members), "--no_controls"]
    arguments += [f"--attack={name}" for name in attacks]
    killed = subprocess.run([*SELF_KILLING_COMMAND, *arguments], capture_output=True, timeout=PROCESS_TIMEOUT_SECONDS)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert not (tmp_path / "out/run.json").exists()
    assert run_torchrun(*arguments).count("Results are in") == 1
    resumed, uninterrupted = dlm.load_run(tmp_path / "out"), masked_fixture.audit(attacks, members=members)
    assert_same_scores(resumed, uninterrupted)
    assert resumed.texts_per_process == [66, 65]
    assert 0 < resumed.passes_run < uninterrupted.passes_run


def test_interrupted_run_recomputes_at_most_one_chunk(masked_fixture, tmp_path, monkeypatch):
    options = {"members": create_sentences(200, 5), "query_cache": tmp_path}
    put, write_counter = QueryCache.put, itertools.count(1)

    def interrupt_third_write(*arguments):
        if next(write_counter) == 3:
            raise KeyboardInterrupt
        put(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(QueryCache, "put", interrupt_third_write)
        masked_fixture.audit("loss", **options)
    # Four passes for each of 224 texts, except for two cached chunks of 64 texts. The held-out loss adds up to 48.
    assert -2 <= masked_fixture.audit("loss", **options).passes_run - 4 * (224 - 2 * 64) <= 48


@pytest.mark.slow
def test_killed_rank_fails_the_other_rank_without_a_launcher(masked_fixture, tmp_path):
    # Rank 1 has two chunks and two models, so it reaches its third write before the final collective operation.
    members = write_jsonl(tmp_path / "members.jsonl", create_sentences(107, 5))
    arguments = ["run", *masked_fixture.build_arguments(tmp_path / "out", members), "--attack=ref", "--no_controls"]
    environment = os.environ | {"WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    with subprocess.Popen([*SELF_KILLING_COMMAND, *arguments], env=environment | {"RANK": "1"}) as rank_one:
        try:
            rank_zero = subprocess.run(
                [*MODULE_COMMAND, *arguments],
                env=environment | {"RANK": "0"},
                capture_output=True,
                text=True,
                timeout=PROCESS_TIMEOUT_SECONDS,
            )
            assert rank_one.wait(PROCESS_TIMEOUT_SECONDS) == -signal.SIGKILL
        finally:
            rank_one.kill()
    assert "Another process of this run died" in rank_zero.stderr
    assert rank_zero.returncode == 2


def test_full_disk_raises_a_clear_error_and_preserves_finished_work(masked_fixture, tmp_path, monkeypatch):
    masked_fixture.audit("loss", out=tmp_path)
    original_content, original_limits = (tmp_path / "run.json").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, original_limits[1]))
    try:
        with pytest.raises(AuditError, match=r"query cache.*free some space"):
            masked_fixture.audit("ref", out=tmp_path, quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, original_handler)

    def raise_no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(AuditError, match="No space left"):
        patch.setattr(os, "fsync", raise_no_space)
        masked_fixture.audit("ref", out=tmp_path)
    assert (tmp_path / "run.json").read_bytes() == original_content
    assert not list(tmp_path.glob("*.partial"))
    finished = masked_fixture.audit("ref", out=tmp_path)
    assert list(finished.attacks) == ["loss", "ref-base"]
    assert finished.passes_run == 0
