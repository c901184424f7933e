"""`split`: the assignment, the file formats and the canaries."""

import csv
import gzip
import json
import re
from collections import Counter

import datasets
import openpyxl
import pytest
from pyarrow import parquet
from scipy import stats
from support.model_factory import create_sentences, write_jsonl

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.data.canaries import find_canary_secret
from mimir_dlm_plugin.data.sources import read_texts
from mimir_dlm_plugin.data.split_record import recognize_split
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.utils import key_derivation

TEXTS = [" ".join(f"t{index}n{position}" for position in range(12)) for index in range(30)]
ROWS = [{"id": f"r{index}", "text": f'={text}; "é",\n007', "weight": index / 2} for index, text in enumerate(TEXTS)]


@pytest.fixture(autouse=True)
def use_fast_key_derivation(monkeypatch):
    monkeypatch.setattr(key_derivation, "_COST", 2)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_text_column(path):
    return [row["text"] for row in read_jsonl(path)]


def recognize(directory, members="members.jsonl", nonmembers="nonmembers.jsonl"):
    sources = {"member": directory / members, "nonmember": directory / nonmembers}
    return recognize_split(read_texts(sources, ColumnSettings()))


def test_near_duplicates_stay_on_one_side_and_no_row_is_lost(tmp_path):
    texts = [*TEXTS, *(f"{text.upper()} again" for text in TEXTS), *TEXTS[:5]]
    record = dlm.split(texts, tmp_path)
    members, nonmembers = (read_text_column(tmp_path / name) for name in ("members.jsonl", "nonmembers.jsonl"))
    assert Counter(members + nonmembers) == Counter(texts)
    assert not {text.lower().split()[0] for text in members} & {text.lower().split()[0] for text in nonmembers}
    assert read_text_column(tmp_path / "train.jsonl") == members
    assert members == [text for text, side in zip(texts, record.assignment, strict=True) if side == "member"]


def test_assignment_and_canary_inclusion_are_fair_coins(tmp_path):
    record = dlm.split(create_sentences(1000, 0), tmp_path, holdout_fraction=0.2, canaries=400)
    counts = Counter(record.assignment)
    assert stats.chisquare([counts["member"], counts["nonmember"], counts["train"]], [200, 200, 600]).pvalue > 0.001
    assert stats.binomtest(record.canary_sides.count("member"), 400).pvalue > 0.001
    copy_counts = Counter(read_text_column(tmp_path / "train.jsonl"))
    expected = zip(record.canary_sides, [1, 1, 4, 16] * 100, strict=True)
    assert [copy_counts[canary] for canary in read_text_column(tmp_path / "canaries.jsonl")] == [
        count * (side == "member") for side, count in expected
    ]


def write_semicolon_csv(path):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([ROWS[0], *(row.values() for row in ROWS)])


def read_semicolon_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [row | {"weight": float(row["weight"] or 0)} for row in csv.DictReader(file, delimiter=";")]


def write_excel(path):
    workbook = openpyxl.Workbook()
    workbook.active.append(list(ROWS[0]))
    for row_number, row in enumerate(ROWS, 2):
        workbook.active.append(list(row.values()))
        workbook.active.cell(row_number, 2).data_type = "s"
    workbook.save(path)


