"""The `Setup` that is passed to `Attack.prepare`. Records the files and examples that the attack reads."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.texts import MEMBER, UNKNOWN, Record
from mimir_dlm_plugin.data.sources import read_passages
from mimir_dlm_plugin.mimir_io.config import create_default_config
from mimir_dlm_plugin.runs.model_set import AttackBinding
from mimir_dlm_plugin.runs.reference_set import TRAINED_TEXTS, select_reference_set
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.tokenization.corpus import Corpus


class RunSetup:
    def __init__(self, binding: AttackBinding, corpus: Corpus, mimir_config: Any = None) -> None:
        self.mimir_config = mimir_config or create_default_config()
        self._attack_name, self._models = binding.spec.attack.name, binding.models
        self._corpus, self._documents = corpus, corpus.scopes[binding.scope]
        self.notes: dict[str, Any] = {}
        self.knows_examples = False
        self.known_records: set[int] = set()

    @cached_property
    def pool(self) -> list[Document]:
        # Sorted first, so that the choice among records with equal tokens is independent of their labels.
        documents = sorted(self._documents.values(), key=lambda document: document.record_sha256, reverse=True)
        document_by_seed = {document.seed: document for document in documents}
        return [document_by_seed[seed] for seed in sorted(document_by_seed)]

    @property
    def reference_roles(self) -> list[str]:
        return list(select_reference_set(self._models))

    def get_reference_membership(self, doc: Document) -> list[bool]:
        return [not hashes.isdisjoint(self._hashes_by_seed[doc.seed]) for hashes in self._trained_hashes]

    @cached_property
    def _trained_hashes(self) -> list[set[str]]:
        return [set(self._models[role].training_record.get(TRAINED_TEXTS, ())) for role in self.reference_roles]

    @cached_property
    def _hashes_by_seed(self) -> dict[int, set[str]]:
        hashes_by_record = self._corpus.compute_pool_hashes()
        hashes_by_seed: dict[int, set[str]] = defaultdict(set)
        for index, document in self._documents.items():
            hashes_by_seed[document.seed] |= hashes_by_record[self._corpus.record_indices[index]]
        return hashes_by_seed

    def read(self, file: str, max_length: int | None = None) -> Iterator[Document]:
        """The run records a fingerprint of the documents that were read, even if the caller stops early."""
        corpus, hasher, note = self._corpus, hashlib.sha256(), {"name": Path(file).name, "texts": 0}
        document_count = 0
        for passage in read_passages(file, ColumnSettings()):
            document = corpus.encoder.encode(passage, corpus.seed, max_length, corpus.plan.rendering)
            if len(document.positions):
                if not document_count:
                    self.notes.setdefault("files", []).append(note)
                hasher.update((f"\n{document.seed:x}" if document_count else f"{document.seed:x}").encode())
                document_count += 1
                note |= {"texts": document_count, "fingerprint": hasher.hexdigest()}
                yield replace(document, record_sha256=Record(UNKNOWN, document_count, (passage,)).sha256)
        if not document_count:
            raise AuditError(
                f"{file}, which the attack {self._attack_name} reads, has no texts; at least 1 is required."
            )

    def examples(self, side: str, count: int, file: str = "") -> list[Document]:
        corpus = self._corpus
        indexed_documents = [(document, corpus.record_indices[index]) for index, document in self._documents.items()]
        if file:
            examples = list(self.read(file, corpus.plan.max_length))[:count]
        else:
            examples = [
                document for document, record_index in indexed_documents if corpus.records[record_index].side == side
            ][:count]
        seeds = {document.seed for document in examples}
        known_keys = {
            corpus.group_keys[record_index] for document, record_index in indexed_documents if document.seed in seeds
        }
        self.known_records |= {index for index, key in enumerate(corpus.group_keys) if key in known_keys}
        remaining_sides = {
            corpus.records[record_index].side
            for _, record_index in indexed_documents
            if record_index not in self.known_records
        }
        if len(examples) < count or len(remaining_sides) < 2:
            option = "members" if side == MEMBER else "nonmembers"
            raise AuditError(
                f"{self._attack_name} uses {count} known {side} texts as examples and needs additional texts to score, "
                "but "
                f"{file or 'the run'} has too few. Request fewer examples, or pass {self._attack_name}:{option}=FILE."
            )
        self.knows_examples = True
        return examples

    def provides(self, need: Need) -> bool:
        return all(need in model.adapter.provides for model in self._models.values())

    def note(self, name: str, value: Any) -> None:
        self.notes[name] = value
