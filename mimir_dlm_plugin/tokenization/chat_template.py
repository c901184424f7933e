"""Renders a conversation with its chat template, and finds which characters come from which message.

A template may trim, reorder, escape or omit its input. Therefore a message's span is located by rendering the
conversation again with that message's values replaced by placeholders, and comparing the two strings.
"""

import datetime
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mimir_dlm_plugin.core.document import TextSegment
from mimir_dlm_plugin.core.errors import AuditError, is_printable_name, summarize_exception
from mimir_dlm_plugin.core.texts import Message, Passage, create_message, iterate_strings, standardize_role
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.tokenization.rendering import Rendering
from mimir_dlm_plugin.utils.json_values import decode_json_cell

# Templates branch on the values of these keys, so they get no placeholders.
_STRUCTURAL_KEYS = frozenset(("role", "type", "id", "tool_call_id", "weight", "index"))
# The start of a private-use plane, which no template contains.
_FIRST_PLACEHOLDER = 0xF0000
_FIRST_VERBATIM_PLACEHOLDER = 0x100000
_MAX_FIELD_PATH_LENGTH = 3
_MARKUP_SPAN_INDEX = -1


type _Render = Callable[[Sequence[Message], Mapping[str, Any]], str]


class ChatTemplateError(AuditError):
    """The tokenizer has no chat template, or its template rejects a conversation."""


class SegmentedConversation(NamedTuple):
    segments: list[TextSegment]
    unrendered_fields: set[str]
    """The fields whose text the template omits."""
    has_omitted_text: bool = False
    """Whether the template omits a part of a response."""


class _Span(NamedTuple):
    start: int
    end: int
    is_response: bool


