"""Decides which models are in memory."""

import logging

from mimir_dlm_plugin.models.model import Model, WeightsHandle
from mimir_dlm_plugin.settings import EngineSettings
from mimir_dlm_plugin.utils.devices import get_free_memory_bytes
from mimir_dlm_plugin.utils.out_of_memory import release_memory

log = logging.getLogger("mimir_dlm")
# Activations and logits take this much memory, relative to the weights alone.
_MEMORY_FACTOR = 1.15


class ModelResidency:
    """Models stay loaded together if they fit, and are otherwise swapped."""

    def __init__(self, settings: EngineSettings) -> None:
        self.is_swapping, self._has_device_map = settings.one_model_at_a_time, settings.device_map is not None
        self._loaded: list[WeightsHandle] = []

    def reserve(self, model: Model) -> None:
        """Free the memory that loading `model` needs."""
        handle = model.weights_handle
        if handle.is_loaded:
            return
        may_exceed_memory = self._loaded and not self.is_swapping and not self._has_device_map
        if may_exceed_memory and handle.estimate_bytes() * _MEMORY_FACTOR > get_free_memory_bytes(handle.device):
            self._enable_swapping()
        if self.is_swapping:
            self.release_all()
        self._loaded.append(handle)

    def evict_others(self, model: Model | None = None) -> bool:
        """After an out-of-memory error, release all models. Return False if none but `model` was loaded."""
        if all(model is not None and handle is model.weights_handle for handle in self._loaded):
            return False
        self._enable_swapping()
        self.release_all()
        return True

    def release_all(self) -> None:
        for handle in self._loaded:
            handle.release()
        self._loaded = []
        release_memory()

    def _enable_swapping(self) -> None:
        log.warning("The models do not fit in memory together, so they are loaded one at a time.")
        self.is_swapping = True