def read_excel(path):
    header, *rows = openpyxl.load_workbook(path, data_only=True).active.values
    return [dict(zip(header, (*row[:2], float(row[2] or 0)), strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("suffix", "write", "read"),
    [
        (".jsonl", lambda path: write_jsonl(path, ROWS), read_jsonl),
        (
            ".json.gz",
            lambda path: path.write_bytes(gzip.compress(json.dumps(ROWS).encode())),
            lambda path: json.loads(gzip.decompress(path.read_bytes())),
        ),
        (".csv", write_semicolon_csv, read_semicolon_csv),
        (".xlsx", write_excel, read_excel),
        (
            ".parquet",
            lambda path: datasets.Dataset.from_list(ROWS).to_parquet(path),
            lambda path: parquet.read_table(path).to_pylist(),
        ),
    ],
)
def test_file_format_and_columns_are_kept(tmp_path, run_cli, suffix, write, read):
    write(tmp_path / f"all{suffix}")
    run_cli("split", "--texts", tmp_path / f"all{suffix}", "--out", tmp_path / "out", "--canaries", 4)
    rows = [row for role in ("members", "nonmembers") for row in read(tmp_path / "out" / f"{role}{suffix}")]
    assert sorted(rows, key=lambda row: row["weight"]) == ROWS
    assert {tuple(row) for row in read(tmp_path / "out" / f"train{suffix}")} == {tuple(ROWS[0])}
    split = recognize(tmp_path / "out", f"members{suffix}", f"nonmembers{suffix}")
    assert split.is_random_assignment
    assert len(split.canaries) == 4


def create_chat(text, role="role", content="content", names=("user", "assistant")):
    turns = (("system", "Be brief."), (names[0], f"about {text}"), (names[1], text))
    return [{role: name, content: value} for name, value in turns]


@pytest.mark.parametrize(
    "create_row",
    [
        lambda text: {"messages": create_chat(text), "source": "desk", "note": f"{text}!"},
        lambda text: {"messages": json.dumps(create_chat(text))},
        lambda text: {"conversations": create_chat(text, "from", "value", ("human", "gpt"))},
        lambda text: {"instruction": f"do {text}", "input": f"on {text}", "output": text},
        lambda text: {"prompt": f"do {text}", "response": f"{text}.", "text": f"## Q do {text} ## A {text}."},
        lambda text: {"prompt": f"do {text}", "chosen": text, "rejected": f"not {text}"},
    ],
)
def test_canaries_have_the_layout_of_the_rows_and_none_of_their_text(tmp_path, create_row):
    dlm.split(write_jsonl(tmp_path / "all.jsonl", list(map(create_row, TEXTS))), tmp_path / "out", canaries=6)
    content, template = (tmp_path / "out/canaries.jsonl").read_text(), create_row(TEXTS[0])
    assert not re.search(r"t\d+n\d", content)
    assert ("Be brief." in content) == ("Be brief." in str(template))
    for row in read_jsonl(tmp_path / "out/canaries.jsonl"):
        assert {name: type(value) for name, value in row.items()} == {
            name: type(value) for name, value in template.items()
        }
        assert all(row[name] for name in row.keys() - {"note"})
    secrets = {find_canary_secret(canary.passages[0]) for canary in recognize(tmp_path / "out").canaries}
    assert len(secrets - {None}) == 6
    assert not any(secret in (tmp_path / "out/split.json").read_text() for secret in secrets)


def test_edited_files_are_not_recognized(tmp_path, caplog):
    dlm.split(TEXTS, tmp_path, canaries=4)
    write_jsonl(tmp_path / "fewer.jsonl", read_jsonl(tmp_path / "members.jsonl")[1:])
    assert recognize(tmp_path, members="fewer.jsonl") is None
    assert "other texts than `split` wrote" in caplog.text
    assert not recognize(tmp_path, nonmembers="fewer.jsonl").is_random_assignment
    write_jsonl(tmp_path / "canaries.jsonl", read_jsonl(tmp_path / "canaries.jsonl")[::-1])
    with pytest.raises(dlm.AuditError, match="has changed"):
        recognize(tmp_path)


def test_existing_files_are_never_replaced(tmp_path):
    assert dlm.split(TEXTS, tmp_path) == dlm.split(TEXTS, tmp_path)
    content = (tmp_path / "train.jsonl").read_bytes()
    with pytest.raises(dlm.AuditError, match="other options"):
        dlm.split(TEXTS, tmp_path, random_seed=1)
    (tmp_path / "split.json").unlink()
    with pytest.raises(dlm.AuditError, match="did not write"):
        dlm.split(TEXTS, tmp_path, random_seed=1)
    assert (tmp_path / "train.jsonl").read_bytes() == content


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["", " ", "\n"], {"holdout_fraction": 0}, "All 3 texts of --texts are empty"),
        ([{"messages": [{"role": "assistant", "content": ""}]}] * 2, {}, "All 2 texts of --texts are empty"),
        (TEXTS[:1], {}, "both must be at least 1"),
        (TEXTS, {"canary_repetitions": "0"}, "integers from 1"),
        ([{"input_ids": [index, 2]} for index in range(20)], {"canaries": 2}, "token ids"),
    ],
)
def test_invalid_input_is_refused(tmp_path, texts, options, message):
    with pytest.raises(dlm.AuditError, match=message):
        dlm.split(texts, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_canaries_are_as_long_as_the_rows_and_share_no_word_across_repetition_counts(tmp_path):
    dlm.split([" ".join([text] * 40) for text in map(str, range(20))], tmp_path, canaries=40)
    repetitions = json.loads((tmp_path / "split.json").read_text())["canary_repetitions"]
    words_by_count = {count: set() for count in repetitions}
    for line, count in zip((tmp_path / "canaries.jsonl").read_text().splitlines(), repetitions, strict=True):
        words = json.loads(line)["text"].split()
        assert len(words) == 41
        words_by_count[count].update(words)
    assert sum(map(len, words_by_count.values())) == len(set().union(*words_by_count.values()))
