"""Drives the attacks' generators round by round, over a bounded number of documents at a time."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from mimir_dlm_plugin.core.attack import Attack
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.query import REFERENCE, TARGET, Query, get_role_group
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.engine.bound_query import BoundQuery, ExecuteQueries
from mimir_dlm_plugin.engine.overlap import Pipeline
from mimir_dlm_plugin.engine.readout_kinds import get_readout_kind
from mimir_dlm_plugin.engine.turn_boundaries import find_turn_boundaries
from mimir_dlm_plugin.engine.value_checks import convert_queries
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.utils.devices import get_host_buffer_bytes

MAX_CHUNK_DOCUMENTS = 64
MAX_CHUNK_TOKENS = 2_000_000


@dataclass(frozen=True, eq=False)
class Job:
    """A prepared attack with a model in each of its roles."""

    key: str
    attack: Attack
    models: Mapping[str, Model]
    documents: Mapping[int, Document]
    """By index. All jobs' documents with one index are measured together, and share forward passes."""


class TaskResult(NamedTuple):
    job: Job
    document_index: int
    value: Any
    """The return value of `Attack.measure`."""
    pass_counts: Counter[str]
    """By role, as if the attack ran alone. A reference set has one total."""


def collect_documents(jobs: Sequence[Job]) -> dict[int, Document]:
    """Return one document for each index that some job scores."""
    return {index: document for job in reversed(jobs) for index, document in job.documents.items()}


def run_jobs(
    jobs: Sequence[Job], indices: Iterable[int], execute: ExecuteQueries, pipeline: Pipeline | None = None
) -> Iterator[TaskResult]:
    """Two chunks of documents take turns, so that the attacks of one can run while the device works for the other."""
    pipeline, remaining_indices, finished = pipeline or Pipeline(), iter(indices), list[TaskResult]()
    current, other = (_Lane(_run_chunks(jobs, remaining_indices, pipeline, finished)) for _ in range(2))
    try:
        while not (current.is_finished and other.is_finished):
            pipeline.run_host_step = other.run_step
            current.execute_round(execute)
            yield from finished
            finished.clear()
            current, other = other, current
    finally:
        pipeline.run_host_step = lambda: False


type _LaneSteps = Generator[list[BoundQuery] | None, Any]
"""Yields None after each small piece of work, or else a round of queries, whose results it is sent."""


class _Lane:
    def __init__(self, steps: _LaneSteps) -> None:
        self._steps, self.is_finished = steps, False
        self._queries: list[BoundQuery] | None = None
        self._results: list[Array] | None = None
        self._error: Exception | None = None

    def run_step(self) -> bool:
        """An attack's error is raised on this lane's turn, and not inside the other lane's forward passes."""
        if self._queries is not None or self.is_finished or self._error:
            return False
        results, self._results = self._results, None
        try:
            self._queries = self._steps.send(results)
        except StopIteration:
            self.is_finished = True
        except Exception as error:
            self._error = error
        return True

    def execute_round(self, execute: ExecuteQueries) -> None:
        while self.run_step():
            pass
        if self._error:
            raise self._error
        if self._queries is not None:
            self._results, self._queries = execute(self._queries), None


def _run_chunks(
    jobs: Sequence[Job], indices: Iterator[int], pipeline: Pipeline, finished: list[TaskResult]
) -> _LaneSteps:
    while tasks := (yield from _start_chunk(jobs, indices, pipeline)):
        while active := [task for task in tasks if task.queries is not None]:
            results = iter((yield [query for task in active for query in task.queries or ()]))
            for task in active:
                task.advance([next(results) for _ in task.queries or ()])
                yield None
        finished.extend(task.get_result() for task in tasks)


def _start_chunk(jobs: Sequence[Job], indices: Iterator[int], pipeline: Pipeline) -> Generator[None, Any, list[_Task]]:
    """Swapped models load once for each round of a chunk, so the chunk is then as large as the host's memory allows."""
    tasks: list[_Task] = []
    max_bytes = get_host_buffer_bytes() if pipeline.is_swapping() else 0
    document_count = token_count = byte_count = 0
    for index in indices:
        new_tasks = [_Task(job, index) for job in jobs if index in job.documents]
        tasks += new_tasks
        queries = [query for task in new_tasks for query in task.queries or ()]
        document_count += bool(new_tasks)
        token_count += sum(len(query.query.tokens) for query in queries)
        byte_count += sum(map(_estimate_bytes, queries)) if max_bytes else 0
        if (document_count >= MAX_CHUNK_DOCUMENTS or token_count >= MAX_CHUNK_TOKENS) and byte_count >= max_bytes:
            break
        yield None
    return tasks


def _estimate_bytes(query: BoundQuery) -> int:
    """A pair readout keeps the hidden states of the rows that it reads, for a width of 4096 in half precision."""
    hidden_state_bytes = 8192 * len(query.query.read) if len(query.models) > 1 else 0
    return len(query.models) * (4096 + 48 * len(query.query.tokens) + hidden_state_bytes)


class _Task:
    """One attack on one document. `queries` is None after the attack has returned."""

    def __init__(self, job: Job, index: int) -> None:
        self._job, self._index, self._document = job, index, job.documents[index]
        self._pass_costs: dict[str, dict[int, int]] = defaultdict(dict)
        self.queries: list[BoundQuery] | None = None
        self._models = dict(job.models)
        for role in job.models:
            if get_role_group(role) not in (TARGET, REFERENCE):
                continue
            if self._document.causal:
                self._models[role] = job.models[role].causal_view
            elif self._document.encoder.traits.block_size == job.models[TARGET].traits.alternative_block_size:
                self._models[role] = job.models[role].alternative_attention_view
        encoders = {role: model.encoder for role, model in self._models.items()}
        self._value: Any = job.attack.measure(replace(self._document, encoders=encoders))
        if inspect.isgenerator(self._value):
            self._generator: Any = self._value
            self.advance(None)

    def advance(self, results: list[Array] | None) -> None:
        try:
            queries = self._generator.send(results)
        except StopIteration as stop:
            self.queries, self._value = None, stop.value
        else:
            self.queries = [self._bind(query) for query in convert_queries(self._job.key, queries)]

    def get_result(self) -> TaskResult:
        pass_counts: Counter[str] = Counter()
        for role, costs in self._pass_costs.items():
            pass_counts[get_role_group(role)] += sum(costs.values())
        return TaskResult(self._job, self._index, self._value, pass_counts)

    def _bind(self, query: Query) -> BoundQuery:
        roles = get_readout_kind(query.readout).get_roles(query)
        for role in roles:
            if role not in self._models:
                raise AuditError(f"The attack {self._job.key} queries a {role} model, which its needs() omits.")
        models = tuple(self._models[role] for role in roles)
        if not self._document.is_framed and self._document.encoder.has_compatible_vocabulary(models[0].encoder):
            query = replace(query, is_framed=False)
        if models[0].traits.canvas_length or models[-1].traits.canvas_length:
            query = replace(query, turn_boundaries=find_turn_boundaries(self._document, query.tokens))
        bound = BoundQuery(query, models)
        for role, keys in zip(roles, bound.pass_keys, strict=True):
            costs = self._pass_costs[role]
            for key in map(hash, keys):
                costs[key] = max(costs.get(key, 0), query.readout.pass_cost)
        return bound
