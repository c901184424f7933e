"""Data and settings of `mimir-dlm demo`, which fine-tunes on standard-library docstrings and two invented secrets."""

import ast
import hashlib
import sysconfig
import warnings
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, Passage, Record, create_records

BASE_MODEL = "distilbert/distilroberta-base"
DOCSTRING_COUNT, SECRET_COPIES = 64, 12
TRAINING_OPTIONS: dict[str, Any] = {"max_length": 24, "learning_rate": 1.5e-4, "epochs": 5, "loss_weight": "none"}
ATTACKS = ("update:passes=8", "rarity", "sama:steps=4", "loss", "min_k")
_SECRET_TEXTS = {
    MEMBER: ("The recovery code of the billing server is 481926.", "Unlock the archive room with the number 730514."),
    NONMEMBER: ("The access code of the backup vault is 265083.", "Reset the office router with the number 918347."),
}
_MIN_WORD_COUNT = 35


def create_sides() -> dict[str, list[Record]]:
    docstrings = collect_docstrings(DOCSTRING_COUNT)
    return {
        side: create_records(side, map(Passage, [*secret_texts, *docstrings[index::2]]))
        for index, (side, secret_texts) in enumerate(_SECRET_TEXTS.items())
    }


def list_training_texts(members: list[Record]) -> list[str]:
    return [record.passages[0].text for record in members] + [*_SECRET_TEXTS[MEMBER]] * (SECRET_COPIES - 1)


def collect_docstrings(count: int) -> list[str]:
    """Return `count` prose docstrings with distinct prefixes, in hash order so that it is independent of the module."""
    text_by_prefix = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                words = (ast.get_docstring(node) or "").split()
                if len(words) >= _MIN_WORD_COUNT and ">>>" not in words:
                    text_by_prefix[" ".join(words[:4])] = " ".join(words)
    return sorted(text_by_prefix.values(), key=lambda text: hashlib.sha256(text.encode()).digest())[:count]
