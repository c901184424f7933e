"""`--attack module:Class`, `doc.record_sha256`, and the errors for a faulty attack."""

import hashlib
import json
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from support.model_factory import build_checkpoint, create_sentences, write_jsonl
from support.plugin_modules import audit_fake_model

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.runs.span_measurement import parse_methods
from mimir_dlm_plugin.runs.specs import parse_specs
from mimir_dlm_plugin.runs.stored_run import restore_specs

HEADER = "from dataclasses import dataclass\nfrom mimir_dlm_plugin import *\n"
SCALED_SOURCE = f"""{HEADER}
@dataclass(frozen=True)
class Scaled(CoveringAttack):
    name = "scaled"
    factor: float = option(1.0)
    def measure(self, doc):
        return -self.factor * (yield from self.loss(doc))
"""


@pytest.mark.parametrize(
    ("filename", "module"),
    [("scaled.py", "scaled"), ("research/scaled.py", "research.scaled"), ("my dir/scaled.py", "my dir/scaled.py")],
)
def test_class_is_imported_with_its_options(plugin_directory, filename, module):
    plugin_directory.write(filename, SCALED_SOURCE)
    results = audit_fake_model(["loss", f"{module}:Scaled:factor=2,masks=4"]).attacks
    np.testing.assert_allclose(results["scaled_factor-2.0_masks-4"].scores, 2 * results["loss"].values)


def test_config_and_stored_run_import_nothing_but_the_flag_does(plugin_directory, causal_fixture, tmp_path, run_cli):
    plugin_directory.write("scaled.py", SCALED_SOURCE)
    config = causal_fixture.write_config(tmp_path, blackbox_attacks=["scaled:Scaled"])
    assert "may not import" in run_cli("run", "--config", config, status=2)
    sama_config = {"global": {"target_model": "unused", "datasets": []}, "mine": {"module": "scaled:Scaled"}}
    plugin_directory.write("sama.json", json.dumps(sama_config))
    assert "may not import" in run_cli("run", "--config", "sama.json", status=2)
    stored_run = audit_fake_model("loss")
    stored_run.attacks["loss"].name = "scaled:Scaled"
    assert restore_specs(stored_run) == []
    assert "scaled" not in sys.modules
    config = causal_fixture.write_config(tmp_path, blackbox_attacks=["loss"])
    assert "scaled" in run_cli("run", "--config", config, "--attack", "scaled:Scaled", "--dry_run", "--no_controls")


