"""Stored sweeps made of synthetic scores."""

import itertools
import zlib

import numpy as np
from scipy import stats

from mimir_dlm_plugin.results.identity import RunIdentity
from mimir_dlm_plugin.results.schema import Result
from support.scores import create_summary

# For each attack: the fraction of the run's leakage that it detects, its access and its passes per text.
ATTACKS = {
    "update": (1.0, "weights", {"target": 32}),
    "sama": (0.6, "logits", {"target": 16, "reference": 16}),
    "min_k++": (0.3, "logits", {"target": 4}),
}


def create_run(identity, auc, loss, *, gate=None, size=300):
    """Return a run whose strongest attack has an expected AUC of `auc`. Checkpoints share most of their noise."""
    shared_rng = np.random.default_rng(zlib.crc32(repr(identity[2:]).encode()))
    rng = np.random.default_rng(zlib.crc32(repr(identity).encode()))
    shift = np.repeat([np.sqrt(2) * stats.norm.ppf(auc), 0], size)
    attacks = {
        key: Result(
            key,
            (0.96 * shared_rng.normal(size=2 * size) + 0.28 * rng.normal(size=2 * size) + fraction * shift).tolist(),
            reference="base",
            access=access,
            forward_passes={role: count * 2 * size for role, count in passes.items()},
        )
        for key, (fraction, access, passes) in ATTACKS.items()
    }
    run = create_summary(size, fail_above=gate, **attacks).run
    run.identity = identity = RunIdentity(*identity)
    run.settings |= {"random_seed": identity.seed, "max_length": None}
    run.texts["sha256"] = [f"{row:064x}" for row in run.texts["row"]]
    location = f"/models/{identity.model}/checkpoint-{identity.step}"
    run.target = {"name": location, "location": location, "revision": None, "fingerprint": repr(identity[:2])}
    run.references["base"] |= {"name": "base", "location": None, "revision": None}
    run.data |= {"fingerprint": identity.source, "tokens": identity.source, "source": {}}
    losses = loss + shared_rng.normal(0, 0.3, size) + rng.normal(0, 0.05, size)
    run.held_out_loss = {"target": [None] * size + losses.tolist(), "base": [None] * size + [4.0] * size}
    return run


def write_sweep(directory, *, models=("lora",), steps=(100, 200, 300), sources=("wiki",), seeds=(0,), **run_options):
    """Write runs whose AUC rises from 0.5 to 0.8 over the steps, while the held-out loss falls."""
    for index, identity in enumerate(itertools.product(models, steps, sources, seeds)):
        model, step, source, _ = identity
        progress = steps.index(step) / max(len(steps) - 1, 1) / (1 + models.index(model))
        loss = 2 + 0.4 * sources.index(source) + (1.1 - progress) ** 2
        create_run(identity, 0.5 + 0.3 * progress**2, loss, **run_options).write(directory / f"runs/{index:02}")
    return directory
