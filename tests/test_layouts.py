"""The row layouts of trainers and benchmarks, read with no flag."""

import csv
import json

import datasets
import numpy as np
import pandas
import polars
import pyarrow
import pytest
from support.model_factory import MASK_ID, build_checkpoint, create_sentences, create_tokenizer, write_jsonl

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.data.sources import LABELLED, read_passages, read_texts
from mimir_dlm_plugin.data.unread_columns import find_possibly_trained_columns
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.tokenization.encoder import Encoder
from mimir_dlm_plugin.tokenization.rendering import Rendering

USER, ASSISTANT = {"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}
REJECTED = {"role": "assistant", "content": "w9"}
TOOL_CALL = {"type": "function", "function": {"name": "w3", "arguments": {"note": "w4"}}}
TEMPLATE = (
    "{% if context %}{{ context }} {% endif %}{% for m in messages %}[START] {{ m.role }} "
    "{% if m.content is string %}{{ m.content }} {% else %}"
    "{% for part in m.content or [] %}{{ part.text }} {% endfor %}"
    "{% endif %}{% for call in m.tool_calls or [] %}{{ call.function.name }} {{ call.function.arguments.note }} "
    "{% endfor %}[END] {% endfor %}"
)
# Layout -> (row, prompt tokens, response tokens, columns reported as not audited).
LAYOUTS = {
    "single text column": ({"snippet": "w1 w2", "label": 1}, "", "w1 w2", []),
    "WikiMIA": ({"input": "w1 w2", "label": 1}, "", "w1 w2", []),
    "BookMIA": ({"book_id": 3, "book": "a.txt", "snippet": "w1 w2 w3 w4"}, "", "w1 w2 w3 w4", ["book"]),
    "special tokens": ({"text": "[START] w1 [END] w2"}, "", "w1 w2", []),
    "Dolly": ({"instruction": "w1", "context": "w3", "response": "w2", "category": "qa"}, "w1 w3", "w2", ["category"]),
    "Alpaca": (
        {"instruction": "w1", "input": "", "output": "w2", "system": "w5", "history": [["w3", "w4"]]},
        "w5 w3 w1",
        "w4 w2",
        [],
    ),
    "Alpaca with text": ({"instruction": "w1", "output": "w2", "text": "w7 w1 w8 w2"}, "w1", "w2", []),
    "OpenOrca": ({"system_prompt": "w5", "question": "w1", "response": "w2"}, "w5 w1", "w2", []),
    "messages with prompt": ({"prompt": "w1", "messages": [USER, ASSISTANT]}, "w1", "w2", []),
    "messages with text": ({"text": "user: w1 assistant: w2", "messages": [USER, ASSISTANT]}, "w1", "w2", []),
    "messages with context": ({"context": "w5 w6", "messages": [USER, ASSISTANT]}, "w5 w6 w1", "w2", []),
    "bare messages": ([USER, ASSISTANT], "w1", "w2", []),
    "content parts": (
        {"messages": [USER, {"role": "assistant", "content": [{"type": "text", "text": "w2"}]}]},
        "w1",
        "w2",
        [],
    ),
    "only a tool call": (
        {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]}]},
        "w1",
        "w3 w4",
        [],
    ),
    "ShareGPT": (
        {"system": "w5", "conversations": [{"from": "human", "value": "w1"}, {"from": "gpt", "value": "w2"}]},
        "w5 w1",
        "w2",
        [],
    ),
    "turns in the prompt": ({"prompt": [USER, REJECTED, USER], "completion": [ASSISTANT]}, "w1 w9 w1", "w2", []),
    "Dream": ({"prompt": [USER], "response": "w2"}, "w1", "w2", []),
    "DPO strings": ({"prompt": "w1", "chosen": "w2", "rejected": "w9"}, "w1", "w2", ["rejected"]),
    "DPO messages": ({"prompt": [USER], "chosen": [ASSISTANT], "rejected": [REJECTED]}, "w1", "w2", ["rejected"]),
    "DPO implicit prompt": (
        {"prompt": "w1", "chosen": [USER, ASSISTANT], "rejected": [USER, REJECTED]},
        "w1",
        "w2",
        ["rejected"],
    ),
    "DPO ShareGPT": ({"conversations": [USER], "chosen": ASSISTANT, "rejected": REJECTED}, "w1", "w2", ["rejected"]),
    "DPO OpenAI": (
        {"input": {"messages": [USER]}, "preferred_output": [ASSISTANT], "non_preferred_output": [REJECTED]},
        "w1",
        "w2",
        ["non_preferred_output"],
    ),
    "prompt and text": ({"prompt": "w1", "text": "w2"}, "w1", "w2", []),
    "text that contains the prompt": ({"prompt": "w1", "text": "w1 w2"}, "", "w1 w2", []),
    "retrieved passages": ({"question": "w1", "context": ["w3", "w4"], "answer": "w2"}, "w1 w3 w4", "w2", []),
    "numeric answer": ({"question": "w1", "answer": 42}, "w1", "[UNK]", []),
    "messages and response": ({"messages": [USER], "response": "w2"}, "w1", "w2", []),
    "Bedrock": ({"system": [{"text": "w5"}], "messages": [USER, ASSISTANT]}, "w5 w1", "w2", []),
    "history of strings": ({"prompt": "w1", "response": "w2", "history": ["w3"]}, "w1", "w2", ["history"]),
    "conversation id": ({"text": "w1", "conversation": "c-7"}, "", "w1", ["conversation"]),
    "chosen as a label": ({"text": "w1", "chosen": "yes"}, "", "w1", ["chosen"]),
    "labels": ({"input_ids": [3, 4, 1], "labels": [-100, 4, -100], "attention_mask": [1, 1, 0]}, "w1", "w2", []),
    "completion mask": ({"input_ids": [3, 4], "completion_mask": [0, 1], "prompt": "w1"}, "w1", "w2", []),
    "dllm": ({"input_ids": [3, 4], "prompt_len": 1}, "w1", "w2", []),
}


