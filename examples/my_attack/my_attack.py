from dataclasses import dataclass

from mimir_dlm_plugin import REFERENCE, CoveringAttack, Need, option
from mimir_dlm_plugin.probes import together
from mimir_dlm_plugin.readouts import TokenReadout, at_tokens


@dataclass(frozen=True)
class Margin(TokenReadout):
    def read(self, log_probs, tokens):
        return at_tokens(log_probs, tokens) - log_probs.amax(1)


@dataclass(frozen=True)
class MarginAttack(CoveringAttack):
    """The increase, after fine-tuning, in each true token's log probability relative to the top prediction."""

    name = "margin"
    clip: float = option(2.0, "the maximum contribution of one token", low=0)

    def needs(self):
        return Need.SAME_TOKENS

    def measure(self, doc):
        target, reference = yield from together(self.per_token(doc, Margin()), self.per_token(doc, Margin(), REFERENCE))
        return (target - reference).clip(-self.clip, self.clip).mean()
