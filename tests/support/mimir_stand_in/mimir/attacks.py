"""One attack that only this checkout has. A lower score means member."""

from enum import Enum


# Not a StrEnum: in MIMIR too, a member formats as "AllAttacks.LOSS" unless hosting corrects that.
class AllAttacks(str, Enum):  # noqa: UP042
    LOSS = "loss"
    REFERENCE_BASED = "ref"


class MaxTokenLossAttack:
    def __init__(self, config, target_model):
        self.target_model = target_model

    def attack(self, document, probs):
        return -min(probs)


def get_attacker(name):
    # The name starts with "ref", which the scoring loop skips.
    if name != "refined_max_loss":
        raise ValueError(f"The stand-in has no attack {name!r}.")
    return MaxTokenLossAttack
