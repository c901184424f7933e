"""The benchmark scripts run at a small size."""

import json
import runpy
from pathlib import Path

import pytest
from support.model_factory import build_checkpoint, create_sentences


@pytest.mark.slow
def test_sama_table_has_a_row_for_each_attack(tmp_path):
    for seed, split in enumerate(("train", "test")):
        path = tmp_path / "data/cache_100_200_1000_512" / split / "arxiv_ngram_13_0.8.jsonl"
        path.parent.mkdir(parents=True)
        path.write_text("\n".join(map(json.dumps, create_sentences(12, seed, (5, 8)))))
    base = build_checkpoint("llada", tmp_path / "base")
    arguments = f"--base_model {base} --filler {base} --data {tmp_path / 'data'} --domains arxiv --out {tmp_path}"
    runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/sama_table.py"))["main"](
        [*arguments.split(), "--n_samples", "10"]
    )
    assert (tmp_path / "table.md").read_text().count("| arxiv") == 14
