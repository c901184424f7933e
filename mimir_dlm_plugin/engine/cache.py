"""Query results on disk, so that an interrupted run resumes and a sweep scores its reference once.

Each model fingerprint has a directory, and each writing process its own SQLite file in it. No file has two writers, so
none is locked, which Lustre and some NFS mounts would refuse. A checksum detects a row that is read during a write.
"""

import contextlib
import hashlib
import logging
import sqlite3
import uuid
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from safetensors import numpy as safetensors

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.types import Array

log = logging.getLogger("mimir_dlm")
_FORMAT = "v1"
_KEYS_PER_LOOKUP = 500


class QueryCache:
    """Maps query digests to arrays. Computing a digest requires the text, and no digest is stored."""

    def __init__(self, directory: Path) -> None:
        self._root = directory
        self._writer_filename = f"{uuid.uuid4().hex}.sqlite"
        self._paths_by_fingerprint: dict[str, list[Path]] = {}
        self._reported_paths: set[Path] = set()

    def get(self, fingerprint: str, digests: Iterable[bytes]) -> dict[bytes, Array]:
        directory = self._root / _FORMAT / fingerprint
        if fingerprint not in self._paths_by_fingerprint:
            paths = set(directory.glob("*.sqlite")) - {directory / self._writer_filename}
            self._paths_by_fingerprint[fingerprint] = sorted(paths)
        digest_by_key = {_derive_key(digest): digest for digest in digests}
        results = {}
        for path in self._paths_by_fingerprint[fingerprint]:
            try:
                for key, ciphertext, checksum in _select_rows(path, list(digest_by_key)):
                    is_intact = key in digest_by_key and isinstance(ciphertext, bytes)
                    if is_intact and zlib.crc32(key + ciphertext) == checksum:
                        digest = digest_by_key.pop(key)
                        results[digest] = safetensors.load(_apply_keystream(ciphertext, digest))["answer"]
                    else:
                        self._report_damage(path, "an entry fails its checksum")
            except sqlite3.Error as error:
                self._report_damage(path, str(error))
        return results

    @property
    def is_empty(self) -> bool:
        return not (self._root / _FORMAT).exists()

    def has_model(self, fingerprint: str) -> bool:
        return (self._root / _FORMAT / fingerprint).is_dir()

    def put(self, fingerprint: str, results: Mapping[bytes, Array]) -> None:
        rows = []
        for digest, result in results.items():
            key = _derive_key(digest)
            ciphertext = _apply_keystream(safetensors.save({"answer": np.require(result, requirements="C")}), digest)
            rows.append((key, ciphertext, zlib.crc32(key + ciphertext)))
        path = self._root / _FORMAT / fingerprint / self._writer_filename
        try:
            self._root.parent.mkdir(parents=True, exist_ok=True)
            for directory in (self._root, path.parent.parent, path.parent):
                directory.mkdir(0o700, exist_ok=True)
            path.touch(0o600)
            with _connect(path, "nolock=1") as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, sealed, checksum)")
                database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?)", rows)
        except (OSError, sqlite3.Error) as error:
            raise AuditError(
                f"Could not write to the query cache {self._root}: {error}. If the disk is full, free some space or "
                "pass --query_cache, and run the same command again: finished and cached results are kept."
            ) from error

    def _report_damage(self, path: Path, cause: str) -> None:
        if path not in self._reported_paths:
            self._reported_paths.add(path)
            log.warning(
                "The query cache file %s is damaged, or another run is writing to it (%s). Its unreadable results are "
                "recomputed.",
                path,
                cause,
            )


def _connect(path: Path, parameters: str) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?{parameters}", uri=True))


def _select_rows(path: Path, keys: list[bytes]) -> Iterable[tuple[bytes, bytes, int]]:
    # An immutable connection takes no lock, and never rolls back the journal of a writer that is still running.
    with _connect(path, "immutable=1") as database:
        # A process that was killed before its first commit leaves a file with no table.
        if not keys or not database.execute("SELECT name FROM sqlite_master").fetchone():
            return
        for start in range(0, len(keys), _KEYS_PER_LOOKUP):
            chunk = keys[start : start + _KEYS_PER_LOOKUP]
            yield from database.execute(f"SELECT * FROM answers WHERE key IN ({','.join('?' * len(chunk))})", chunk)


def _derive_key(digest: bytes) -> bytes:
    return hashlib.sha256(b"key" + digest).digest()[:20]


def _apply_keystream(content: bytes, digest: bytes) -> bytes:
    """Encrypt or decrypt. A result can contain token ids, so reading it must require the text."""
    keystream = hashlib.shake_128(b"pad" + digest).digest(len(content))
    return (np.frombuffer(content, np.uint8) ^ np.frombuffer(keystream, np.uint8)).tobytes()
