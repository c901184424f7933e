"""The commands' options and the syntax of their gates."""

from mimir_dlm_plugin.settings.options import (
    AuditSettings,
    ColumnSettings,
    EngineSettings,
    ModelSettings,
    TrainingSettings,
    split_options,
)

__all__ = ["AuditSettings", "ColumnSettings", "EngineSettings", "ModelSettings", "TrainingSettings", "split_options"]
