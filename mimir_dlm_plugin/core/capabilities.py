"""What an attack requires of the models, and what an adapter provides."""

import enum

# An attack's access to the target. The attacker is assumed to have the weights of every reference.
LOGITS_ACCESS, WEIGHTS_ACCESS, NO_ACCESS = "logits", "weights", "none"
UNKNOWN_ACCESS = "unknown"
"""For third-party code that received the whole model and declares no access."""


class Need(enum.Flag):
    """An attack's requirements. A run validates them before any weights load."""

    NOTHING = 0
    REFERENCE = enum.auto()
    SAME_TOKENS = enum.auto()
    """A reference with the same objective and vocabulary, to compare token by token."""
    MASKING = enum.auto()
    """A model that denoises, whether its noise is a mask token or random tokens."""
    CAUSAL = enum.auto()
    """A left-to-right model, or the causal mode of a diffusion model."""
    HIDDEN_STATES = enum.auto()
    ATTENTION = enum.auto()
    BOTH_HEADS = enum.auto()
    """The target's head and the reference's can be evaluated separately from the layers, for a `PairReadout`."""
    WEIGHTS = enum.auto()
    """The attack reads the target's weights or gradients."""
    REFERENCE_SET = enum.auto()
    """All references together, each with the target's objective and vocabulary, in `Setup.reference_roles`."""
    WEIGHT_UPDATE = WEIGHTS | SAME_TOKENS
    """A reference with the target's architecture, whose weights are subtracted from the target's."""
