"""Runs attacks on one row of an audit, and records their queries. It writes no file."""

import inspect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from mimir_dlm_plugin.core.attack import Attack, LearnedAttack
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import prepared
from mimir_dlm_plugin.core.query import Query, Steps
from mimir_dlm_plugin.core.texts import MEMBER
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.engine.readout_kinds import get_readout_kind
from mimir_dlm_plugin.engine.scheduler import Job, run_jobs
from mimir_dlm_plugin.engine.sharding import open_executor
from mimir_dlm_plugin.engine.value_checks import convert_queries, convert_score
from mimir_dlm_plugin.report.trace import Trace, TracedCall, TracedQuery
from mimir_dlm_plugin.runs.audit import Audit
from mimir_dlm_plugin.settings.trace import TraceSettings


@dataclass(frozen=True)
class _RecordingAttack(Attack):
    """Forwards the queries of `attack`, and appends each to `call` with its result."""

    name = "trace"
    attack: Attack = prepared()
    call: TracedCall = prepared()

    def measure(self, doc: Document) -> Steps[Any]:
        steps = self.attack.measure(doc)
        if not inspect.isgenerator(steps):
            return steps
        results: Any = None
        for round_number in itertools.count(1):
            try:
                queries = convert_queries(self.call.key, steps.send(results))
            except StopIteration as stop:
                return stop.value
            results = yield queries
            self._record(round_number, zip(queries, results, strict=True), doc)

    def _record(self, round_number: int, pairs: Iterable[tuple[Query, Any]], doc: Document) -> None:
        for query, result in pairs:
            roles = get_readout_kind(query.readout).get_roles(query)
            self.call.queries.append(TracedQuery(round_number, roles, query, result.copy(), doc.encoders[roles[0]]))


def trace_row(audit: Audit, settings: TraceSettings) -> Trace:
    """The attacks are prepared on all texts of `audit`, so their queries are those of the audit itself."""
    row = settings.row
    if row > (row_count := len(audit.texts.select_records(MEMBER))):
        raise AuditError(f"--row must be at most {row_count}, the number of rows in --texts, not {row}.")
    trace = Trace(row, [], settings.show_texts)
    with open_executor(audit.settings, None) as executor:
        prepared_audit = audit.prepare(None, executor)
        corpus = prepared_audit.corpus
        records = [corpus.records[record_index] for record_index in corpus.record_indices]
        indices = [index for index, record in enumerate(records) if (record.side, record.row) == (MEMBER, row)]
        for scorer, index in itertools.product(prepared_audit.attacks, indices):
            if index in scorer.job.documents:
                _trace_call(trace, scorer.job, index, executor)
    if not trace.calls:
        raise AuditError(
            f"Row {row} is not scored: it has no token to score, or the attack uses it as a known example. Pass "
            "another --row."
        )
    return trace


def _trace_call(trace: Trace, job: Job, index: int, executor: QueryExecutor) -> None:
    call = TracedCall(job.key, job.documents[index])
    recording_job = replace(job, attack=_RecordingAttack(attack=job.attack, call=call))
    try:
        (result,) = run_jobs([recording_job], [index], executor.execute_queries)
    except Exception as error:
        error.add_note(f"The queries before this error:\n{replace(trace, calls=[call])}")
        raise
    is_score = type(job.attack).aggregate is Attack.aggregate and not isinstance(job.attack, LearnedAttack)
    if is_score:
        convert_score(job.key, result.value)
    trace.calls.append(replace(call, value=result.value, is_score=is_score, pass_counts=dict(result.pass_counts)))
