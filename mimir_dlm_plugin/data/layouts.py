"""Parses a row into a passage, using the column names of trainers and membership benchmarks."""

import re
from dataclasses import replace
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError, is_printable_name
from mimir_dlm_plugin.core.texts import (
    EMPTY_MAPPING,
    IGNORE_INDEX,
    Message,
    Passage,
    create_message,
    iterate_strings,
    standardize_role,
)
from mimir_dlm_plugin.data.column_names import (
    CONVERSATION_COLUMNS,
    MASK_COLUMNS,
    METADATA_COLUMN,
    OTHER_RESPONSE_COLUMNS,
    PREFERENCE_COLUMNS,
    PROMPT_COLUMNS,
    RESPONSE_COLUMNS,
    SYSTEM_COLUMNS,
    TEMPLATE_COLUMNS,
    TEXT_COLUMNS,
)
from mimir_dlm_plugin.data.columns import format_column_names, get_cell, is_number, normalize_name, require_text
from mimir_dlm_plugin.data.messages import is_message_list, parse_messages
from mimir_dlm_plugin.data.rows import Row
from mimir_dlm_plugin.data.unread_columns import is_prose
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.utils.json_values import check_nesting, decode_json_cell


def get_header_names(columns: ColumnSettings) -> set[str]:
    """Return the column names that identify the header row of a spreadsheet."""
    if columns.text_column:
        return {normalize_name(columns.text_column)}
    return {*TEXT_COLUMNS, *RESPONSE_COLUMNS, *PREFERENCE_COLUMNS, *CONVERSATION_COLUMNS, "input_ids"}


def parse_passage(row: Row, columns: ColumnSettings) -> Passage:
    if isinstance(row.value, dict):
        check_nesting(row.value, row.location)
        passage = _RowParser(row, columns).parse()
    elif is_message_list(row.value):
        check_nesting(row.value, row.location)
        passage = Passage(messages=tuple(parse_messages(row.value, row.location)))
    else:
        passage = Passage(require_text(row.value, row.location))
    passage.validate(row.location)
    return passage


