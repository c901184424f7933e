"""With the real chat templates that TRL ships, every rendered field is attributed to the correct scope."""

import contextlib
import importlib.metadata
import itertools
import re

import pytest
from support.model_factory import CHAT_TEMPLATE, build_checkpoint, create_tokenizer, open_model

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.data.sources import read_passages
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.tokenization.chat_template import ChatTemplateError, segment_conversation
from mimir_dlm_plugin.tokenization.encoder import Encoder
from mimir_dlm_plugin.tokenization.rendering import Rendering

TEMPLATE_PATHS = [
    path
    for path in sorted(importlib.metadata.distribution("trl").locate_file("trl/chat_templates").glob("*.jinja"))
    if "training" not in path.stem
]
TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"note": {"type": "string", "description": "PROMPT5"}},
    "required": [],
}
TOOL_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "save", "arguments": {"note": "RESPONSE2"}}}
ROWS = [
    {
        "messages": [
            {"role": "user", "content": "PROMPT1"},
            {"role": "assistant", "content": "RESPONSE1"},
            {"role": "user", "content": " PROMPT2 "},
            {"role": "assistant", "content": "RESPONSE2"},
        ]
    },
    {
        "system": "PROMPT1",
        "tools": [
            {"type": "function", "function": {"name": "save", "description": "PROMPT4", "parameters": TOOL_PARAMETERS}}
        ],
        "messages": [
            {"role": "user", "content": "PROMPT2"},
            {"role": "assistant", "content": None, "reasoning_content": "RESPONSE1", "tool_calls": [TOOL_CALL]},
            {"role": "tool", "tool_call_id": "abcdefghi", "name": "save", "content": "PROMPT3"},
            {"role": "assistant", "content": "RESPONSE3"},
        ],
    },
]


def parse_row(row):
    return next(read_passages([row], ColumnSettings()))


@pytest.mark.parametrize("row", ROWS, ids=["turns", "tools"])
def test_rendered_fields_are_in_their_scope_and_omitted_fields_are_reported(row):
    tokenizer, failures, accepted_count = create_tokenizer(), [], 0
    for path in TEMPLATE_PATHS:
        tokenizer.chat_template = path.read_text()
        try:
            segments, unrendered_fields, _ = segment_conversation(tokenizer, parse_row(row), Rendering())
        except ChatTemplateError:
            continue
        accepted_count += 1
        rendered = "".join(segment.text for segment in segments)
        for marker, is_response in (("RESPONSE", True), ("PROMPT", False)):
            in_scope = " ".join(
                segment.text for segment in segments if not segment.markup and segment.scored == is_response
            )
            if set(re.findall(rf"{marker}\d", in_scope)) != set(re.findall(rf"{marker}\d", rendered)):
                failures.append((path.stem, marker))
        if (
            set(re.findall(r"[A-Z]{6,}\d", str(row))) - set(re.findall(r"[A-Z]{6,}\d", rendered))
            and not unrendered_fields
        ):
            failures.append((path.stem, "omitted silently"))
    assert failures == []
    assert accepted_count > 0.75 * len(TEMPLATE_PATHS)


def test_response_text_that_a_template_omits_is_kept_in_the_verbatim_rendering():
    messages = [
        {"role": "user", "content": "PROMPT1"},
        {"role": "assistant", "content": "<think>\nRESPONSE1\n</think>\n\nRESPONSE2"},
        {"role": "user", "content": "PROMPT2"},
        {"role": "assistant", "content": "RESPONSE4", "reasoning_content": "RESPONSE3"},
    ]
    tokenizer, omitting_count = create_tokenizer(), 0
    for path, turn_count in itertools.product(TEMPLATE_PATHS, (2, 4)):
        tokenizer.chat_template, passage = path.read_text(), parse_row({"messages": messages[:turn_count]})
        with contextlib.suppress(ChatTemplateError):
            verbatim = segment_conversation(tokenizer, passage, Rendering()).has_omitted_text
            segments = segment_conversation(tokenizer, passage, Rendering(), verbatim=verbatim).segments
            scored_text = " ".join(segment.text for segment in segments if segment.scored)
            # A vision template renders no string content at all, which the run reports.
            expected = [f"RESPONSE{index + 1}" for index in range(turn_count)] if "PROMPT1" in str(segments) else []
            assert re.findall(r"[A-Z]+\d", scored_text) == expected, path.stem
            omitting_count += verbatim and turn_count == 2
    assert 0 < omitting_count < len(TEMPLATE_PATHS) / 2


def test_template_date_is_pinned_and_recorded(tmp_path):
    tokenizer = create_tokenizer()
    tokenizer.chat_template = "w{{ strftime_now('%d') | int }} " + CHAT_TEMPLATE
    options = {"tokenizer": tokenizer, "attacks": "loss", "no_controls": True}
    base, chats = (
        build_checkpoint("llama", tmp_path / "base"),
        [{"messages": [{"role": "assistant", "content": "w1 w2"}]}],
    )
    document = Encoder(tokenizer, Traits(48, None)).encode(
        parse_row(chats[0]), 0, rendering=Rendering(date="2030-05-17")
    )
    assert tokenizer.decode(document.tokens[0]) == "w17"
    assert dlm.audit(base, chats, ["w3 w4"], **options).data["tokenization"]["rendering"]["date"] == "2025-01-01"
    dlm.finetune(base, chats, tmp_path / "tuned", tokenizer=tokenizer, template_date="2030-05-17", epochs=1)
    run = dlm.audit(tmp_path / "tuned", chats, ["w3 w4"], **options)
    assert run.data["tokenization"]["rendering"]["date"] == "2030-05-17"


def test_field_that_the_template_omits_is_reported_in_the_verdict(causal_fixture):
    rows = [
        {"messages": [{"role": "assistant", "content": text, "reasoning_content": "w1 w2"}], "comment": "w39 w3"}
        for text in causal_fixture.members
    ]
    details = causal_fixture.audit("ref", members=rows).summary().verdict.details
    assert "Fields that hold text and were not audited: comment, reasoning_content." in details


def test_template_error_does_not_quote_the_conversation():
    tokenizer = create_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('Unexpected: ' + messages[0].content) }}"
    with pytest.raises(ChatTemplateError) as raised:
        segment_conversation(tokenizer, parse_row(ROWS[0]), Rendering())
    assert "PROMPT" not in str(raised.value)


@pytest.mark.parametrize(
    "row", [ROWS[0], {"text": "[START] user w1 [END] [START] assistant w2 [END]"}], ids=["messages", "text"]
)
def test_dream_adds_no_start_token_before_a_chat(row, tmp_path):
    tokenizer = create_tokenizer()
    tokenizer.chat_template = "[PAD] " + CHAT_TEMPLATE
    row = {"text": "[PAD] " + row["text"]} if "text" in row else row
    encoder = open_model(build_checkpoint("dream", tmp_path), tokenizer=tokenizer).encoder
    assert not encoder.encode(parse_row(row), 0).is_framed
    assert encoder.encode(parse_row("w1 w2"), 0).is_framed
