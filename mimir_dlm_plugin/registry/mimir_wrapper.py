"""Runs a class that implements MIMIR's `Attack` interface unmodified, on causal models."""

import inspect
import types
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
lazy import torch

from mimir_dlm_plugin.core.attack import Attack, Setup
from mimir_dlm_plugin.core.capabilities import UNKNOWN_ACCESS, Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import prepared
from mimir_dlm_plugin.core.plugin_code import get_cache_salt, record_definition
from mimir_dlm_plugin.core.query import Query, Steps
from mimir_dlm_plugin.core.readout import at_tokens
from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.probes import submit_query
from mimir_dlm_plugin.readouts import Network, NetworkReadout


class _MimirModel:
    """The subset of MIMIR's `Model` interface that MIMIR's attacks use."""

    def bind(self, network: Network) -> None:
        self.network, self.name, self.model = network, network.name, network.module
        self.tokenizer, self.max_length = network.encoder.tokenizer, network.encoder.traits.context
        self.stride, self.device = self.max_length // 2, next(network.module.parameters()).device

    def load(self) -> None:
        """Do nothing: the engine loads and unloads models."""

    unload = load

    def get_probabilities(
        self, text: str, tokens: Any = None, no_grads: bool = True, return_all_probs: bool = False
    ) -> Any:
        passage = Passage(text) if tokens is None else Passage(tokens=tuple(np.ravel(tokens).tolist()))
        doc = self.network.encoder.encode(passage, seed=0)
        with torch.set_grad_enabled(not no_grads):
            windows = list(self.network.log_probs(Query(doc.tokens, read=doc.positions)))
            all_log_probs = torch.cat([log_probs for log_probs, _ in windows])
            token_log_probs: Any = at_tokens(all_log_probs, torch.cat([target_ids for _, target_ids in windows]))
        if no_grads:
            token_log_probs, all_log_probs = token_log_probs.tolist(), all_log_probs.cpu()
        return (token_log_probs, all_log_probs) if return_all_probs else token_log_probs

    def get_ll(self, text: str, tokens: Any = None, probs: Any = None) -> float:
        return -np.mean(self.get_probabilities(text, tokens) if probs is None else probs)

    def get_lls(self, texts: Sequence[str], batch_size: int = 6) -> list[float]:
        return [self.get_ll(text) for text in texts]


class _MimirAttackRunner:
    """Holds a single instance of the wrapped class for the whole run, as MIMIR does."""

    def __init__(self, cls: type, config: Any) -> None:
        self._cls, self._config, self._model = cls, config, _MimirModel()
        self._attack: Any = None

    def __repr__(self) -> str:
        return repr([*(record_definition(cls) + get_cache_salt(cls) for cls in self._cls.__mro__[:-1]), self._config])

    def score(self, network: Network, text: str) -> float:
        self._model.bind(network)
        if self._attack is None:
            self._attack = self._cls(self._config, self._model)
        probs, all_probs = self._model.get_probabilities(text, return_all_probs=True)
        loss = self._model.get_ll(text, probs=probs)
        return float(self._attack.attack(text, probs=probs, detokenized_sample=None, loss=loss, all_probs=all_probs))


@dataclass(frozen=True)
class _Call(NetworkReadout):
    cache_name = "_Call"
    instance: _MimirAttackRunner
    text: str = field(compare=False)

    def run(self, network: Network, query: Query) -> float:
        return self.instance.score(network, self.text)


@dataclass(frozen=True)
class _WrappedAttack(Attack):
    instance: _MimirAttackRunner = prepared()

    def needs(self) -> Need:
        return Need.CAUSAL

    def get_access(self) -> str:
        return UNKNOWN_ACCESS

    def measure(self, doc: Document) -> Steps[float]:
        mimir_score = yield from submit_query(
            Query(doc.tokens, read=doc.positions, readout=_Call(self.instance, doc.text))
        )
        # In MIMIR, a lower score means member.
        return -float(mimir_score)


def _convert_to_namespace(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return types.SimpleNamespace(**{name: _convert_to_namespace(value) for name, value in config.items()})


def wrap_mimir_attack(cls: type, name: str) -> type[Attack]:
    if not callable(getattr(cls, "attack", None)):
        raise TypeError(f"{cls.__name__} must subclass Attack or Adapter, or define MIMIR's attack() method.")

    def prepare(self: Any, setup: Setup) -> Any:
        # The wrapped class always receives text, even if the data set is pretokenized.
        config = setup.mimir_config | {"pretokenized": False, "blackbox_attacks": [name]}
        return type(self)(instance=_MimirAttackRunner(cls, _convert_to_namespace(config)))

    docstring = inspect.cleandoc(cls.__doc__ or "An attack written for MIMIR's interface.")
    record_definition(cls)
    attributes = {"name": name, "prepare": prepare, "wrapped_class": cls, "__doc__": docstring, "__module__": __name__}
    return type(cls.__name__, (_WrappedAttack,), attributes)