class _RowParser:
    """Reads one row, and tracks the columns that it used so that the others can be reported."""

    def __init__(self, row: Row, columns: ColumnSettings) -> None:
        self._row, self._columns = row, columns
        self._values = {normalize_name(name): value for name, value in row.value.items()}
        self._used_columns = {normalize_name(name) for name in (columns.label_column, columns.id_column) if name}

    def parse(self) -> Passage:
        name = self._select_response_column()
        value = self._read_column(name)
        if name == "input_ids":
            # The other columns are the text that these ids encode.
            return self._parse_token_ids(value)
        if name in CONVERSATION_COLUMNS and not self._columns.prompt_column:
            passage = self._build_conversation([], parse_messages(value, self._row.location))
        else:
            passage = self._parse_prompt_and_response(name, value)
        unused_columns = self._collect_unused_columns(passage)
        return replace(
            passage, unused_columns=unused_columns or EMPTY_MAPPING, has_selected_column=bool(self._columns.text_column)
        )

    def _find_columns(self, names: tuple[str, ...]) -> list[str]:
        """Return those of `names` that the row has. A null column counts only if all of them are null."""
        present_names = [name for name in names if name in self._values]
        return [name for name in present_names if self._values[name] is not None] or present_names

    def _read_column(self, name: str, flag: str = "--text_column") -> Any:
        self._used_columns.add(normalize_name(name))
        return get_cell(self._row, name, flag)

    def _select_response_column(self) -> str:
        if self._columns.text_column:
            return normalize_name(self._columns.text_column)
        has_prompt = self._find_columns(PROMPT_COLUMNS) or self._columns.prompt_column
        responses, texts = self._find_columns(RESPONSE_COLUMNS), self._find_columns(TEXT_COLUMNS)[:1]
        if has_prompt and responses and texts and self._find_formatted_text(self._values[responses[0]]):
            texts = []
        preferences = [
            name for name in self._find_columns(PREFERENCE_COLUMNS) if isinstance(self._values[name], str | list | dict)
        ]
        conversations = [name for name in self._find_columns(CONVERSATION_COLUMNS) if self._contains_messages(name)]
        for candidates in (
            self._find_columns(("input_ids",)),
            # If the row also has a text column, `chosen` is a label.
            preferences if has_prompt or not texts else [],
            responses[:1] if conversations and self._ends_with_prompt(conversations[0]) else [],
            conversations,
            responses + texts if has_prompt and responses else [],
            texts,
            responses,
            self._find_columns(OTHER_RESPONSE_COLUMNS) if has_prompt else [],
            self._find_columns(CONVERSATION_COLUMNS),
            self._find_free_text_columns(),
        ):
            non_null_names = [name for name in candidates if self._values[name] is not None] or candidates[:1]
            if len(non_null_names) == 1:
                return non_null_names[0]
            if non_null_names:
                raise self._create_ambiguity_error(f"has several text columns ({format_column_names(non_null_names)})")
        raise self._create_ambiguity_error("has no text column")

    def _contains_messages(self, name: str) -> bool:
        value = decode_json_cell(self._values[name], self._row.location)
        return bool(value) and isinstance(value, list | dict)

    def _ends_with_prompt(self, name: str) -> bool:
        messages = parse_messages(self._values[name], self._row.location)
        return standardize_role(messages[-1])["role"] != "assistant"

    def _find_free_text_columns(self) -> list[str]:
        """Return the columns of any name that may be the text. Prose takes precedence over single words."""
        names = [
            name
            for name, value in self._values.items()
            if name not in self._used_columns and not METADATA_COLUMN.fullmatch(name)
            if is_message_list(value) or isinstance(value, str)
            # An object whose keys are texts has no columns.
            if len(name.split()) <= 3 and len(name) <= 40
        ]
        texts = [name for name in names if not is_number(str(self._values[name]))] or names
        return [name for name in texts if is_prose(str(self._values[name]))] or texts

    def _create_ambiguity_error(self, problem: str) -> AuditError:
        return AuditError(
            f"{self._row.location} {problem}; its columns are {format_column_names(self._row.value)}. Select the text "
            "or response with --text_column, and any prompt with --prompt_column."
        )

    def _find_formatted_text(self, response: Any) -> str:
        texts = [self._values[name] for name in self._find_columns(TEXT_COLUMNS)[:1]]
        parts = [response, *(self._values[name] or "" for name in self._find_columns(PROMPT_COLUMNS))]
        return texts[0] if texts and _contains_all(texts[0], parts) else ""

    def _parse_prompt_and_response(self, name: str, response: Any) -> Passage:
        location = self._row.location
        if self._columns.prompt_column:
            prompt_names = [normalize_name(self._columns.prompt_column)]
        elif self._columns.text_column:
            prompt_names = []
        elif name in TEXT_COLUMNS:
            prompt_names = [
                column_name
                for column_name in self._find_columns(PROMPT_COLUMNS)
                if not _contains_all(response, [self._values[column_name] or ""])
            ]
        else:
            prompt_names = [column_name for column_name in self._find_columns(PROMPT_COLUMNS) if column_name != name]
            prompt_names = prompt_names or [
                column_name for column_name in self._find_columns(CONVERSATION_COLUMNS) if column_name != name
            ]
        prompts = [
            self._decode_messages(self._read_column(column_name, "--prompt_column")) for column_name in prompt_names
        ]
        prompts = [_join_unless_messages(prompt) for prompt in prompts]
        # An answer may be a number, which a spreadsheet or JSON stores as one.
        response = str(response) if prompts and type(response) in (int, float) else self._decode_messages(response)
        if isinstance(response, list | dict) or any(isinstance(prompt, list | dict) for prompt in prompts):
            return self._parse_conversational_pair(prompts, response)
        text = require_text(response, location)
        prompt = "\n".join(filter(None, (require_text(part, location) for part in prompts)))
        if not prompt_names:
            return Passage(text)
        is_trl_layout = prompt_names == ["prompt"] and name in ("completion", "chosen")
        return Passage(
            text,
            prompt,
            is_concatenated=is_trl_layout,
            formatted_text=""
            if is_trl_layout or self._columns.text_column or name in TEXT_COLUMNS
            else self._find_formatted_text(text),
            messages=tuple(self._read_preamble()),
            template_arguments=self._read_template_arguments(),
        )

    def _decode_messages(self, value: Any) -> Any:
        """Decode a spreadsheet cell that holds messages. Any other JSON string is a text."""
        if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""", value):
            decoded = decode_json_cell(value, self._row.location)
            return decoded if is_message_list(decoded) else value
        return value

    def _parse_conversational_pair(self, prompts: list[Any], response: Any) -> Passage:
        location = self._row.location
        prompt_messages: list[Message] = []
        for prompt in filter(None, prompts):
            if isinstance(prompt, dict) and "messages" in prompt:
                # OpenAI's preference layout keeps `messages` and `tools` inside `input`.
                self._values |= prompt
                self._row = self._row._replace(value=self._row.value | prompt)
                prompt = self._read_column("messages")
            is_text = isinstance(prompt, str)
            prompt_messages += [create_message("user", prompt)] if is_text else parse_messages(prompt, location)
        if not isinstance(response, list | dict):
            return self._build_conversation(
                prompt_messages, [create_message("assistant", require_text(response, location))]
            )
        completion = parse_messages(response, location)
        if completion and standardize_role(completion[0])["role"] in ("system", "user"):
            contents = {str(message["content"]) for message in completion}
            if all(str(message["content"]) in contents for message in prompt_messages):
                # TRL's implicit prompt: the conversation is complete, and a prompt column repeats a part of it.
                return self._build_conversation([], completion)
        return self._build_conversation(prompt_messages, completion)

    def _build_conversation(self, prompt: list[Message], completion: list[Message]) -> Passage:
        preamble = self._read_preamble(has_system_message=any(turn["role"] == "system" for turn in prompt + completion))
        return Passage(
            messages=(*preamble, *prompt, *completion),
            prompt_message_count=len(preamble) + len(prompt) if prompt else 0,
            template_arguments=self._read_template_arguments(),
        )

    def _read_preamble(self, *, has_system_message: bool = False) -> list[Message]:
        """Return the messages that the `system` and `history` columns prepend to the conversation."""
        messages = []
        for name in [] if has_system_message else self._find_columns(SYSTEM_COLUMNS)[:1]:
            if system := "\n".join(iterate_strings(self._read_column(name))):
                messages.append(create_message("system", system))
        for name in self._find_columns(("history",)):
            history = decode_json_cell(self._values[name], self._row.location)
            if isinstance(history, list) and not any(isinstance(turn, str) for turn in history):
                self._used_columns.add(name)
                messages += parse_messages(history, self._row.location)
        return messages

    def _read_template_arguments(self) -> dict[str, Any]:
        arguments = {
            name: decode_json_cell(self._read_column(name), self._row.location)
            for name in self._find_columns(TEMPLATE_COLUMNS)
            if name not in self._used_columns
        }
        for name in self._find_columns(("chat_template_kwargs",)):
            template_kwargs = decode_json_cell(self._read_column(name), self._row.location) or {}
            if not isinstance(template_kwargs, dict):
                raise AuditError(
                    f"{self._row.location}: chat_template_kwargs must be a JSON object, not a "
                    f"{type(template_kwargs).__name__}."
                )
            arguments |= template_kwargs
        return {name: value for name, value in arguments.items() if value not in (None, "", [])}

    def _parse_token_ids(self, value: Any) -> Passage:
        token_ids = self._require_integers(value, "input_ids")

        def read_mask(name: str) -> list[int]:
            return self._require_integers(self._read_column(name), name, len(token_ids))

        mask_names = [name for name in MASK_COLUMNS if self._values.get(name) is not None]
        has_labels = isinstance(decode_json_cell(self._values.get("labels"), self._row.location), list)
        if has_labels:
            response_mask = [label != IGNORE_INDEX for label in read_mask("labels")]
        elif mask_names:
            response_mask = list(map(all, zip(*map(read_mask, mask_names), strict=True)))
        else:
            (prompt_length,) = self._require_integers([self._values.get("prompt_len") or 0], "prompt_len")
            response_mask = [index >= prompt_length for index in range(len(token_ids))]
        attention_mask = read_mask("attention_mask") if self._values.get("attention_mask") else [1] * len(token_ids)
        indices = [index for index, is_attended in enumerate(attention_mask) if is_attended]
        return Passage(
            tokens=tuple(token_ids[index] for index in indices),
            response_mask=tuple(response_mask[index] for index in indices),
            has_labels=has_labels,
        )

    def _require_integers(self, value: Any, name: str, length: int | None = None) -> list[int]:
        values = decode_json_cell(value, self._row.location)
        if not isinstance(values, list) or not all(isinstance(item, int) and abs(item) < 2**31 for item in values):
            raise AuditError(f"{self._row.location}: {name} must be a list of 32-bit integers.")
        if length is not None and len(values) != length:
            raise AuditError(f"{self._row.location}: {name} has {len(values)} values, but input_ids has {length}.")
        return values

    def _collect_unused_columns(self, passage: Passage) -> dict[str, str]:
        unused_names = [name for name in self._values if name not in self._used_columns]
        if not unused_names:
            return {}
        audited_text = "\n".join(iterate_strings(passage.to_json()))
        texts_by_column: dict[str, str] = {}
        for name in unused_names:
            strings = iterate_strings(decode_json_cell(self._values[name], self._row.location))
            unaudited_text = " ".join(
                text for text in strings if not is_number(text) and text.strip() not in audited_text
            )
            if unaudited_text and not _is_rendering(self._values[name], passage):
                printable_name = name if is_printable_name(name) else "(name not shown)"
                texts_by_column[printable_name] = texts_by_column.get(printable_name, "") + unaudited_text
        return texts_by_column


def _join_unless_messages(value: Any) -> Any:
    """Join the strings of a structured prompt, such as a list of retrieved passages."""
    is_conversation = (
        is_message_list(value) or is_message_list([value]) or (isinstance(value, dict) and "messages" in value)
    )
    return "\n".join(iterate_strings(value)) if isinstance(value, list | dict) and not is_conversation else value


def _contains_all(text: Any, parts: list[Any]) -> bool:
    return isinstance(text, str) and all(isinstance(part, str) and part.strip() in text for part in parts)


def _is_rendering(value: Any, passage: Passage) -> bool:
    """Whether `value` is the passage's conversation after a chat template was applied."""
    contents = [message["content"] for message in passage.messages if isinstance(message["content"], str)]
    return bool(contents) and _contains_all(value, contents)
