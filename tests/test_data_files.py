"""Reading texts from each supported file format."""

import csv
import gzip
import io
import json

import datasets
import openpyxl
import pandas
import pytest
from support.model_factory import (
    write_jsonl,
)

from mimir_dlm_plugin import AuditError
from mimir_dlm_plugin.data.sources import LABELLED, read_passages, read_texts
from mimir_dlm_plugin.settings import ColumnSettings

TEXTS = ["NA", "007", 'a "quoted", naïve; text', "two\nlines", " =1+1 ", "null"]


def read_strings(source, **columns):
    return [passage.text for passage in read_passages(source, ColumnSettings(**columns))]


def format_csv(rows, **dialect):
    content = io.StringIO()
    csv.writer(content, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return content.getvalue()


NUMBERED_ROWS = [[index, text] for index, text in enumerate(TEXTS)]
JSON_LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
FILE_CONTENTS = {
    "objects.jsonl": JSON_LINES,
    "strings.jsonl": "\n\n".join(map(json.dumps, TEXTS)),
    "lines.json": JSON_LINES,
    "array.json": json.dumps([{"Text": text, "id": 1} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "train_subset.json": json.dumps({"data": {"text": TEXTS}, "indices": [3, 1]}),
    "plain.csv": format_csv([["id", "text"], *NUMBERED_ROWS]),
    "one_column.csv": format_csv([["text"], *([text] for text in TEXTS)]),
    "one_column_semicolons.csv": format_csv([["text"], *([text] for text in TEXTS)], delimiter=";"),
    "excel.CSV": format_csv(
        [["My texts", ""], ["", ""], ["Id", " Text "], *NUMBERED_ROWS, ["", ""], []], delimiter=";"
    ),
    "stated.csv": "sep=;\n" + format_csv([["id", "text"], *NUMBERED_ROWS], delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs.tsv": format_csv([["id", "text"], *NUMBERED_ROWS], delimiter="\t"),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_texts_are_invariant_to_format_encoding_newline_and_compression(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILE_CONTENTS[name], encoding, newline=newline)
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress((tmp_path / name).read_bytes()))
    assert read_strings(tmp_path / name) == read_strings(tmp_path / f"{name}.gz") == TEXTS


def test_binary_formats_directories_and_saved_datasets_are_read(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["Audit"], [], ["id", "TEXT"], *NUMBERED_ROWS, []]:
        workbook.active.append(row)
    workbook.create_sheet("notes").append(["nothing here"])
    workbook.save(tmp_path / "texts.xlsx")
    pandas.DataFrame({"text": TEXTS}).to_parquet(tmp_path / "texts.parquet")
    dataset_splits = datasets.DatasetDict(
        {"train": datasets.Dataset.from_dict({"text": TEXTS}), "test": datasets.Dataset.from_dict({"text": ["x"]})}
    )
    dataset_splits.save_to_disk(tmp_path / "saved")
    for index, text in enumerate(TEXTS):
        write_jsonl(tmp_path / "shards" / f"{index}.jsonl", [text])
        (tmp_path / "files").mkdir(exist_ok=True)
        (tmp_path / "files" / f"{index}.md").write_text(text + "\n")
    (tmp_path / "files/.DS_Store").write_bytes(b"\xff")
    for source in ("texts.xlsx", "texts.parquet", "saved@train", "shards", "files"):
        assert read_strings(tmp_path / source) == TEXTS
    with pytest.raises(AuditError, match="splits train, test"):
        read_strings(tmp_path / "saved")


def test_plain_text_file_has_one_text_per_line_in_the_requested_encoding(tmp_path):
    (tmp_path / "texts.txt").write_bytes("naïve\r\n\r\n007\r\n".encode("cp1252"))
    with pytest.raises(AuditError, match="--encoding"):
        read_strings(tmp_path / "texts.txt")
    assert read_strings(tmp_path / "texts.txt", encoding="cp1252") == ["naïve", "007"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b", "title": "c"}\n', "line 2 has several text columns.*body"),
        ("a.jsonl", '{"text": 7}\n', "line 1 holds a int"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1 contains an unpaired Unicode surrogate"),
        ("a.jsonl", '{"text": "a", "prompt": "b", "response": "c"}\n', "--text_column"),
        ("a.jsonl", json.dumps("a" * 1_000_001), "limit for one text"),
        ("a.csv", "id,text\n1,one, two\n", "row 2 has 3 cells"),
        ("a.csv", "text,id\none\ntwo,1\n", "row 2 has 1 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2 has a stray or unclosed quote"),
        ("a.csv", "just a text\nanother\n", "no header"),
        ("a.csv", "text,text\na,b\n", "several columns"),
        ("a.csv", "id,body,kind\n1,a,code\n2,b,text\n3,c,code\n", "above its header"),
        ("a.xlsx", "not a workbook", "Could not read"),
        ("a.pkl", "", "Cannot infer the format"),
    ],
    ids=lambda value: value[:24],
)
def test_malformed_or_ambiguous_file_is_rejected_with_its_location(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(AuditError, match=message) as raised:
        read_strings(tmp_path / name)
    assert name in str(raised.value)


def test_labelled_file_is_split_by_label_and_rejects_invalid_labels(tmp_path):
    (tmp_path / "a.csv").write_text("Text;Label\na;Non-member\nb;TRUE\nc;0E+00\nd;1.00\n")
    records = read_texts({LABELLED: tmp_path / "a.csv"}, ColumnSettings()).records
    assert [(record.side, record.row) for record in records] == [
        ("member", 2),
        ("member", 4),
        ("nonmember", 1),
        ("nonmember", 3),
    ]
    for label, message in (
        ("-1", "line 3 has an unknown label"),
        ("", "line 3 has an unknown label"),
        ("1", "no nonmember"),
    ):
        (tmp_path / "a.csv").write_text(f"text,label\na,1\nb,{label}\n")
        with pytest.raises(AuditError, match=message):
            read_texts({LABELLED: tmp_path / "a.csv"}, ColumnSettings())
