"""The held-out loss and the identity of a run."""

import itertools
import json

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from support.model_factory import open_model

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.metrics.means import estimate_weighted_mean
from mimir_dlm_plugin.results.identity import derive_identity
from mimir_dlm_plugin.runs.held_out_loss import ObjectiveLoss


def test_causal_loss_equals_that_of_transformers_and_needs_no_pass(causal_fixture):
    run = causal_fixture.audit("ref")
    assert run.passes_run == 48 * 2
    for key, directory in (("target", causal_fixture.target), ("base", causal_fixture.reference)):
        network, encoder = transformers.AutoModelForCausalLM.from_pretrained(directory), open_model(directory).encoder
        totals = np.zeros(2)
        for text in causal_fixture.nonmembers:
            tokens = torch.tensor([[*encoder.traits.lead, *encoder.encode(Passage(text), 0).tokens]]).long()
            with torch.no_grad():
                totals += np.array([network(tokens, labels=tokens).loss.item(), 1]) * (tokens.shape[1] - 1)
        assert run.summary().held_out_loss[key].value == pytest.approx(totals[0] / totals[1], abs=1e-4)


def test_masked_loss_is_unbiased_for_the_elbo(masked_fixture):
    encoder, token_count = open_model(masked_fixture.target).encoder, 4

    def compute_log_probs(mask):
        return -np.array([(1 + position) * len(mask) ** 2 for position in mask], dtype=float)

    def estimate_loss(seed):
        steps = ObjectiveLoss().measure(encoder.encode(Passage("w1 w2 w3 w4"), seed))
        with pytest.raises(StopIteration) as stop:
            steps.send([compute_log_probs(query.masked) for query in next(steps)])
        return stop.value.value

    # LLaDA's objective: each token is masked with probability t, and has the weight 1 / t.
    rates = (np.arange(10_000) + 0.5) / 10_000
    expected = sum(
        -compute_log_probs(mask).sum() * np.mean(rates ** (size - 1) * (1 - rates) ** (token_count - size))
        for size in range(1, token_count + 1)
        for mask in itertools.combinations(range(token_count), size)
    )
    assert np.mean(list(map(estimate_loss, range(1000)))) == pytest.approx(expected / token_count, rel=0.02)


def test_loss_and_identity_are_stored_and_printed(masked_fixture, tmp_path, run_cli):
    output = run_cli("run", *masked_fixture.build_arguments(tmp_path), "--attack", "ref", "--random_seed", 3)
    run = dlm.load_run(tmp_path)
    assert run.identity == ("tuned", None, "masked", 3)
    assert [loss is None for loss in run.held_out_loss["base"]] == [True] * 24 + [False] * 24
    loss = run.summary().held_out_loss["target"]
    assert f"target {loss.value:.3f} [{loss.low:.3f}, {loss.high:.3f}]" in " ".join(output.split())
    as_target = masked_fixture.audit("loss", base_model=masked_fixture.reference, random_seed=3)
    assert as_target.held_out_loss["target"] == pytest.approx(run.held_out_loss["base"], abs=1e-4)
    content = json.loads((tmp_path / "run.json").read_text())
    del content["identity"], content["held_out_loss"]
    (tmp_path / "run.json").write_text(json.dumps(content))
    assert dlm.load_run(tmp_path).get_identity() == run.identity
    assert dlm.add(tmp_path, "zlib").passes_run == 0


def test_weighted_mean_with_equal_weights_is_the_t_test():
    values = np.random.default_rng(0).normal(0.3, size=20)
    estimate, p_value = estimate_weighted_mean(values, np.full(20, 7))
    expected = stats.ttest_1samp(values, 0)
    assert (*estimate[1:], p_value) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


@pytest.mark.parametrize(
    ("location", "revision", "member_file", "expected"),
    [
        ("/runs/lora/checkpoint-500", None, "/data/wiki/members.jsonl", ("lora", 500, "wiki")),
        ("EleutherAI/pythia-70m", "step3000", "/data/arxiv_members.csv.gz", ("pythia-70m", 3000, "arxiv")),
        ("org/model", "v2", "/data/remembered.txt", ("model@v2", None, "remembered")),
    ],
)
def test_identity_is_derived_from_names(location, revision, member_file, expected):
    target, source = {"location": location, "revision": revision}, {"files": {"member": member_file}}
    assert derive_identity(target, source, 1) == (*expected, 1)
