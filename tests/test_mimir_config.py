"""MIMIR and SAMA config files, their flag overrides and their data sources."""

import json
from compression import zstd

import huggingface_hub
import numpy as np
import pytest
import yaml
from support.model_factory import create_tokenizer, write_jsonl

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.mimir_io.config import read_config
from mimir_dlm_plugin.mimir_io.datasets import load_texts
from mimir_dlm_plugin.mimir_io.hub import get_hub_path


def load_config_texts(path, *flags, neighbours=False):
    records = load_texts(read_config(path, flags), neighbours).records
    return [
        [passage.text for record in records if record.side == side for passage in record.passages]
        for side in ("member", "nonmember")
    ]


def write_json_lines(path, items):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return str(path)


def test_flags_override_config_fields_as_in_mimir(tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        yaml.safe_dump({"n_samples": 9, "full_doc": True, "ref_config": {"model": "gpt2"}})
    )
    assert read_config(tmp_path / "sweep.yaml")["ref_config"] == {"models": ["gpt2"]}
    flags = (
        "--n_samples=5 --n_samples 7 --full_doc --load_from_hf False --models a b:step1 --num_shots 2 --revision None"
    )
    flags += (
        " --blackbox_attacks loss+min_k+++ref,zlib min_k++ --neighborhood_config.top_p 0.5 --top_p 0.1 --max_subs 3"
    )
    config = read_config(tmp_path / "sweep.yaml", [*flags.split(), "--baselines_only", "true", "--results", "custom"])
    expected = {"experiment_name": "sweep", "n_samples": 7, "full_doc": False, "load_from_hf": False, "revision": None}
    expected |= {
        "ref_config": {"models": ["a", "b:step1"]},
        "recall_config": {"num_shots": 2},
        "top_p": 0.1,
        "max_substrs": 3,
    }
    assert config.items() >= expected.items()
    assert config["neighborhood_config"]["top_p"] == 0.5
    assert config["blackbox_attacks"] == ["loss", "min_k++", "ref", "zlib", "min_k++"]
    assert config["env_config"]["results"] == "custom"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scoring_model_name": "gpt2"}, "scoring_model_name"),
        ({"tok_by_tok": True}, "tok_by_tok"),
        ({"pre_perturb_pct": 0.1}, "pre_perturb_pct"),
        ({"dataset_nonmember_other_sources": ["arxiv"]}, "dataset_nonmember_other_sources"),
        ({"openai_config": {"key": "sk-secret", "model": "davinci"}}, "openai_config"),
        ({"blackbox_attacks": ["ne"], "neighborhood_config": {"model": "t5-small"}}, "neighborhood_config.model"),
        ({"n_sample": 5}, "Did you mean 'n_samples'"),
        ({"n_samples": "many"}, "an integer"),
        ({"ref_config": None}, "ref_config.models"),
        ({"load_from_cache": True}, "no cache file"),
        ({"full_doc": True}, "not a list of passages"),
        ({"min_words": 99}, "min_words"),
        ({"load_from_hf": True, "specific_source": "Github"}, "github_ngram_13_0.8"),
    ],
)
def test_unsupported_or_invalid_field_is_reported_before_weights_load(
    changes, message, masked_fixture, tmp_path, run_cli, forbid_weight_loading
):
    output = run_cli("run", "--config", masked_fixture.write_config(tmp_path, **changes), status=2)
    assert message in output
    assert "sk-secret" not in output
    assert not (tmp_path / "results").exists()


