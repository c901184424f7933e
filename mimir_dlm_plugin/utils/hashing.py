"""Hashes of texts and files."""

import hashlib
from pathlib import Path


def compute_pool_hash(text: str) -> str:
    """Hash `text`, ignoring case and whitespace, which may differ between copies of a text."""
    return hashlib.sha256(" ".join(text.casefold().split()).encode()).hexdigest()[:24]


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
