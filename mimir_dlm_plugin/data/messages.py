"""Parses conversations in the OpenAI, TRL, ShareGPT and Alpaca layouts, keeping every field of each message."""

from typing import Any

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import Message, create_message
from mimir_dlm_plugin.utils.json_values import decode_json_cell

_SHAREGPT_KEYS = {"from": "role", "value": "content"}


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role") or value.get("from"), str)


def parse_messages(value: Any, location: str) -> list[Message]:
    """`value` is a message, a list of messages, or a list of Alpaca's [user, assistant] pairs."""
    decoded = decode_json_cell(value, location) or []
    messages: list[Message] = []
    for item in decoded if isinstance(decoded, list) else [decoded]:
        if _is_message(item):
            messages.append(_normalize_message(item))
        elif isinstance(item, list) and len(item) == 2 and all(isinstance(turn, str) for turn in item):
            messages += [create_message("user", item[0]), create_message("assistant", item[1])]
        else:
            raise AuditError(f'{location} must contain a text, or messages like {{"role": ..., "content": ...}}.')
    return messages


def _normalize_message(message: dict[str, Any]) -> Message:
    # Arrow gives every message of a column the same keys, and fills the absent ones with None.
    fields = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items() if value is not None}
    return {"role": fields["role"], "content": None} | fields
