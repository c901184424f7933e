"""The engine's entry point: each process measures a shard of the documents, and the results are gathered once."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import compute_digest
from mimir_dlm_plugin.engine.cache import QueryCache
from mimir_dlm_plugin.engine.cost_estimation import CostEstimate, estimate_cost
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.engine.measurement import Measurement
from mimir_dlm_plugin.engine.scheduler import Job, TaskResult, collect_documents, run_jobs
from mimir_dlm_plugin.engine.score_cache import DOCUMENTS_PER_FILE, ScoreCache
from mimir_dlm_plugin.settings import EngineSettings
from mimir_dlm_plugin.utils.distributed import get_distributed_context
from mimir_dlm_plugin.utils.progress import create_progress_bar
from mimir_dlm_plugin.utils.stored_formats import CACHE_DIRECTORY

SCORE_DIRECTORY = f"{CACHE_DIRECTORY}/scores"


@dataclass(frozen=True)
class ShardedMeasurements:
    measurements: dict[str, Measurement]
    shards: list[list[int]]
    """The document indices of each process."""
    passes_run: int


def open_executor(settings: EngineSettings, output_directory: Path | None) -> AbstractContextManager[QueryExecutor]:
    """Open an executor whose models stay loaded until the block ends."""
    cache = None if output_directory is None else QueryCache(output_directory / CACHE_DIRECTORY)
    if settings.query_cache is not None:
        cache = QueryCache(Path(settings.query_cache).expanduser())
    return QueryExecutor(settings, cache).open()


def measure_sharded(
    jobs: Sequence[Job],
    executor: QueryExecutor,
    *,
    quiet: bool,
    estimate: CostEstimate | None = None,
    score_cache: ScoreCache | None = None,
) -> ShardedMeasurements:
    context, estimate = get_distributed_context(), estimate or estimate_cost(jobs)
    pass_count, executor.expected_token_count = estimate.pass_count, estimate.token_count // context.world_size
    jobs = _verify_jobs_across_ranks(jobs) if context.world_size > 1 else jobs
    documents = collect_documents(jobs)
    # Round-robin by descending length balances the shards and raises any out-of-memory error in the first batch.
    ordered = sorted(documents, key=lambda index: (-len(documents[index].tokens), documents[index].seed, index))
    shards = [ordered[rank :: context.world_size] for rank in range(context.world_size)]
    stored = {job.key: score_cache.read(job) if score_cache and context.rank == 0 else Measurement() for job in jobs}
    merged, passes_run = context.gather(stored)[0], 0
    unfinished_jobs = [_omit_documents(job, merged[job.key]) for job in jobs]
    pass_count = pass_count * len(collect_documents(unfinished_jobs)) // max(1, len(documents))
    with create_progress_bar(
        "Scoring", pass_count // context.world_size, "pass", silent=quiet or not pass_count
    ) as bar:
        executor.report_progress = bar.update
        results = run_jobs(unfinished_jobs, shards[context.rank], executor.execute_queries, executor.pipeline)
        local_measurements = _collect_results(jobs, results, score_cache)
        bar.total = bar.n
    for measurements, rank_passes in context.gather((local_measurements, executor.passes_run)):
        passes_run += rank_passes
        for key in list(measurements):
            merged[key].merge(measurements.pop(key))
    for job in jobs:
        # The values before aggregation are not saved: they may reveal tokens, and need not be arrays.
        if score_cache and merged[job.key].unaggregated_values:
            merged[job.key].aggregate(job)
            if context.rank == 0:
                score_cache.write(job, merged[job.key])
    return ShardedMeasurements(merged, shards, passes_run)


def _omit_documents(job: Job, finished: Measurement) -> Job:
    if not finished.values:
        return job
    return replace(job, documents={index: job.documents[index] for index in job.documents.keys() - finished.values})


def _collect_results(
    jobs: Sequence[Job], results: Iterable[TaskResult], score_cache: ScoreCache | None
) -> dict[str, Measurement]:
    measurements, unsaved = ({job.key: Measurement() for job in jobs} for _ in range(2))
    job_by_key = {job.key: job for job in jobs}

    def save_measurement(key: str) -> None:
        if score_cache:
            score_cache.write(job_by_key[key], unsaved[key])
        measurements[key].merge(unsaved[key])
        unsaved[key] = Measurement(feature_names=unsaved[key].feature_names)

    for result in results:
        unsaved[result.job.key].add(result)
        if len(unsaved[result.job.key].values) == DOCUMENTS_PER_FILE:
            save_measurement(result.job.key)
    for key in job_by_key:
        save_measurement(key)
    return measurements


def _verify_jobs_across_ranks(jobs: Sequence[Job]) -> list[Job]:
    """Return the jobs of rank 0. On another machine, a path may hold other weights or fewer stored results."""
    identities = {
        job.key: (
            compute_digest(f"{document.seed:x}" for document in job.documents.values()),
            [model.fingerprint for model in job.models.values()],
        )
        for job in jobs
    }
    expected, *others = get_distributed_context().gather(identities)
    for rank, actual in enumerate(others, 1):
        if not all(actual.get(key) == expected[key] for key in expected):
            raise AuditError(f"Process {rank} has other weights, texts or results than process 0. Use identical files.")
    return [job for job in jobs if job.key in expected]
