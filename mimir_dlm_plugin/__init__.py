"""Membership-inference audits of masked diffusion language models. docs/python.md shows the API."""

from mimir_dlm_plugin.core.attack import Attack, LearnedAttack, Setup
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError, GateError
from mimir_dlm_plugin.core.extraction import ExtractionMethod, Span
from mimir_dlm_plugin.core.hooks import hookimpl
from mimir_dlm_plugin.core.options import option, prepared
from mimir_dlm_plugin.core.query import REFERENCE, TARGET, Query, Steps
from mimir_dlm_plugin.core.token_scores import TokenScore
from mimir_dlm_plugin.probes import CoveringAttack
from mimir_dlm_plugin.reference_probes import ReferenceSetAttack
lazy from mimir_dlm_plugin.api import (
    add,
    audit,
    extract,
    finetune,
    load_run,
    score,
    shadow,
    split,
    sweep,
    trace,
    write_report,
)
lazy from mimir_dlm_plugin.callback import AuditCallback
lazy from mimir_dlm_plugin.data.split_record import SplitRecord
lazy from mimir_dlm_plugin.notebook.results import ExtractionRun, ExtractionSummary, Run, Summary, SweepSummary
lazy from mimir_dlm_plugin.report.trace import Trace

__all__ = [
    "REFERENCE",
    "TARGET",
    "Attack",
    "AuditCallback",
    "AuditError",
    "CoveringAttack",
    "Document",
    "ExtractionMethod",
    "ExtractionRun",
    "ExtractionSummary",
    "GateError",
    "LearnedAttack",
    "Need",
    "Query",
    "ReferenceSetAttack",
    "Run",
    "Setup",
    "Span",
    "SplitRecord",
    "Steps",
    "Summary",
    "SweepSummary",
    "TokenScore",
    "Trace",
    "add",
    "audit",
    "extract",
    "finetune",
    "hookimpl",
    "load_run",
    "option",
    "prepared",
    "score",
    "shadow",
    "split",
    "sweep",
    "trace",
    "write_report",
]
