"""Infers whether a LoRA was trained on a quantised base, which its files do not record.

Rounding a base raises the loss, unless the LoRA has learned to depend on that rounding. The gain over the base is no
evidence, since any LoRA gains more on a worse base. The sample is drawn without labels.
"""

import logging
from dataclasses import replace

import numpy as np

from mimir_dlm_plugin.checkpoint_io.dequantization import is_bitsandbytes_installed
from mimir_dlm_plugin.core.query import TARGET
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.engine.sharding import open_executor
from mimir_dlm_plugin.runs.loss_comparison import compute_z_score, measure_losses
from mimir_dlm_plugin.runs.model_set import ModelSet
from mimir_dlm_plugin.settings import EngineSettings
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.utils.distributed import get_distributed_context

log = logging.getLogger("mimir_dlm")
# The setting of the QLoRA paper and of most trainers, and transformers' default. Double quantisation and int8 change
# the weights too little to matter.
_CANDIDATES = ("nf4_double", "fp4")
_SAMPLE_SIZE, _MIN_Z_SCORE = 48, 2.0
_CHOICE_DIGEST = b"quantization"


def infer_quantization(
    model_set: ModelSet, corpus: Corpus, settings: EngineSettings, executor: QueryExecutor
) -> ModelSet:
    """Return `model_set` itself, or one with a rounded base if the LoRA fits that better."""
    if not model_set.has_unknown_quantization:
        return model_set
    if not is_bitsandbytes_installed():
        log.warning(
            "bitsandbytes is not installed, so the LoRA is audited on an unquantised base. If it is a QLoRA, "
            "run `pip install 'mimir-dlm-plugin[qlora]'`; otherwise --quantization none hides this warning."
        )
        return model_set
    quantization = select_quantization(model_set, corpus, settings, executor)
    if quantization == "none":
        return model_set
    log.info("The LoRA fits a base with --quantization %s best, so that base is used.", quantization)
    executor.release()
    return model_set.with_quantization(quantization)


def select_quantization(model_set: ModelSet, corpus: Corpus, settings: EngineSettings, executor: QueryExecutor) -> str:
    """Return a value of --quantization. The choice is cached, so that a resumed run does not load the candidates."""
    cache, target, context = executor.cache, model_set.target, get_distributed_context()
    quantization = None
    if cache is not None and not cache.is_empty and cache.has_model(target.fingerprint):
        # Results with no choice beside them come from a run on the unrounded base, which this run continues.
        stored_choice = cache.get(target.fingerprint, [_CHOICE_DIGEST]).get(_CHOICE_DIGEST)
        quantization = "none" if stored_choice is None else stored_choice.tobytes().decode()
    # Caches and rounding differ between machines, and every process must load the same weights.
    if quantization := context.gather(quantization)[0]:
        return quantization
    quantization = context.gather(_compare_candidates(model_set, corpus, settings, executor))[0]
    if cache is not None:
        cache.put(target.fingerprint, {_CHOICE_DIGEST: np.frombuffer(quantization.encode(), np.uint8)})
    return quantization


def _compare_candidates(model_set: ModelSet, corpus: Corpus, settings: EngineSettings, executor: QueryExecutor) -> str:
    """Return the candidate with the lowest loss of the target, or "none" if it does not beat the unrounded base."""
    documents_by_seed = {document.seed: document for document in corpus.documents}
    sample = [documents_by_seed[seed] for seed in sorted(documents_by_seed)[:_SAMPLE_SIZE]]
    log.info("Testing whether the LoRA was trained on a quantised base; --quantization skips this.")
    # In a session, the models of the previous audit may still be loaded.
    executor.release()
    losses = {}
    for candidate in _CANDIDATES:
        # Without a cache the weights need no hash, and they are released before the next candidate loads.
        with open_executor(replace(settings, query_cache=None, no_model_check=True), None) as probe_executor:
            candidate_set = model_set.with_quantization(candidate).copy_with_name_fingerprints()
            losses[candidate] = measure_losses(sample, {TARGET: candidate_set.target}, probe_executor).target
    best = min(losses, key=lambda candidate: losses[candidate].mean())
    # Measured last, so that the model stays loaded if it is selected.
    margins = measure_losses(sample, {TARGET: model_set.target}, executor).target - losses[best]
    return best if compute_z_score(margins) > _MIN_Z_SCORE else "none"
