"""Reuse, integrity and confidentiality of the query cache."""

import sqlite3

import numpy as np
import pytest
from support.assertions import assert_same_scores
from support.model_factory import build_checkpoint

from mimir_dlm_plugin.engine.cache import QueryCache

pytestmark = pytest.mark.usefixtures("omit_held_out_loss")


def test_shared_query_cache_computes_the_reference_once(masked_fixture, tmp_path):
    cache_directory, second_target = tmp_path / "cache", build_checkpoint("llada", tmp_path / "second_target")
    assert masked_fixture.audit("ref", query_cache=cache_directory).passes_run == 48 * 8
    assert masked_fixture.audit("ref", base_model=second_target, query_cache=cache_directory).passes_run == 48 * 4


@pytest.mark.parametrize(
    ("corruption", "expected_pass_count"), [("garbage", 48 * 4), ("truncated", 48 * 4), ("one entry", 1)]
)
def test_corrupted_cache_is_reported_and_recomputed(corruption, expected_pass_count, masked_fixture, tmp_path, caplog):
    expected = masked_fixture.audit("loss", query_cache=tmp_path)
    (path,) = tmp_path.rglob("*.sqlite")
    if corruption == "one entry":
        with sqlite3.connect(path) as database:
            database.execute("UPDATE answers SET sealed = zeroblob(length(sealed)) WHERE rowid = 5")
    else:
        path.write_bytes(b"garbage" * 999 if corruption == "garbage" else path.read_bytes()[:10_000])
    actual = masked_fixture.audit("loss", query_cache=tmp_path)
    assert_same_scores(actual, expected)
    assert f"{path} is damaged" in caplog.text
    assert actual.passes_run == expected_pass_count


def test_cached_token_ids_are_not_stored_in_plaintext(tmp_path):
    tokens = np.arange(1000, 1020)
    QueryCache(tmp_path).put("model", {b"digest": tokens})
    assert tokens.tobytes() not in next(tmp_path.rglob("*.sqlite")).read_bytes()
    assert QueryCache(tmp_path).get("model", [b"digest", b"other"])[b"digest"].tolist() == tokens.tolist()