def test_presampled_texts_are_filtered_and_cached_as_in_mimir(masked_fixture, tmp_path, run_cli):
    source = write_json_lines(
        tmp_path / "s.jsonl", [{"body": text} for text in ("a b", "a  b\nc d e", "a  b\nc d e", "f g h ", "i j k")]
    )
    files = {"presampled_dataset_member": source, "presampled_dataset_nonmember": source}
    config = masked_fixture.write_config(tmp_path, **files, dataset_key="body", min_words=3, max_words=4, n_samples=2)
    assert load_config_texts(config)[0] == ["a  b\nc d", "f g h"]
    assert load_config_texts(config, "--max_words_cutoff", "false")[0] == ["f g h ", "i j k"]
    expected_filtered_rows = {"left out for min_words": [1], "cut at max_words": [2], "left out as repeats": [3]}
    assert load_texts(read_config(config)).source["filtered"]["member"] == expected_filtered_rows
    run_cli("run", "--config", config, "--dump_cache", "true")
    assert (tmp_path / "cache/cache_3_4_2_512/test/the_pile_tiny_set.jsonl").read_text() == '"a  b\\nc d"\n"f g h"\n'
    assert load_config_texts(config, "--load_from_cache", "true") == load_config_texts(config)


def test_hub_dataset_is_read_from_the_local_hub_cache(masked_fixture, tmp_path, run_cli, monkeypatch):
    repository = tmp_path / "cache/datasets--iamgroot42--mimir"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    snapshot_directory = repository / "snapshots" / ("0" * 40) / "cache_100_200_1000_512"
    for split, texts in (("train", masked_fixture.members), ("test", masked_fixture.nonmembers)):
        write_json_lines(snapshot_directory / split / "github_ngram_13_0.8.jsonl", texts)
        neighbours = [[[f"w1 {text}", f"w2 {text}"]] for text in texts]
        write_json_lines(
            snapshot_directory / f"{split}_neighbors/github_ngram_13_0.8_neighbors_2_bert_in_place_swap.jsonl",
            neighbours,
        )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    neighborhood_config = {"model": "bert", "n_perturbation_list": [1, 2], "load_from_cache": True}
    config = masked_fixture.write_config(
        tmp_path,
        load_from_hf=True,
        specific_source="Github_ngram_13_<0.8_truncated",
        neighborhood_config=neighborhood_config,
    )
    assert load_config_texts(config) == [masked_fixture.members, masked_fixture.nonmembers]
    run_cli("run", "--config", config, "--attack", "ne", "--no_controls", "--out", tmp_path / "out")
    assert list(dlm.load_run(tmp_path / "out").attacks) == ["loss", "ref-base", "ne-1", "ne-2"]
    with pytest.raises(AuditError, match=r"gated.*hf auth login"):
        load_config_texts(config, "--specific_source", "c4")
    assert get_hub_path("the_pile_full_pile", "test") == "cache_100_200_10000_512/test/full_pile.jsonl"


def test_pile_subsets_and_named_datasets_are_read_from_data_source(masked_fixture, tmp_path):
    (tmp_path / "pile").mkdir()
    for name in ("00", "test"):
        rows = [{"text": f"{name} {subset}", "meta": {"pile_set_name": subset}} for subset in ("Tiny-Set", "ArXiv")]
        (tmp_path / f"pile/{name}.jsonl.zst").write_bytes(zstd.compress("\n".join(map(json.dumps, rows)).encode()))
    config = masked_fixture.write_config(tmp_path, presampled_dataset_member=None, presampled_dataset_nonmember=None)
    assert load_config_texts(config, "--data_source", str(tmp_path)) == [["00 Tiny-Set"], ["test Tiny-Set"]]
    with pytest.raises(AuditError, match="only ArXiv, Tiny-Set"):
        load_config_texts(config, "--data_source", str(tmp_path), "--specific_source", "arxiv")
    write_json_lines(tmp_path / "set/train.jsonl", [{"text": "from a set"}])
    assert load_config_texts(config, "--data_source", str(tmp_path), "--dataset_member", str(tmp_path / "set"))[0] == [
        "from a set"
    ]


