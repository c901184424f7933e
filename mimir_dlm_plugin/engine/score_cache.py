"""The measurements of a large run, saved as they finish, so that a resumed run does not run its attacks again."""

import contextlib
import functools
import hashlib
import uuid
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from mimir_dlm_plugin.engine.measurement import Measurement
from mimir_dlm_plugin.engine.scheduler import Job
from mimir_dlm_plugin.utils.files import replace_atomically

DOCUMENTS_PER_FILE = 1024
"""A job with fewer documents is not saved."""


class ScoreCache:
    def __init__(self, directory: Path, identities: Mapping[str, Callable[[], str]]) -> None:
        """For each job key to save, `identities` has a function that returns all that the job's results depend on."""
        self._directory, self._identities = directory, identities
        self._job_directories: dict[str, Path] = {}

    def read(self, job: Job) -> Measurement:
        merged = Measurement()
        if not (self._accepts(job) and self._directory.exists()):
            return merged
        for path in sorted(self._get_job_directory(job).glob("*.npz")):
            # The archive's checksums detect damage. The query cache then supplies the file's documents.
            with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                measurement = _read_measurement(path)
                # Two commands may have measured the same documents, whose passes must count once.
                if merged.values.keys().isdisjoint(measurement.values):
                    merged.merge(measurement)
        return merged

    def write(self, job: Job, measurement: Measurement) -> None:
        if not (self._accepts(job) and measurement.values):
            return
        self._directory.parent.mkdir(0o700, parents=True, exist_ok=True)
        path = self._get_job_directory(job) / f"{uuid.uuid4().hex}.npz"
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(
                file,
                indices=list(measurement.values),
                values=list(measurement.values.values()),
                window_indices=list(measurement.window_scores),
                window_scores=list(measurement.window_scores.values()),
                feature_names=measurement.feature_names,
                roles=list(measurement.pass_counts),
                pass_counts=list(measurement.pass_counts.values()),
            )

    def _accepts(self, job: Job) -> bool:
        return job.key in self._identities and len(job.documents) >= DOCUMENTS_PER_FILE

    def _get_job_directory(self, job: Job) -> Path:
        if job.key not in self._job_directories:
            identity = _hash_package_source() + self._identities[job.key]().encode()
            self._job_directories[job.key] = self._directory / hashlib.sha256(identity).hexdigest()[:32]
        return self._job_directories[job.key]


def _read_measurement(path: Path) -> Measurement:
    with np.load(path, allow_pickle=False) as arrays:
        values = arrays["values"]
        return Measurement(
            dict(zip(arrays["indices"].tolist(), values if values.ndim > 1 else values.tolist(), strict=True)),
            dict(zip(arrays["window_indices"].tolist(), arrays["window_scores"], strict=True)),
            tuple(arrays["feature_names"].tolist()),
            Counter(dict(zip(arrays["roles"].tolist(), arrays["pass_counts"].tolist(), strict=True))),
        )


@functools.cache
def _hash_package_source() -> bytes:
    """Any change to this package invalidates the files, so they need no format version."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).digest()