def segment_conversation(
    tokenizer: Any, passage: Passage, rendering: Rendering, *, verbatim: bool = False
) -> SegmentedConversation:
    if not tokenizer.chat_template:
        raise ChatTemplateError(
            "the model's tokenizer has no chat template. Pass the tokenizer that training used as --tokenizer, "
            "or provide prompt and response columns."
        )
    messages = list(passage.messages)
    if passage.has_prompt_columns:
        messages += [create_message("user", passage.prompt), create_message("assistant", passage.text)]
    response_flags = [_is_response(message, index, passage) for index, message in enumerate(messages)]
    if rendering.standardize_roles:
        messages = list(map(standardize_role, messages))
    template = tokenizer.get_chat_template(tools=passage.template_arguments.get("tools"))
    fixed_arguments = {"tokenize": False, "chat_template": _pin_date(template, rendering.date)}

    def render(conversation: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        try:
            return str(tokenizer.apply_chat_template(list(conversation), **{**arguments, **fixed_arguments}))
        except Exception as error:
            raise ChatTemplateError(
                "the model's chat template rejects the conversation "
                f"({_describe_without_content(error, conversation)})."
            ) from None

    segment_messages = _segment_verbatim if verbatim else _segment_messages
    try:
        return segment_messages(render, messages, response_flags, passage.template_arguments)
    except ChatTemplateError:
        return segment_messages(
            render, list(map(_simplify_message, messages)), response_flags, passage.template_arguments
        )


@functools.lru_cache(maxsize=16)
def _pin_date(template: str, date: str) -> str:
    """Shadow `strftime_now` with a macro, since transformers passes no callable to a template."""
    if "strftime_now" not in template:
        return template
    timestamp = datetime.datetime.fromisoformat(date)
    values = {f"%{code}": timestamp.strftime(f"%{code}") for code in "aAbBdHIjmMpSyYzZ"}
    values |= {"%F": date, "%-d": str(timestamp.day), "%-m": str(timestamp.month)}
    replacements = "".join(f".replace({code!r}, {value!r})" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro +%}" + template


def _is_response(message: Message, index: int, passage: Passage) -> bool:
    if passage.prompt_message_count:
        return index >= passage.prompt_message_count
    return standardize_role(message)["role"] == "assistant"


def _describe_without_content(error: Exception, conversation: Sequence[Message]) -> str:
    description = summarize_exception(error)
    contents = iterate_strings(
        [value for message in conversation for key, value in message.items() if key != "role" or " " in value]
    )
    quotes_content = any(text.strip()[:12] in description for text in contents if len(text.strip()) > 3)
    return type(error).__name__ if quotes_content else description


def _simplify_message(message: Message) -> Message:
    """Convert OpenAI's wire format for a strict template: string content, and arguments as an object."""
    content = message["content"] or ""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)

    def decode_arguments(value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping):
            return {name: decode_arguments(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [decode_arguments(item) for item in value]
        return decode_json_cell(value, "A tool call") if key == "arguments" else value

    return decode_arguments({**message, "content": content})


def _segment_messages(
    render: _Render,
    messages: list[Message],
    response_flags: list[bool],
    arguments: Mapping[str, Any],
) -> SegmentedConversation:
    text, spans = render(messages, arguments), []
    unrendered_fields: set[str] = set()
    omissions: list[bool] = []

    def record_span(variant: str, placeholders: Mapping[str, str], is_response: bool) -> None:
        unrendered_names = [name for name, placeholder in placeholders.items() if placeholder not in variant]
        unrendered_fields.update(unrendered_names)
        omissions.append(is_response and bool(unrendered_names))
        spans.append(_Span(*_find_differing_range(text, variant), is_response))

    for index, message in enumerate(messages):
        replaced_fields, placeholders = _insert_placeholders(message)
        if placeholders:
            variant = render([*messages[:index], replaced_fields, *messages[index + 1 :]], arguments)
            record_span(variant, placeholders, response_flags[index])
            omissions.append(response_flags[index] and not _contains_content(text, message["content"]))
    for name, value in arguments.items():
        replaced_fields, placeholders = _insert_placeholders({name: value})
        # A single word, such as reasoning_effort="low", is a setting of the template.
        if placeholders and not (isinstance(value, str) and len(value.split()) < 2):
            record_span(render(messages, {**arguments, **replaced_fields}), placeholders, is_response=False)
    return SegmentedConversation(_split_at_spans(text, spans), unrendered_fields, any(omissions))


def _contains_content(text: str, content: Any) -> bool:
    """Whether `text` has every line of `content` in order. A template may change tags and the space around them."""
    offset = 0
    for line in re.split(r"<[^<>\n]*>|\n", content) if isinstance(content, str) else ():
        if (offset := text.find(line.strip(), offset)) < 0:
            return False
    return True


def _segment_verbatim(
    render: _Render, messages: list[Message], response_flags: list[bool], arguments: Mapping[str, Any]
) -> SegmentedConversation:
    """Render each response as a placeholder, then substitute its omitted fields and its unmodified content."""
    substitutions: dict[int, str] = {}
    substituted_messages = list(messages)
    for index in np.flatnonzero(response_flags).tolist():
        message = messages[index]
        replaced_fields, placeholders = _insert_placeholders(message)
        variant = render([*messages[:index], replaced_fields, *messages[index + 1 :]], arguments)
        rendered_keys = {name.partition(".")[0] for name, placeholder in placeholders.items() if placeholder in variant}
        omitted_values = [
            value for key, value in message.items() if key not in {*_STRUCTURAL_KEYS, *rendered_keys, "content"}
        ]
        content = _simplify_message(message)["content"]
        substitutions[_FIRST_VERBATIM_PLACEHOLDER + index] = "\n".join(
            filter(None, iterate_strings([omitted_values, content]))
        )
        substituted_messages[index] = {**message, "content": chr(_FIRST_VERBATIM_PLACEHOLDER + index)}
    return _segment_messages(
        lambda *inputs: render(*inputs).translate(substitutions), substituted_messages, response_flags, arguments
    )


def _insert_placeholders(fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return `fields` with each string and number replaced, and the placeholder of each field path."""
    placeholders: dict[str, str] = {}

    def replace_values(value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, Mapping):
            is_user_data = "arguments" in path
            return {
                key: item if key in _STRUCTURAL_KEYS and not is_user_data else replace_values(item, (*path, str(key)))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [replace_values(item, path) for item in value]
        if value is None or isinstance(value, bool) or value == "" or (len(path) == 1 and not isinstance(value, str)):
            return value
        name = ".".join(itertools.takewhile(is_printable_name, path[:_MAX_FIELD_PATH_LENGTH])) or "(name not shown)"
        return placeholders.setdefault(name, chr(_FIRST_PLACEHOLDER + len(placeholders)))

    return replace_values(fields, ()), placeholders


def _find_differing_range(text: str, variant: str) -> tuple[int, int]:
    """Return the range of `text` that lies between the prefix and the suffix that it shares with `variant`."""
    first, second = (np.frombuffer(string.encode("utf-32-le"), dtype=np.uint32) for string in (text, variant))
    start = _count_common_prefix(first, second)
    return start, len(first) - _count_common_prefix(first[start:][::-1], second[start:][::-1])


def _count_common_prefix(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    return int(np.argmax(np.append(first[:length] != second[:length], True)))


def _split_at_spans(text: str, spans: list[_Span]) -> list[TextSegment]:
    """Where spans nest, as when a template renders tools in a user turn, the shorter span has priority."""
    span_indices = np.full(len(text), _MARKUP_SPAN_INDEX)
    for index in sorted(range(len(spans)), key=lambda index: spans[index].start - spans[index].end):
        span_indices[spans[index].start : spans[index].end] = index
    boundaries = [0, *(np.flatnonzero(np.diff(span_indices)) + 1).tolist(), len(text)] if text else []
    segments = [TextSegment("", scored=False, markup=True)]
    for start, end in itertools.pairwise(boundaries):
        is_markup = bool(span_indices[start] == _MARKUP_SPAN_INDEX)
        segments.append(
            TextSegment(text[start:end], not is_markup and spans[span_indices[start]].is_response, is_markup)
        )
    return segments
