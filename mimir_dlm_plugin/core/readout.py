"""The readout base classes and the default readout. `mimir_dlm_plugin.readouts` defines the others."""

import dataclasses
import functools
import hashlib
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from mimir_dlm_plugin.core.plugin_code import is_built_in, record_definition

if TYPE_CHECKING:
    from torch import Tensor


_PROCESS_ID = uuid.uuid4().hex


@dataclass(frozen=True)
class Readout:
    """The base class. Subclass `TokenReadout` or a base class from `mimir_dlm_plugin.readouts` instead."""

    cache_name: ClassVar[str]
    """Keeps a built-in readout's results valid across releases, so it must change if they do. Ignored in a plugin."""
    pass_cost: ClassVar[int] = 1
    """The cost of one pass, in forward passes. A backward pass counts as two, so a gradient costs 3."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not is_built_in(cls):
            record_definition(cls)

    @functools.cached_property
    def cache_key(self) -> str:
        """Identifies the class and all of the instance's state. Readouts with equal keys share their results."""
        cls: type = type(self)
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)} | vars(self)
        arguments = ", ".join(f"{name}={_format_state(value)}" for name, value in state.items())
        if is_built_in(cls) and (cache_name := vars(cls).get("cache_name")):
            return f"{cache_name!r}, {cache_name}({arguments})"
        return f"{record_definition(cls)!r}, {cls.__qualname__}({arguments})"


def _format_state(value: Any) -> str:
    """Return `repr(value)`, unless that abbreviates the value or depends on its address."""
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) > 0:
        return hashlib.sha256(repr((value.dtype, value.tolist())).encode()).hexdigest()
    if isinstance(value, tuple | list) and any(getattr(item, "ndim", 0) for item in value):
        return repr(list(map(_format_state, value)))
    text = repr(value)
    return text + _PROCESS_ID if " at 0x" in text and not isinstance(value, str) else text


class TokenReadout(Readout, ABC):
    """Computes one result for each position in `query.read`."""

    @abstractmethod
    def read(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        """Reduce float32 `log_probs` (rows, vocabulary). `tokens` has each row's true token. Do not mutate either."""


def at_tokens(log_probs: Tensor, tokens: Tensor) -> Tensor:
    """Return each row's value at its true token."""
    return log_probs.gather(1, tokens[:, None])[:, 0]


@dataclass(frozen=True)
class LogProb(TokenReadout):
    """The log probability of the true token."""

    cache_name = "LogProb"

    def read(self, log_probs: Tensor, tokens: Tensor) -> Tensor:
        return at_tokens(log_probs, tokens)