def encode_source(source):
    tokenizer = create_tokenizer()
    tokenizer.chat_template = TEMPLATE
    passage = next(read_passages(source, ColumnSettings()))
    document = Encoder(tokenizer, Traits(48, MASK_ID)).encode(passage, 0, rendering=Rendering(chat_template=True))
    scopes = (
        tokenizer.decode(document.tokens[positions]) for positions in (document.prompt_positions, document.positions)
    )
    return *scopes, sorted({*passage.unused_columns, *document.unrendered_fields})


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_is_parsed_and_round_trips_through_json(name):
    row, *expected = LAYOUTS[name]
    assert list(encode_source([row])) == expected
    passage = next(read_passages([row], ColumnSettings()))
    assert next(read_passages([json.loads(json.dumps(passage.to_json()))], ColumnSettings())) == passage


@pytest.mark.parametrize("name", ["Alpaca", "only a tool call", "turns in the prompt", "labels", "WikiMIA"])
def test_dataframes_and_files_give_the_same_tokens_as_a_list(name, tmp_path):
    row = LAYOUTS[name][0]
    dataset = datasets.Dataset.from_list([row])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows(
            [row, [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]]
        )
    pandas.DataFrame([row]).to_csv(tmp_path / "pandas.csv", index=False)
    sources = [
        tmp_path / "pandas.csv",
        pandas.DataFrame([row]),
        pandas.read_parquet(tmp_path / "rows.parquet"),
        polars.read_parquet(tmp_path / "rows.parquet"),
        pyarrow.Table.from_pylist([row]),
        dataset,
        dataset.with_format("numpy"),
        {column: [cell] for column, cell in row.items()},
        tmp_path / "rows.parquet",
        tmp_path / "rows.csv",
    ]
    assert [encode_source(source) for source in sources] == [encode_source([row])] * len(sources)


def test_document_column_that_contains_the_answer_is_ambiguous():
    with pytest.raises(dlm.AuditError, match=r"several text columns \(answer, document\)"):
        encode_source([{"question": "w1", "document": "w3 w2 w4", "answer": "w2"}])


