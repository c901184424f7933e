"""--id_column: reading the IDs, and keeping them with a stored run."""

import csv

import pytest
from support.model_factory import write_jsonl

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.data.sources import read_texts
from mimir_dlm_plugin.settings import ColumnSettings


def read_members(rows, **columns):
    return read_texts({"member": rows, "nonmember": ["no columns"]}, ColumnSettings(**columns))


def test_ids_are_read_as_strings_and_do_not_change_the_texts():
    cells = [17, 17.0, " 17 ", "Dr Jane Q. Public", None, ""]
    rows = [{"Customer": cell, "text": f"text {index}"} for index, cell in enumerate(cells)]
    texts = read_members(rows, id_column="customer")
    assert [record.id for record in texts.records] == ["17", "17", "17", "Dr Jane Q. Public", None, None, None]
    assert texts.fingerprint == read_members(rows).fingerprint
    assert not any(record.passages[0].unused_columns for record in texts.records)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "user": 1}, "has no column 'id'"),
        ("a", "has no column 'id'"),
        ({"text": "a", "id": [1]}, "Item 1 .* must be a number"),
        ({"text": "a", "id": 300 * "x"}, "at most 256 characters"),
    ],
)
def test_invalid_id_column_is_rejected(row, message):
    with pytest.raises(AuditError, match=message):
        read_members([row], id_column="id")


def test_ids_are_added_to_a_stored_run_and_kept_by_add(masked_fixture, tmp_path):
    ids = ["=1+1", "b", "b", None]
    rows = [{"text": text, "id": record_id} for text, record_id in zip(masked_fixture.members, ids, strict=False)]
    options = {"members": write_jsonl(tmp_path / "members.jsonl", rows), "nonmembers": masked_fixture.nonmembers[:2]}
    assert "id" not in masked_fixture.audit("loss", out=tmp_path / "out", **options).texts
    masked_fixture.audit("loss", out=tmp_path / "out", id_column="id", save_texts=True, **options)
    assert dlm.add(tmp_path / "out", "zlib").texts["id"] == [*ids, None, None]
    score_rows = csv.DictReader((tmp_path / "out/scores.csv").read_text().splitlines())
    assert [row["id"] for row in score_rows] == ["'=1+1", "b", "b", "", "", ""]
