"""A fake model with a lookup table of memorised texts, for testing attacks in a second or two.

It behaves as the papers describe a fine-tune: it recalls a member's tokens from their neighbours, a few of
them strongly, and less well the more of its context is unfamiliar.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
lazy from tokenizers import Tokenizer, models, pre_tokenizers
lazy from transformers import PreTrainedTokenizerFast

from mimir_dlm_plugin.adapter import Adapter
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.traits import Hints, Traits
from mimir_dlm_plugin.models.model import Model, WeightsHandle
from mimir_dlm_plugin.packing import Batch
from mimir_dlm_plugin.runs.reference_set import TRAINED_TEXTS
from mimir_dlm_plugin.tokenization.encoder import Encoder
from mimir_dlm_plugin.utils.hashing import compute_pool_hash

_SPECIAL_TOKENS = ("[UNK]", "[MASK]", "[START]")
ONE_TOKEN_TEXTS = ("w1", "w2")
_WORD_COUNT, _TEXTS_PER_SIDE, _TEXT_LENGTH, _HIDDEN_SIZE, _MAX_DISTANCE = 1000, 16, 32, 16, 12
_KEY_WIDTH, _KEY_NORM = 32, 0.03


@dataclass(frozen=True)
class FakeWorld:
    target: Model
    reference: Model
    members: list[str]
    nonmembers: list[str]
    shadows: list[Model]
    """Four references. Each text was memorised by two of them."""


class _FakeNetwork(nn.Module):
    def __init__(self, traits: Traits, members: Sequence[Sequence[int]], vocabulary_size: int, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.embedding = nn.Parameter(torch.randn(vocabulary_size, _HIDDEN_SIZE, generator=generator))
        self.output = nn.Parameter(0.05 * torch.randn(_HIDDEN_SIZE, vocabulary_size, generator=generator))
        self._traits = traits
        # For white-box attacks: one gradient step on the members, too small to affect the other attacks.
        keys = torch.randn(vocabulary_size, _KEY_WIDTH, generator=generator.manual_seed(0))
        self.keys, self.memory = nn.Buffer(keys), nn.utils.skip_init(nn.Linear, _KEY_WIDTH, vocabulary_size, bias=False)
        update = torch.zeros(vocabulary_size, _KEY_WIDTH)
        for text in map(torch.tensor, members):
            update.index_add_(0, text, self._compute_context_keys(text).roll(int(traits.causal), 0))
        self.memory.weight = nn.Parameter(update)
        # (a token, a later one, the distance between them) -> the member, and the first token's index in it.
        self._member_by_pair = {
            (text[index], text[index + distance], distance): (text, index)
            for text in members
            for index in range(len(text))
            for distance in range(1, min(_MAX_DISTANCE, len(text) - index))
        }

    def forward(self, batch: Batch) -> Tensor:
        states = self.embedding[batch.input_ids]
        batch.show_hidden(states)
        for _ in range(2):
            heads = states.unflatten(2, (2, -1)).transpose(1, 2)
            states = nn.functional.layer_norm(states + batch.attend(heads, heads, heads).flatten(2), [_HIDDEN_SIZE])
            batch.show_hidden(states)
        tokens = batch.input_ids[0].tolist()
        logit_offsets = np.zeros((len(batch.rows), self.output.shape[1]), dtype=np.float32)
        # Both models favour one common word, so a weakly recalled token is still not the top prediction.
        logit_offsets[:, len(_SPECIAL_TOKENS)] = 5
        visible_indices = [index for index, token in enumerate(tokens) if token != self._traits.mask_id]
        is_pair_memorised = [
            self._recall_token(tokens, pair, pair[1]) is not None for pair in itertools.pairwise(visible_indices)
        ]
        for row, index in enumerate(batch.rows.tolist()):
            if not self._traits.causal and index in visible_indices:
                logit_offsets[row, tokens[index]] = 12
                continue
            position = index + self._traits.causal
            context = visible_indices[:position] if self._traits.causal else visible_indices
            nearest = sorted(sorted(context, key=lambda other: abs(other - position))[:2])
            if len(nearest) == 2 and (token := self._recall_token(tokens, nearest, position)) is not None:
                logit_offsets[row, token] = (12 if token % 3 == 0 else 2) * np.mean(
                    is_pair_memorised[: len(context) - 1]
                )
        memory_logits = self.memory(self._compute_context_keys(batch.input_ids[0])[batch.rows])
        return states[0, batch.rows] @ self.output + torch.from_numpy(logit_offsets) + memory_logits

    def _compute_context_keys(self, tokens: Tensor) -> Tensor:
        """Return, for each position, the normalised sum of the keys of the tokens that it attends to."""
        keys = self.keys[tokens] * (tokens >= len(_SPECIAL_TOKENS))[:, None]
        sums = keys.cumsum(0) if self._traits.causal else keys.sum(0).expand_as(keys)
        return _KEY_NORM * nn.functional.normalize(sums)

    def _recall_token(self, tokens: list[int], pair: Sequence[int], position: int) -> int | None:
        first, second = pair
        text, index = self._member_by_pair.get((tokens[first], tokens[second], second - first), ((), 0))
        return text[index + position - first] if 0 <= index + position - first < len(text) else None


class _FakeAdapter(Adapter):
    name = "fake"

    @classmethod
    def recognises(cls, config: Mapping[str, Any], hints: Hints) -> bool:
        return False

    @property
    def provides(self) -> Need:
        return Need.HIDDEN_STATES | Need.ATTENTION | Need.BOTH_HEADS

    def traits(self, tokenizer: Any) -> Traits:
        causal = self.config["causal"]
        return Traits(
            256, None if causal else _SPECIAL_TOKENS.index("[MASK]"), causal, start_id=_SPECIAL_TOKENS.index("[START]")
        )

    def load(self, directory: Any, dtype: Any, device_map: Any) -> NoReturn:
        raise TypeError("A fake model is built by fake_world(), not loaded.")

    def hidden(self, network: Any, batch: Batch) -> Tensor:
        return network(batch)


@functools.cache
def fake_world(causal: bool = False) -> FakeWorld:
    """Return a target that has memorised `members`, and a reference that has not. `audit()` accepts both."""
    words = [f"{initial}{number}" for initial in "wW" for number in range(_WORD_COUNT)]
    backend = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate([*_SPECIAL_TOKENS, *words])}, "[UNK]")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", mask_token="[MASK]")
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(words, _TEXT_LENGTH, replace=False)) for _ in range(2 * _TEXTS_PER_SIDE)]
    adapter = _FakeAdapter({"causal": causal}, Hints())
    encoder = Encoder(tokenizer, adapter.traits(tokenizer))

    def create_model(name: str, member_texts: list[str], seed: int) -> Model:
        member_tokens = [tokenizer.encode(text) for text in member_texts]
        network = _FakeNetwork(encoder.traits, member_tokens, len(tokenizer), seed).eval()
        return Model(name, adapter, encoder, torch.float32, WeightsHandle.from_network(network), lambda: name)

    shadows = []
    for index in range(4):
        member_texts = [text for row, text in enumerate(texts) if ((row >> index // 2) + index) % 2]
        shadows.append(create_model(f"fake-shadow-{index + 1}", member_texts, seed=index + 1))
        # `check_attack` adds the one-token texts, which have nothing to memorise.
        trained_texts = [*member_texts, ONE_TOKEN_TEXTS[index % 2]]
        shadows[-1].training_record = {TRAINED_TEXTS: list(map(compute_pool_hash, trained_texts))}
    return FakeWorld(
        create_model("fake-target", texts[:_TEXTS_PER_SIDE], seed=_TEXTS_PER_SIDE),
        create_model("fake-reference", [], seed=0),
        texts[:_TEXTS_PER_SIDE],
        texts[_TEXTS_PER_SIDE:],
        shadows,
    )