@pytest.mark.parametrize(
    ("source", "attack", "message"),
    [
        (SCALED_SOURCE, "absent:Scaled", "no module 'absent'"),
        (SCALED_SOURCE, "absent.py:Scaled", "must be an existing file"),
        (SCALED_SOURCE, "mine:Scale", "Did you mean 'Scaled'"),
        (SCALED_SOURCE, "mine:Scaled:factr=2", "Did you mean 'factor'"),
        (SCALED_SOURCE, "mine:Scaled:factor", "Cannot parse"),
        (SCALED_SOURCE, "sama:steps", "Cannot parse"),
        ("\nimport absent", "mine:Scaled", r"mine\.py:2: ModuleNotFoundError"),
        ("def (", "mine:Scaled", r"SyntaxError.*mine\.py, line 1"),
        ("class Scaled: pass", "mine:Scaled", "must subclass"),
        (SCALED_SOURCE.replace('name = "scaled"', ""), "mine:Scaled", "has no name"),
        (SCALED_SOURCE.replace('"scaled"', '"rarity"'), "mine:Scaled", "of an installed attack"),
        (SCALED_SOURCE.replace("def measure", "def score"), "mine:Scaled", r"must implement measure\(\)"),
        (SCALED_SOURCE.replace("@dataclass(frozen=True)", ""), "mine:Scaled", "needs @dataclass"),
        (SCALED_SOURCE.replace("(CoveringAttack)", "(Attack)").replace(" = option(1.0)", ""), "mine:Scaled", "default"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_invalid_class_path_is_refused_with_its_cause(plugin_directory, source, attack, message):
    plugin_directory.write("mine.py", source)
    with pytest.raises(dlm.AuditError, match=message):
        parse_specs([attack])


def test_module_that_an_installed_module_shadows_is_refused(plugin_directory):
    plugin_directory.write("json.py", SCALED_SOURCE)
    with pytest.raises(dlm.AuditError, match="same module name"):
        parse_specs(["json:Scaled"])


def test_two_classes_with_one_key_are_refused(plugin_directory):
    plugin_directory.write("mine.py", SCALED_SOURCE + "class Subclass(Scaled): pass")
    with pytest.raises(dlm.AuditError, match="same result key"):
        parse_specs(["mine:Scaled", "mine:Subclass"])


def test_extraction_method_and_mimir_class_are_imported(plugin_directory):
    plugin_directory.write(
        "mine.py",
        SCALED_SOURCE.replace("CoveringAttack", "ExtractionMethod")
        + "class Legacy:\n    def __init__(self, config, model): pass\n"
        + "    def attack(self, document, probs, **kwargs): return kwargs['loss']",
    )
    assert parse_methods(["mine:Scaled:factor=3"])["scaled"].factor == 3
    results = audit_fake_model(["mine:Legacy", "loss"]).attacks
    np.testing.assert_allclose(results["legacy"].scores, results["loss"].scores, atol=1e-5)


def convert_hash(sha256):
    return int(sha256[:8], 16)


@dataclass(frozen=True)
class RecordHash(dlm.Attack):
    name = "record_hash"

    def measure(self, doc):
        assert doc.rewrite(doc.responses).record_sha256 == doc.record_sha256
        return convert_hash(doc.record_sha256)


@dataclass(frozen=True)
class AggregatedRecordHash(RecordHash):
    name = "aggregated"

    def prepare(self, setup):
        setup.note("pool", [doc.record_sha256 for doc in setup.pool])
        return self

    def aggregate(self, values):
        return values


def test_record_hash_survives_truncation_and_ignores_labels():
    texts = ["w1 w2 w3 w4"], ["w1 w2 w3 w5"]
    hashes = [hashlib.sha256(text.encode()).hexdigest() for (text,) in texts]
    for step in (1, -1):
        members, nonmembers = texts[::step]
        run = audit_fake_model([RecordHash, AggregatedRecordHash], members=members, nonmembers=nonmembers, max_length=3)
        assert run.texts["sha256"] == hashes[::step]
        assert run.attacks["record_hash"].scores == list(map(convert_hash, hashes[::step]))
        assert run.attacks["aggregated"].scores == [convert_hash(min(hashes))] * 2
        assert run.attacks["aggregated"].setup["pool"] == [min(hashes)]


def test_record_hash_is_equal_in_every_scope_and_in_a_file(tmp_path):
    rows = [{"prompt": f"w{index} w2", "response": text} for index, text in enumerate(create_sentences(2, 0))]
    file_hashes = []

    class FileReader(RecordHash):
        def prepare(self, setup):
            file_hashes[:] = [doc.record_sha256 for doc in setup.read(str(write_jsonl(tmp_path / "rows.jsonl", rows)))]
            return self

    checkpoint = build_checkpoint("llama", tmp_path / "model")
    run = dlm.audit(checkpoint, rows[:1], rows[1:], attacks=FileReader, chat_template="on", no_controls=True)
    assert file_hashes == run.texts["sha256"]
    for key in ("record_hash", "record_hash@prompt"):
        assert run.attacks[key].scores == list(map(convert_hash, file_hashes))


@pytest.mark.parametrize(
    ("base_class", "create_value", "message"),
    [
        (dlm.Attack, lambda doc: {doc.text: 1.0}, "returned a dict.*LearnedAttack"),
        (dlm.Attack, lambda doc: None, "returned None.*return statement"),
        (dlm.Attack, lambda doc: np.ones(3), r"shape \(3,\).*one number"),
        (dlm.Attack, lambda doc: doc.text, "returned a str"),
        (dlm.LearnedAttack, lambda doc: 1.0, "returned a float.*must return a dict"),
        (dlm.LearnedAttack, lambda doc: {"a/b": np.ones(2)}, "one number for each feature"),
        (dlm.Attack, lambda doc: (yield dlm.Query(doc.tokens)), "yielded a Query.*list of Query"),
        (dlm.CoveringAttack, lambda doc: (yield (yield)), "yielded None"),
    ],
)
def test_invalid_value_of_measure_is_named_without_the_text(base_class, create_value, message):
    class Faulty(base_class):
        name = "faulty"

        def measure(self, doc):
            return create_value(doc)

    with pytest.raises(dlm.AuditError, match=message) as error:
        audit_fake_model(Faulty, members=[f"w{n} w77" for n in range(5)], nonmembers=[f"w77 W{n}" for n in range(5)])
    assert "w77" not in str(error.value)
