"""The strings of a passage before any tokenizer or chat template is applied."""

from typing import NamedTuple

from mimir_dlm_plugin.core.texts import Passage, iterate_strings, standardize_role


class PassageStrings(NamedTuple):
    prompts: list[str]
    responses: list[str]


def collect_strings(passage: Passage) -> PassageStrings:
    """Return the non-empty strings in order. A passage of token ids has none."""
    prompts = list(iterate_strings(passage.template_arguments))
    responses: list[str] = []
    for message in passage.messages:
        strings = iterate_strings({name: value for name, value in message.items() if name != "role"})
        (responses if standardize_role(message)["role"] == "assistant" else prompts).extend(strings)
    return PassageStrings(
        list(filter(None, [*prompts, passage.prompt])), list(filter(None, [*responses, passage.text]))
    )