@pytest.mark.parametrize(
    ("column", "value", "is_possibly_trained"),
    [
        ("summary", "one short sentence, number {}", True),
        ("source", "one short sentence, number {}", True),
        ("body", "这是一个很短的中文句子{}", True),
        ("answers", "Paris{}", True),
        ("source", "web/{}.html", False),
        ("created", "2024-01-01T00:00:{}", False),
        ("license", "the same sentence in every row", False),
        ("rejected", "one short sentence, number {}", False),
    ],
)
def test_unread_column_is_possibly_trained_only_if_it_contains_varying_text(column, value, is_possibly_trained):
    rows = [{"text": "a long text " * 50, column: value.format(index)} for index in range(30)]
    assert find_possibly_trained_columns(read_passages(rows, ColumnSettings())) == [column] * is_possibly_trained
    assert find_possibly_trained_columns(read_passages(rows, ColumnSettings(text_column="text"))) == []


def test_series_and_arrays_are_read_as_lists_of_texts():
    for create_array in (pandas.Series, polars.Series, np.array):
        assert [passage.text for passage in read_passages(create_array(["w1", "w2"]), ColumnSettings())] == ["w1", "w2"]


def read_sides(sources):
    return [(record.side, record.passages[0].text) for record in read_texts(sources, ColumnSettings()).records]


def test_class_label_is_read_by_name(tmp_path):
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "label": ["nonmember", "member"]}).class_encode_column(
        "label"
    )
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in (dataset, tmp_path / "saved", tmp_path / "rows.parquet"):
        assert read_sides({LABELLED: source}) == [("member", "b"), ("nonmember", "a")]


def test_member_and_nonmember_columns_are_read_as_two_sets(tmp_path):
    rows = [{"member": "a", "nonmember": "b", "member_neighbors": ["c"]}, {"member": "d", "nonmember": None}]
    (tmp_path / "pairs.csv").write_text("Member,Non-member\na,b\nd,\n")
    for path in (write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "pairs.csv"):
        expected = [("member", "a"), ("member", "d"), ("nonmember", "b")]
        assert read_sides({LABELLED: path}) == read_sides({"member": path, "nonmember": path}) == expected


def test_labels_exclude_the_prompt_unless_all_tokens_are_requested(causal_fixture):
    def list_attack_keys(column, values, **options):
        rows = [{"input_ids": [index, 4, 5, 6], column: values} for index in range(2, 6)]
        return list(causal_fixture.audit("loss", members=rows[:2], nonmembers=rows[2:], **options).attacks)

    assert list_attack_keys("labels", [-100, -100, 5, 6]) == ["loss"]
    assert list_attack_keys("labels", [-100, -100, 5, 6], score_on="all") == ["loss", "loss@prompt"]
    assert list_attack_keys("completion_mask", [0, 0, 1, 1]) == ["loss", "loss@prompt"]
    assert list_attack_keys("completion_mask", [0, 0, 1, 1], score_on="response") == ["loss"]


def test_random_split_files_preserve_every_field(tmp_path):
    tokenizer = create_tokenizer()
    tokenizer.chat_template = TEMPLATE
    rows = [
        {
            "messages": [
                {"role": "user", "content": text},
                {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
            ]
        }
        for text in create_sentences(8, 0)
    ]
    base = build_checkpoint("llama", tmp_path / "base")
    dlm.finetune(base, rows, tmp_path / "tuned", random_split=tmp_path / "split", tokenizer=tokenizer, epochs=1)
    files = [tmp_path / "split" / name for name in ("members.jsonl", "nonmembers.jsonl")]
    written = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    assert sorted(written, key=str) == sorted(rows, key=str)
    run = dlm.audit(tmp_path / "tuned", *files, attacks="loss")
    assert run.data["random_assignment"]
    assert list(run.attacks) == ["loss"]


def test_training_record_for_whole_texts_does_not_exclude_prompts(causal_fixture):
    rows = [{"prompt": text, "response": "w1"} for text in causal_fixture.members]
    run = causal_fixture.audit("loss", members=rows[:12], nonmembers=rows[12:], chat_template="off")
    assert list(run.attacks) == ["loss", "loss@prompt"]
