"""Decides whether a run is long enough to repay torch.compile."""

from mimir_dlm_plugin.models.model import Model

# An H100 needs about five minutes for this, so that a gain of 10% repays 30 seconds of compilation.
_MIN_FLOP_COUNT = 1.5e17


def should_compile(setting: str, model: Model, token_count: int) -> bool:
    """`setting` is --compile. `token_count` is this process's, over all models, since they share compiled code."""
    if setting != "auto" or model.weights_handle.device.type != "cuda":
        return setting == "on"
    return 2 * token_count * sum(weight.numel() for weight in model.network.parameters()) >= _MIN_FLOP_COUNT
