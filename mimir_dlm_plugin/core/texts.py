"""The texts of a run, with their membership labels (`side`) and row numbers."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.records import RecordNote, TextColumns

EMPTY_MAPPING: Mapping[str, Any] = {}
"""Shared by passages and documents, since an empty dict for each is a large part of a short text's memory."""
MEMBER, NONMEMBER, UNKNOWN = "member", "nonmember", "unknown"
MAX_CHARACTERS, MAX_MESSAGES = 1_000_000, 1000
IGNORE_INDEX = -100
"""The value in a `labels` column that marks a token with no loss."""
_STANDARD_ROLES = {
    "human": "user",
    "observation": "tool",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
}

type Message = Mapping[str, Any]


def standardize_role(message: Message) -> Message:
    """Return `message` with a ShareGPT role name replaced by the one that chat templates expect."""
    role = message["role"].lower()
    return {**message, "role": _STANDARD_ROLES.get(role, role)}


def iterate_strings(value: Any) -> Iterator[str]:
    """Yield every string among the values of nested lists and mappings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iterate_strings(item)


@dataclass(frozen=True, slots=True)
class Passage:
    """One input to a model: a text, a response to a prompt, a conversation, or token ids."""

    text: str = ""
    """The whole text, or the response to `prompt`."""
    prompt: str = ""
    is_concatenated: bool = False
    """Whether `prompt` and `text` are tokenized as one string, as in TRL's prompt-completion layout."""
    formatted_text: str = ""
    """A `text` column that contains the response inside the data set's prompt format."""
    messages: tuple[Message, ...] = ()
    """A conversation, or the system message and history that precede `prompt`."""
    prompt_message_count: int = 0
    """If positive, the messages before this index are the prompt and the others are the completion."""
    template_arguments: Mapping[str, Any] = field(default_factory=lambda: EMPTY_MAPPING)
    """The chat template's other variables, such as `tools`."""
    tokens: tuple[int, ...] = ()
    response_mask: tuple[bool, ...] = ()
    """For an `input_ids` row, which tokens are the response. Empty for a MIMIR token array."""
    has_labels: bool = False
    """Whether `response_mask` comes from `labels`, which states that no other token had a loss."""
    neighbours: tuple[str, ...] = ()
    unused_columns: Mapping[str, str] = field(default_factory=lambda: EMPTY_MAPPING, compare=False)
    """The text of each column of the row that was not read."""
    has_selected_column: bool = field(default=False, compare=False)
    """Whether --text_column selected the text, so that the other columns are excluded intentionally."""

    @property
    def is_conversation(self) -> bool:
        return bool(self.messages) and not (self.prompt or self.text)

    @property
    def has_prompt_columns(self) -> bool:
        """Whether a trainer may have rendered this passage either with or without the chat template."""
        return not self.is_conversation and bool(self.prompt or self.messages)

    @property
    def character_count(self) -> int:
        strings = iterate_strings([self.prompt, self.text, self.messages, self.template_arguments])
        return max(sum(map(len, strings)), len(self.formatted_text)) + len(self.tokens)

    def to_json(self) -> Any:
        """Return a row that is read back as this passage with no column flags."""
        if self.tokens:
            return self._serialize_tokens()
        row: dict[str, Any]
        messages, prompt_count = [dict(message) for message in self.messages], self.prompt_message_count
        if self.is_conversation and prompt_count:
            row = {"prompt": messages[:prompt_count], "completion": messages[prompt_count:]}
        elif self.is_conversation:
            row = {"messages": messages}
        elif self.has_prompt_columns:
            row = {"prompt": self.prompt, "completion" if self.is_concatenated else "response": self.text}
            row |= {name: value for name, value in (("history", messages), ("text", self.formatted_text)) if value}
        else:
            return self.text
        return row | ({"chat_template_kwargs": dict(self.template_arguments)} if self.template_arguments else {})

    def _serialize_tokens(self) -> Any:
        if not self.response_mask:
            return list(self.tokens)
        if not self.has_labels:
            return {"input_ids": list(self.tokens), "completion_mask": list(map(int, self.response_mask))}
        pairs = zip(self.tokens, self.response_mask, strict=True)
        labels = [token if has_loss else IGNORE_INDEX for token, has_loss in pairs]
        return {"input_ids": list(self.tokens), "labels": labels}

    def to_canonical_json(self) -> Any:
        """Return `to_json()` without the differences between layouts that have the same content."""
        return replace(self, is_concatenated=False, messages=tuple(map(standardize_role, self.messages))).to_json()

    def validate(self, location: str) -> None:
        if self.character_count > MAX_CHARACTERS:
            raise AuditError(
                f"{location} has {self.character_count:,} characters, and the limit for one text is "
                f"{MAX_CHARACTERS:,}. Split it into passages, as it was for training."
            )
        if len(self.messages) > MAX_MESSAGES:
            raise AuditError(f"{location} has {len(self.messages):,} messages, and the limit is {MAX_MESSAGES:,}.")
        try:
            json.dumps(self.to_json(), ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise AuditError(
                f"{location} contains an unpaired Unicode surrogate, which cannot be tokenized. Repair or remove it."
            ) from None
        except TypeError:
            raise AuditError(
                f"{location} has a message field that is not JSON data, such as an image. Only text is supported."
            ) from None


@dataclass(frozen=True)
class Record:
    """The unit that receives one score: usually one passage."""

    side: str
    row: int
    """The 1-based index of the record in its source."""
    passages: tuple[Passage, ...]
    id: str | None = None
    """The value of --id_column. Several records may share it."""

    @cached_property
    def sha256(self) -> str:
        """For a plain text, the hash of its UTF-8 bytes."""
        canonical_values = [passage.to_canonical_json() for passage in self.passages]
        is_plain_text = len(canonical_values) == 1 and isinstance(canonical_values[0], str)
        return hashlib.sha256(
            (canonical_values[0] if is_plain_text else json.dumps(canonical_values)).encode()
        ).hexdigest()

    def create_note(self, reason: str) -> RecordNote:
        return {"side": self.side, "row": self.row, "reason": reason}

    def __str__(self) -> str:
        return f"{self.side} row {self.row}"


def create_records(side: str, passages: Iterable[Passage]) -> list[Record]:
    return [Record(side, row, (passage,)) for row, passage in enumerate(passages, 1)]


def tabulate_records(records: Sequence[Record]) -> TextColumns:
    columns: TextColumns = {
        "side": [record.side for record in records],
        "row": [record.row for record in records],
        "sha256": [record.sha256 for record in records],
    }
    if any(record.id for record in records):
        columns["id"] = [record.id for record in records]
    return columns


def compute_digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def compute_set_fingerprint(records: Iterable[Record]) -> str:
    """Return a digest that is invariant to the order of `records`."""
    return compute_digest(sorted({record.sha256 for record in records}))


@dataclass(frozen=True)
class Texts:
    records: list[Record]
    """Members, or texts of unknown membership, then non-members."""
    source: dict[str, Any]
    """The parameters needed to reload the records."""

    @property
    def fingerprint(self) -> str:
        return compute_digest(f"{record.side} {record.row} {record.sha256}" for record in self.records)

    def select_records(self, side: str) -> list[Record]:
        return [record for record in self.records if record.side == side]


def create_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}
