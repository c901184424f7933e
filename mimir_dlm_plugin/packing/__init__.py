"""Batches with no padding: sequences are concatenated, and attention stays within each one."""

from mimir_dlm_plugin.packing.batch import Batch, InputSequence
from mimir_dlm_plugin.packing.metadata import LayerCallbacks
from mimir_dlm_plugin.packing.output_head import OutputHead

__all__ = ["Batch", "InputSequence", "LayerCallbacks", "OutputHead"]
