"""A scope is a set of tokens that is audited separately. Every attack runs once on each scope of a run."""

RESPONSE = "response"
"""A plain text, a response, or the assistant's turns. Its results have the attack's key with no suffix."""
PROMPT = "prompt"
"""Everything else that comes from the row: prompts, user turns, system messages, tools and tool results."""
VERBATIM = "verbatim"
"""The assistant's turns with the text that the chat template omits, such as reasoning, which a trainer may keep."""
CAUSAL = "causal"
"""`RESPONSE` in the causal mode of a diffusion model that has one. Any other scope takes this name as a suffix."""
BLOCKS, BIDIRECTIONAL = ATTENTION_SCOPES = ("blocks", "bidirectional")
"""`RESPONSE` under a model's alternative attention pattern. Any other scope takes the name as a suffix."""


def get_attention_scope(scope: str, block_size: int) -> str:
    pattern = BLOCKS if block_size else BIDIRECTIONAL
    return pattern if scope == RESPONSE else f"{scope}-{pattern}"


def get_causal_scope(scope: str) -> str:
    return CAUSAL if scope == RESPONSE else f"{scope}-{CAUSAL}"


def is_causal_scope(scope: str) -> bool:
    return scope.endswith(CAUSAL)


def get_alternative_scope(scope: str, *, chat_template: bool) -> str:
    """Return the name of `scope` under the rendering that the run did not select but could not rule out."""
    return f"{scope}-{'template' if chat_template else 'plain'}"


def is_prompt_scope(scope: str) -> bool:
    return scope.startswith(PROMPT)


def format_scoped_key(key: str, scope: str) -> str:
    return key if scope == RESPONSE else f"{key}@{scope}"
