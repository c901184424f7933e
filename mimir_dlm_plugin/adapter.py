"""The adapter contract: everything that is specific to one model family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

lazy import torch
lazy from torch import Tensor, nn
lazy from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.traits import Hints, Traits
lazy from mimir_dlm_plugin.packing import Batch
lazy from mimir_dlm_plugin.packing.canvas import CanvasBatch

__all__ = ["Adapter", "Hints", "Traits", "Weights", "causal_traits", "frame", "start_id"]

Weights = dict[str, "Tensor"]


class Adapter(ABC):
    """A minimal adapter implements `recognises`, `traits` and `load`, and runs one sequence at a time.

    For the packed fast path on a transformers class, subclass `mimir_dlm_plugin.stock.StockAdapter`.
    Import torch and transformers with `lazy import`, so that `mimir-dlm list` does not load them.
    """

    name: ClassVar[str]
    general: ClassVar[bool] = False
    """A general adapter is a fallback, tried only if no family-specific adapter recognises the checkpoint."""
    mask_spellings: ClassVar[tuple[str, ...]] = ()
    """The family's mask token, for tokenizers that have it in their vocabulary but not as `mask_token`."""
    default_tokenizer: ClassVar[str | None] = None
    """The hub name of the tokenizer, for a family whose checkpoints include none."""
    runs_its_code: ClassVar[bool] = False
    """Whether the model runs the checkpoint's Python files, which are then part of its fingerprint."""

    def __init__(self, config: Mapping[str, Any], hints: Hints) -> None:
        self.config, self.hints = config, hints

    @classmethod
    @abstractmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        """Return whether this adapter supports the checkpoint whose config.json is `config`."""

    def check(self) -> None:  # noqa: B027
        """Raise `AuditError` for a config that cannot be reproduced. It is called before any other method."""

    @abstractmethod
    def traits(self, tokenizer: Any) -> Traits:
        """Raise `AuditError` for a required setting that neither the checkpoint nor the user specifies."""

    @abstractmethod
    def load(self, directory: Path, dtype: torch.dtype, device_map: Any) -> nn.Module:
        """Load the network. `device_map` has transformers' format, in which {"": device} means one device."""

    @property
    def packs(self) -> bool:
        """Whether `hidden` accepts packed batches and `head` is separate from the layers."""
        return False

    @property
    def provides(self) -> Need:
        return Need.HIDDEN_STATES | Need.ATTENTION | Need.BOTH_HEADS if self.packs else Need.NOTHING

    def load_tokenizer(self, directory: Path) -> Any:
        # Dream and SDAR ship Qwen2's vocabulary files with a custom tokenizer class.
        tokenizer_class = PreTrainedTokenizerFast if (directory / "tokenizer.json").exists() else Qwen2Tokenizer
        return tokenizer_class.from_pretrained(directory)

    def hidden(self, network: Any, batch: Batch) -> Tensor:
        """Return the input of `head` at `batch.rows`."""
        logits = network(input_ids=batch.input_ids).logits[0]
        return logits[batch.rows.to(logits.device)]

    def compute_canvas_states(self, network: Any, batch: CanvasBatch) -> Tensor:
        """Return the input of `head` at `batch.rows`. It is required only if the traits have a `canvas_length`."""
        raise NotImplementedError(f"The {self.name} adapter sets canvas_length, but has no compute_canvas_states().")

    def head(self, network: Any) -> nn.Module:
        """Return the module that maps the output of `hidden` to logits."""
        return nn.Identity()

    def to_stock(self, weights: Weights) -> Weights:
        """Rename a checkpoint's or a LoRA's tensors to the names that the loaded network uses."""
        return weights

    def save(self, network: Any, directory: Path) -> None:
        """Write weights that `load` reads. The caller writes the config and the tokenizer."""
        network.save_pretrained(directory)

    def mask_id(self, tokenizer: Any) -> int:
        """Return the mask token's id from the hints, the config or the tokenizer. There is no default."""
        if self.hints.mask_token_id is not None:
            return self.hints.mask_token_id
        declared_ids: set[Any] = {self.config.get("mask_token_id"), tokenizer.mask_token_id} - {None}
        if len(declared_ids) > 1:
            raise AuditError(
                f"The config has mask_token_id={self.config['mask_token_id']}, but the tokenizer has "
                f"mask_token_id={tokenizer.mask_token_id}. Pass the id that training used as --mask_token_id."
            )
        vocabulary = {} if declared_ids else tokenizer.get_vocab()
        candidate_ids = declared_ids or {vocabulary[token] for token in self.mask_spellings if token in vocabulary}
        if len(candidate_ids) != 1:
            raise AuditError("Neither the config nor the tokenizer specifies a mask token. Pass --mask_token_id.")
        return int(candidate_ids.pop())

    def require(self, **expected: Any) -> None:
        """Raise `AuditError` if the config sets a key of `expected` to another value than None or the expected one."""
        for key, expected_value in expected.items():
            actual_value = self.config.get(key)
            if actual_value is not None and actual_value != expected_value:
                raise AuditError(
                    f"The config has {key}={actual_value!r}, but the {self.name} adapter supports only "
                    f"{key}={expected_value!r}, so the scores would be wrong."
                )


def frame(tokenizer: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the special tokens that `tokenizer` adds before a text and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, special = encoded["input_ids"], encoded["special_tokens_mask"]
    if 0 not in special:
        raise AuditError("The tokenizer returns no tokens for the text 'a'. Pass another one as --tokenizer.")
    return tuple(ids[: special.index(0)]), tuple(ids[len(ids) - special[::-1].index(0) :])


def start_id(tokenizer: Any, config: Mapping[str, Any]) -> int | None:
    """Return the id of the token that may precede a text: BOS, or else EOS."""
    candidates = (tokenizer.bos_token_id, config.get("bos_token_id"), tokenizer.eos_token_id)
    return next((token for token in candidates if isinstance(token, int)), None)


def causal_traits(tokenizer: Any, config: Mapping[str, Any], context: int) -> Traits:
    """As in MIMIR, a text has a start token only if the tokenizer adds one."""
    return Traits(context, None, shifted=True, lead=frame(tokenizer)[0], start_id=start_id(tokenizer, config))
