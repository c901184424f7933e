"""No file of the user's is overwritten or exposed, and a gate's result reaches the caller."""

import csv
import json
import os
import subprocess
import threading

import pytest
from support.processes import MODULE_COMMAND, PROCESS_TIMEOUT_SECONDS

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.utils.files import lock_directory


@pytest.mark.parametrize(
    "name", ["roc_curves.png", "summary.json", "scores.csv", "loss_results.json", "loss_features.csv"]
)
def test_run_does_not_overwrite_a_user_file(name, masked_fixture, tmp_path, forbid_weight_loading):
    (tmp_path / name).write_text("user content")
    with pytest.raises(AuditError, match=name):
        masked_fixture.audit("loss", out=tmp_path)
    assert (tmp_path / name).read_text() == "user content"


@pytest.mark.parametrize("suffix", [".csv", ".md", ".tex", ".html"])
def test_report_overwrites_only_an_earlier_report(suffix, masked_fixture, tmp_path):
    masked_fixture.audit("loss", out=tmp_path / "run")
    for _ in range(2):
        dlm.write_report(tmp_path / "run", tmp_path / f"report{suffix}")
    (tmp_path / f"user_file{suffix}").write_text("text\nuser content")
    with pytest.raises(AuditError, match="not a report"):
        dlm.write_report(tmp_path / "run", tmp_path / f"user_file{suffix}")


def test_corrupted_run_file_is_rebuilt_from_the_query_cache(masked_fixture, tmp_path):
    expected = masked_fixture.audit("ref", out=tmp_path)
    (tmp_path / "run.json").write_text('{"format_')
    with pytest.raises(AuditError, match="Delete that file only"):
        masked_fixture.audit("ref", out=tmp_path)
    (tmp_path / "run.json").unlink()
    (tmp_path / ".run.json.123.partial").touch()
    actual = masked_fixture.audit("ref", out=tmp_path)
    assert (actual.passes_run, actual.attacks) == (0, expected.attacks)
    assert not list(tmp_path.glob("*.partial"))


def test_locked_directory_rejects_training_and_blocks_an_audit(masked_fixture, tmp_path):
    audit_thread = threading.Thread(target=masked_fixture.audit, args=["loss"], kwargs={"out": tmp_path / "out"})
    with lock_directory(tmp_path / "out", wait=False):
        with pytest.raises(AuditError, match="Another command"):
            dlm.finetune(masked_fixture.reference, masked_fixture.members, tmp_path / "out")
        audit_thread.start()
        audit_thread.join(2)
        assert not (tmp_path / "out/run.json").exists()
    audit_thread.join(60)
    assert list(dlm.load_run(tmp_path / "out").attacks) == ["loss"]


def test_files_that_contain_texts_are_readable_only_by_their_owner(masked_fixture, tmp_path, run_cli):
    run_cli("run", "--config", masked_fixture.write_config(tmp_path), "--no_controls")
    files_with_texts = [
        path
        for path in masked_fixture.get_results_directory(tmp_path).glob("*.json")
        if masked_fixture.members[0] in path.read_text()
    ]
    assert len(files_with_texts) == 3
    assert all(path.stat().st_mode & 0o077 == 0 for path in files_with_texts)


def test_failed_gate_raises_and_is_recorded(masked_fixture, tmp_path):
    with pytest.raises(dlm.GateError, match=r"above the limit of 0\.7") as raised:
        masked_fixture.audit("ref", out=tmp_path, fail_above="auc=0.7", save_texts=True)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["verdict"]["kind"] == "leak"
    assert [(gate["metric"], gate["passed"]) for gate in summary["gates"]] == [("auc", False)]
    assert summary["attacks"]["ref-base"]["auc"] == raised.value.run.summary().primary_attack.auc._asdict()
    with pytest.raises(dlm.GateError):
        dlm.add(tmp_path, "loss", fail_above="auc=0.7")


@pytest.mark.slow
def test_single_process_with_a_rank_variable_and_an_ascii_locale_reports_its_gate(masked_fixture, tmp_path):
    environment = os.environ | {"RANK": "1", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    arguments = [
        "run",
        *masked_fixture.build_arguments(tmp_path / "Zoë"),
        "--attack=ref",
        "--no_controls",
        "--fail_above=auc=0.6",
    ]
    process = subprocess.run(
        [*MODULE_COMMAND, *arguments], env=environment, capture_output=True, timeout=PROCESS_TIMEOUT_SECONDS
    )
    assert process.returncode == 3, process.stderr
    assert "Zoë" in (tmp_path / "Zoë/report.html").read_text()


def test_tables_escape_run_names_and_warn_when_text_sets_differ(masked_fixture, tmp_path, caplog):
    names = ["_a_ ~~b~~ $e$", "[x] *y"]
    for count, name in enumerate(names, 10):
        masked_fixture.audit("loss", members=masked_fixture.members[:count], out=tmp_path / name)
    for suffix in ("md", "tex", "csv"):
        dlm.write_report([tmp_path / name for name in names], tmp_path / f"table.{suffix}")
    markdown, latex, table = ((tmp_path / f"table.{suffix}").read_text() for suffix in ("md", "tex", "csv"))
    assert r"| \_a\_ \~\~b\~\~ \$e\$" in markdown
    assert "\n{}[x] *y & " in latex
    assert all("did not all score the same texts" in text for text in (markdown, latex, caplog.text))
    assert [row["text_set"] for row in csv.DictReader(table.splitlines())] == ["1", "2"]
