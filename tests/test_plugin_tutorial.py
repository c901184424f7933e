"""Every file, snippet and command of docs/plugins.md works as shown."""

import re
import shlex

import numpy as np
import pytest
from support.manual import REPOSITORY_ROOT, read_code_blocks
from support.model_factory import build_checkpoint, create_sentences, write_jsonl
from support.plugin_modules import audit_fake_model

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.testing import check_attack, fake_world

BLOCKS = read_code_blocks("docs/plugins.md")
SOURCE_BY_FILENAME = {filename: source for filename, _, source in BLOCKS if filename}


def select_snippets(expected_language):
    return [source for filename, language, source in BLOCKS if language == expected_language and not filename]


@pytest.fixture(autouse=True)
def write_tutorial_files(plugin_directory):
    for filename, source in SOURCE_BY_FILENAME.items():
        plugin_directory.write(filename, source)


def test_adaptive_attack_passes_check_attack():
    check_attack("unmasking:Unmasking:rounds=2")


def test_attack_with_several_references_is_the_mean_of_the_reference_attacks():
    attacks = ["mean_reference:MeanReference", "ref"]
    actual, *references = audit_fake_model(attacks, ref_model=fake_world(causal=True).shadows[1:3]).attacks.values()
    np.testing.assert_allclose(actual.values, np.mean([result.values for result in references], axis=0), atol=1e-5)


def test_snippets_print_the_documented_trace(capsys):
    exec("\n".join(select_snippets("python")), {})
    actual, expected = (re.split(r"(-?\d+\.\d+)", text) for text in (capsys.readouterr().out, *select_snippets("text")))
    assert actual[::2] == expected[::2]
    assert list(map(float, actual[1::2])) == pytest.approx(list(map(float, expected[1::2])), abs=2e-3)


def test_commands_run(tmp_path, run_cli, skip_figures):
    for seed, name in enumerate(("base", "tuned", "other_1", "other_2")):
        build_checkpoint("roberta", tmp_path / name, seed)
    for seed, name in enumerate(("members", "nonmembers")):
        write_jsonl(tmp_path / f"{name}.jsonl", create_sentences(4, seed))
    for command in select_snippets("sh"):
        run_cli(*shlex.split(command.replace("\\\n", ""))[1:])
    assert list(dlm.load_run("audit").attacks) == ["ref-base", "masked_gap_fraction-0.5", "unmasking_rounds-2"]
    assert dlm.load_run("references").attacks["mean_reference"].passes_per_text == {"target": 4, "reference": 8}


@pytest.mark.parametrize("filename", ["my_attack.py", "pyproject.toml"])
def test_last_steps_equal_the_example_package(filename):
    assert SOURCE_BY_FILENAME[filename] == (REPOSITORY_ROOT / "examples/my_attack" / filename).read_text()
