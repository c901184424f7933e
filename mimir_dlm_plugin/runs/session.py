"""Audits one target after another on the same texts. `sweep` and the Trainer callback use it."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.core.texts import Texts
from mimir_dlm_plugin.data.split_record import RecognizedSplit, recognize_split
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.engine.session_executor import EngineState
from mimir_dlm_plugin.models.pool import ModelPool
from mimir_dlm_plugin.results.identity import RunIdentity
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.runs.audit import Audit
from mimir_dlm_plugin.runs.model_set import AttackBinding, ModelSet
from mimir_dlm_plugin.runs.scoring import Preparations, Scorer
from mimir_dlm_plugin.runs.specs import Spec
from mimir_dlm_plugin.settings import AuditSettings, EngineSettings
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.encoder import Encoder
from mimir_dlm_plugin.tokenization.plan import TokenizationPlan


class SharedModels:
    """The loaded models of one or more sessions."""

    def __init__(self, settings: EngineSettings) -> None:
        self.pool, self.engine_state = ModelPool(), EngineState(settings)

    def release(self) -> None:
        self.engine_state.residency.release_all()
        self.pool.clear_requests()
        self.pool.release_unrequested()


@dataclass(eq=False)
class AuditSession:
    """The texts are tokenized once, built-in attacks are prepared once, and each reference is scored once.

    A saved LoRA's base is loaded and hashed once. A target may also be a loaded network or a `Model`. The references
    and the models' files must not change between audits. Call `close` at the end, or use `contextlib.closing`.
    """

    texts: Texts
    references: Sequence[Any]
    specs: Sequence[Spec]
    settings: AuditSettings
    """Its `query_cache` serves all targets. If it is None, a temporary directory does."""
    command: str = ""
    config: dict[str, Any] | None = None
    shared_models: SharedModels | None = None
    """Pass one object to several sessions, so that they load each model once."""
    corpora: dict[tuple[Encoder, TokenizationPlan], dict[int, Corpus]] = field(default_factory=dict, init=False)
    preparations: Preparations = field(default_factory=dict, init=False)
    _cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack, init=False)

    @cached_property
    def models(self) -> SharedModels:
        return self.shared_models or SharedModels(self.settings)

    @cached_property
    def split(self) -> RecognizedSplit | None:
        return recognize_split(self.texts)

    @cached_property
    def cache_directory(self) -> Path:
        directory = self.settings.query_cache or self._cleanup.enter_context(tempfile.TemporaryDirectory())
        return Path(directory).expanduser()

    def audit(
        self,
        target: Any,
        output_directory: Path | None = None,
        *,
        identity: RunIdentity | None = None,
        sibling: Run | None = None,
    ) -> Run:
        """Return the run, without enforcing its gates. `identity.seed` replaces `settings.random_seed`.

        `sibling` is the run of a later checkpoint of the same training, whose inferred rendering and quantisation are
        adopted. An earlier checkpoint is no substitute, since it shows less of how training saw the texts.
        """
        self.models.pool.clear_requests()
        audit = self.create_audit(target, identity, sibling)
        self.models.pool.release_unrequested()
        return audit.run(output_directory)

    def create_audit(self, target: Any, identity: RunIdentity | None = None, sibling: Run | None = None) -> Audit:
        settings = self.settings if identity is None else replace(self.settings, random_seed=identity.seed)
        model_set = ModelSet(target, self.references, self.specs, settings, self.models.pool)
        if not all(isinstance(source, str | Path) for source in self.references):
            # Keep the wrapper of a loaded reference, which has its hash.
            self.references = [
                source if isinstance(source, str | Path) else model
                for source, model in zip(self.references, model_set.references, strict=True)
            ]
        if sibling is not None and model_set.has_unknown_quantization:
            model_set = model_set.with_quantization(sibling.target.get("quantization") or "none")
        config = self.config and self.config | {
            "base_model": model_set.target.name,
            "random_seed": settings.random_seed,
        }
        sibling_plan = sibling.data.get("tokenization") if sibling else None
        return _SessionAudit(
            model_set, self.texts, settings, self.command, config, identity, sibling_plan, session=self
        )

    def release_models(self) -> None:
        """Free the memory of the weights that the session loaded. The next audit loads them again."""
        self.models.release()

    def close(self) -> None:
        self.release_models()
        self._cleanup.close()


@dataclass(kw_only=True)
class _SessionAudit(Audit):
    session: AuditSession

    @cached_property
    def _split(self) -> RecognizedSplit | None:
        return self.session.split

    @contextlib.contextmanager
    def _open_executor(self, output_directory: Path | None) -> Iterator[QueryExecutor]:
        with self.session.models.engine_state.open_executor(self.settings, self.session.cache_directory) as executor:
            yield executor

    def _create_corpus(self, tokenization_plan: TokenizationPlan) -> Corpus:
        seed = self.settings.random_seed
        corpus_by_seed = self.session.corpora.setdefault((self.model_set.target.encoder, tokenization_plan), {})
        if seed not in corpus_by_seed:
            # The sample of --max_texts depends on the seed.
            other = next(iter(corpus_by_seed.values()), None) if self.texts is self.session.texts else None
            corpus_by_seed[seed] = other.reseed(seed) if other else super()._create_corpus(tokenization_plan)
        return corpus_by_seed[seed]

    def _prepare_scorer(self, binding: AttackBinding, corpus: Corpus) -> Scorer:
        return Scorer(binding, corpus, self.config, self.session.preparations)
