"""Errors disclose no text or credential, and malformed or oversized input is rejected."""

import gzip
import json
import sys
import tracemalloc

import openpyxl
import pytest
from support.model_factory import build_checkpoint

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.cli import main
from mimir_dlm_plugin.data.sources import LABELLED, read_texts
from mimir_dlm_plugin.settings import ColumnSettings

SECRET = "Quillfeather has account 834112"


DEEP_JSON = "[" * 200_000 + "]" * 200_000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"{SECRET}\nanother text\n"),
        ("a.csv", f"text,label\nw1,{SECRET}\n"),
        ("a.json", json.dumps({SECRET: 1, "other text": 0})),
        ("a.json", json.dumps({SECRET: [1], "other text": [0, 1]})),
        ("a.jsonl", json.dumps({SECRET: "a", "label": 1, "x": "b", "y": "c"})),
        ("a.jsonl", json.dumps({"messages": [SECRET], "label": 1})),
        ("a.jsonl", json.dumps({"input_ids": [SECRET], "label": 1})),
        ("a.jsonl", '{"text": "' + SECRET),
        ("a.parquet", SECRET),
        ("a.xlsx", None),
    ],
)
def test_error_does_not_quote_the_text(name, content, tmp_path):
    if content is None:
        workbook = openpyxl.Workbook()
        workbook.active.append([SECRET])
        workbook.save(tmp_path / name)
    else:
        (tmp_path / name).write_text(content)
    with pytest.raises(AuditError, match=name) as raised:
        read_texts({LABELLED: tmp_path / name}, ColumnSettings())
    assert "Quillfeather" not in str(raised.value)
    assert raised.value.__cause__ is None


def test_text_passed_as_a_path_is_not_quoted():
    with pytest.raises(AuditError, match="use a list") as raised:
        read_texts({"member": SECRET}, ColumnSettings())
    assert "Quillfeather" not in str(raised.value)


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--token", "X"],
        ["run", "--token=X"],
        ["--token", "X", "run"],
        ["run", "--config", "CONFIG", "--token", "X"],
    ],
)
def test_error_does_not_quote_an_access_token(arguments, masked_fixture, tmp_path, capsys):
    token = "hf_" + "abcdefgh" * 4
    substitutions = {"CONFIG": str(masked_fixture.write_config(tmp_path))}
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main([substitutions.get(argument, argument.replace("X", token)) for argument in arguments]))
    assert "abcdefgh" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", DEEP_JSON),
        ("a.json", DEEP_JSON),
        ("a.jsonl", json.dumps({"messages": DEEP_JSON})),
        ("a.jsonl", '{"text": "a", "other": ' + "[" * 500 + "]" * 500 + "}"),
    ],
    ids=["line", "document", "messages string", "column"],
)
def test_deeply_nested_data_is_rejected(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(AuditError, match="nested too deeply"):
        read_texts({"member": tmp_path / name}, ColumnSettings())


ALIAS_EXPANSION = "a0: &a0 [x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{f'*a{level},' * 10}]\n" for level in range(12)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.json", DEEP_JSON, "nested too deeply"),
        ("c.yaml", DEEP_JSON[195_000:-195_000], "nested too deeply"),
        ("c.yaml", ALIAS_EXPANSION, "the limit"),
    ],
    ids=["json", "yaml", "aliases"],
)
def test_deeply_nested_or_alias_expanding_config_is_rejected(name, content, message, tmp_path, run_cli):
    (tmp_path / name).write_text(content)
    output = run_cli("run", "--config", tmp_path / name, status=2)
    assert message in output


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.gz", "a.csv.gz", "texts/a.md.gz"])
def test_oversized_line_is_rejected_before_it_is_read_into_memory(name, tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / name).write_bytes(gzip.compress(b"a" * 2**24) * 64)
    tracemalloc.start()
    try:
        with pytest.raises(AuditError, match=r"characters"):
            read_texts({"member": tmp_path / name.partition("/")[0]}, ColumnSettings())
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_repeated_input_flag_is_rejected(masked_fixture, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *map(str, masked_fixture.build_arguments(tmp_path)), "--target_model", masked_fixture.reference])
    assert "given twice" in capsys.readouterr().err


def test_error_for_a_trainer_output_directory_suggests_its_last_checkpoint(tmp_path):
    for step in (900, 1000):
        build_checkpoint("llama", tmp_path / f"checkpoint-{step}")
    with pytest.raises(AuditError, match="checkpoint-1000"):
        dlm.audit(tmp_path, ["w1"], ["w2"])
