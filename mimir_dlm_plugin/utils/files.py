"""Atomic file writes: after a crash, a file has either its previous content or its complete new content."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy from filelock import FileLock, Timeout

from mimir_dlm_plugin.core.errors import AuditError, DamagedFileError

LOCK_FILENAME = ".lock"


@contextlib.contextmanager
def lock_directory(directory: Path, *, wait: bool) -> Iterator[None]:
    """Hold the write lock of `directory`. If another process holds it, wait for it or raise `AuditError`."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / LOCK_FILENAME, blocking=wait))
            # The lock holder is the only writer, so these were left by a process that was killed.
            for path in directory.glob(".*.*.partial"):
                path.unlink()
        except Timeout:
            raise AuditError(
                f"Another command is writing to {directory}. Wait for it, or pass another --out."
            ) from None
        except OSError as error:
            raise AuditError(f"Could not lock {directory}: {error.strerror or error}.") from error
        yield


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no exception."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise AuditError(
            f"Could not write {path}: {error.strerror or error}. Completed results are saved: free disk space or fix "
            "the permissions, then run the same command again."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_text(path: Path, content: str, *, private: bool = False) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.touch(0o600 if private else 0o666)
        # Under a non-Unicode locale, a path in `content` encodes its non-ASCII bytes as surrogates.
        with temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def write_json(path: Path, content: Any, *, indent: int | None = None, private: bool = False) -> None:
    write_text(path, json.dumps(content, indent=indent) + "\n", private=private)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise AuditError(f"Could not read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} is not valid JSON: {error}.") from error


def check_writable(directory: Path) -> None:
    """Raise `AuditError` if `directory` cannot be written, so that a run fails before it computes anything."""
    existing_ancestor = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    if not existing_ancestor.is_dir() or not os.access(existing_ancestor, os.W_OK):
        raise AuditError(f"Cannot write into {directory}: {existing_ancestor} is not a writable directory.")


def sanitize_filename(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._+-]+", "_", name).strip("._")