def test_token_arrays_and_full_documents_score_as_their_texts(masked_fixture, tmp_path, run_cli):
    texts_by_side = {"member": masked_fixture.members[:6], "nonmember": masked_fixture.nonmembers[:4]}
    texts_by_side = {side: [" ".join(text.split()[:12]) for text in texts] for side, texts in texts_by_side.items()}
    text_run = masked_fixture.audit("ref", members=texts_by_side["member"], nonmembers=texts_by_side["nonmember"])
    text_scores = text_run.attacks["ref-base"].values
    array_config, document_config = {"pretokenized": True}, {"full_doc": True, "max_substrs": 2}
    for side, texts in texts_by_side.items():
        np.save(tmp_path / side, create_tokenizer()(texts)["input_ids"])
        array_config[f"presampled_dataset_{side}"] = str(tmp_path / f"{side}.npy")
        pairs = [{"text": [*texts[index : index + 2], "w1"]} for index in range(0, len(texts), 2)]
        document_config[f"presampled_dataset_{side}"] = write_json_lines(tmp_path / f"{side}.jsonl", pairs)
    for name, changes, expected in (
        ("arrays", array_config, text_scores),
        ("documents", document_config, text_scores.reshape(-1, 2).max(1)),
    ):
        run_cli(
            "run",
            "--config",
            masked_fixture.write_config(tmp_path, **changes),
            "--no_controls",
            "--out",
            tmp_path / name,
        )
        np.testing.assert_allclose(dlm.add(tmp_path / name, "recall").attacks["ref-base"].values, expected, atol=1e-4)


def test_config_run_keeps_unequal_set_sizes_and_writes_another_seed_to_a_sibling_directory(
    masked_fixture, tmp_path, run_cli
):
    config = masked_fixture.write_config(
        tmp_path, presampled_dataset_nonmember=str(write_jsonl(tmp_path / "n.jsonl", masked_fixture.nonmembers[:10]))
    )
    run_cli("run", "--config", config, "--attack", "recall")
    results_directory = masked_fixture.get_results_directory(tmp_path)
    assert json.loads((results_directory / "raw_data.json").read_text()) == {
        "nonmember": masked_fixture.nonmembers[:10],
        "member": masked_fixture.members,
    }
    recall = json.loads((results_directory / "recall_results.json").read_text())
    assert recall["raw_results"]["nonmember"] == [[text] for text in masked_fixture.nonmembers[1:10]]
    assert [len(scores) for scores in recall["predictions"].values()] == [24, 9]
    assert "This run goes to" in run_cli("run", "--config", config, "--random_seed", 1)
    run_cli("run", "--config", config, "--random_seed", 1, "--attack", "zlib")
    (sibling_directory,) = results_directory.parents[1].glob("*@*/tiny_set")
    assert list(dlm.load_run(sibling_directory).attacks) == ["loss", "ref-base", "zlib"]
    assert list(dlm.load_run(results_directory).attacks) == ["loss", "ref-base", "recall"]


def test_sama_config_runs_the_released_variant(masked_fixture, tmp_path, run_cli):
    for name, texts in (("train", masked_fixture.members), ("test", masked_fixture.nonmembers)):
        (tmp_path / f"{name}_subset.json").write_text(json.dumps({"data": {"text": texts}, "indices": []}))
    files = {"json_train_path": "./train_subset.json", "json_test_path": "./test_subset.json"}
    common_settings = {
        "load_from_base_dir": True,
        "target_model": masked_fixture.target,
        "datasets": [files],
        "seed": 42,
        "device": "cuda",
    }
    config = {
        "global": common_settings | {"test_samples": None, "max_length": 512},
        "loss": {"module": "loss", "mc_num": 4},
        "loss-calibration": {"module": "ratio", "reference_model_path": masked_fixture.reference},
        "Sama": {
            "module": "sama",
            "l_schedule": "linear",
            "reference_model_path": masked_fixture.reference,
            "hf_token": "hf_secret",
        },
    }
    (tmp_path / "sama.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    run_cli(
        "run", "--config", tmp_path / "sama.yaml", "--base_dir", tmp_path, "--no_controls", "--out", tmp_path / "out"
    )
    run = dlm.load_run(tmp_path / "out")
    (expected,) = masked_fixture.audit("sama:variant=released,steps=4,subset_size=8", random_seed=42).attacks.values()
    assert list(run.attacks) == ["loss", "loss-calibration-base", "sama"]
    assert "hf_secret" not in repr(run)
    assert run.attacks["sama"].scores == pytest.approx(expected.scores, abs=1e-2)
