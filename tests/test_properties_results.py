"""Properties of run.json, result keys and verdicts, on generated inputs."""

import re
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats
from support.properties import limit_examples
from support.scores import create_result, create_summary

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.results.run import Run
from mimir_dlm_plugin.results.schema import Result
from mimir_dlm_plugin.runs.specs import parse_spec

# A path that is not valid UTF-8 has low surrogates.
STRINGS = st.text(st.characters(codec="utf-8") | st.just("\udcff"), max_size=6)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
JSON_OBJECTS = st.dictionaries(STRINGS, st.none() | st.booleans() | st.integers() | FLOATS | STRINGS, max_size=2)
SCORES = st.lists(st.none() | FLOATS, max_size=4)
RESULTS = st.builds(
    Result,
    STRINGS,
    SCORES,
    options=JSON_OBJECTS,
    reference=st.none() | STRINGS,
    forward_passes=st.none() | st.dictionaries(STRINGS, st.integers(0), max_size=2),
    window_scores=st.none() | st.dictionaries(STRINGS, SCORES, max_size=2),
    is_outdated=st.booleans(),
)
RUNS = st.builds(
    Run,
    *[JSON_OBJECTS] * 4,
    *[st.lists(JSON_OBJECTS, max_size=2)] * 2,
    st.lists(st.lists(st.integers(0), max_size=3), max_size=2),
    attacks=st.dictionaries(STRINGS, RESULTS, max_size=3),
    controls=st.dictionaries(STRINGS, RESULTS, max_size=2),
    notes=st.lists(STRINGS, max_size=2),
    passes_run=st.integers(0),
)


@limit_examples(40)
@given(RUNS)
def test_run_is_read_as_it_was_written(run):
    with tempfile.TemporaryDirectory() as directory:
        run.write(Path(directory))
        loaded = Run.read(Path(directory))
    assert loaded == run
    # Unlike equality, repr distinguishes 1, 1.0 and True, and depends on the order of the attacks.
    assert repr(asdict(loaded)) == repr(asdict(run))


@dataclass(frozen=True)
class OptionsAttack(dlm.Attack):
    name = "options"
    file: str = dlm.option("")
    model: str = dlm.option("")
    rate: float = dlm.option(0.5)

    def measure(self, doc):
        return self.rate


# These contain the key's own separators, path syntax, and values that differ only in what a filename cannot hold.
OPTION_FRAGMENTS = [
    "a",
    "b",
    "_",
    "-",
    ".",
    "..",
    "/",
    "\\",
    " ",
    "@",
    "\0",
    "\u4e2d",
    "_model-",
    "_rate-1.0",
    "x" * 300,
]
OPTION_STRINGS = st.lists(st.sampled_from(OPTION_FRAGMENTS), max_size=4).map("".join)
ATTACKS = st.builds(OptionsAttack, OPTION_STRINGS, OPTION_STRINGS, st.sampled_from([0.5, 1.0]) | FLOATS)


@limit_examples(50)
@given(st.sets(ATTACKS, min_size=2, max_size=12))
@example({OptionsAttack("a", "b"), OptionsAttack("a_model-b")})
@example({OptionsAttack("data/a", "b/b"), OptionsAttack("data/a_model-b/b"), OptionsAttack("other/a", "b/b")})
@example({OptionsAttack("a", "b_model-c"), OptionsAttack("a_model-b", "c")})
def test_distinct_options_give_distinct_keys_that_are_safe_filenames(attacks):
    keys = {parse_spec(attack).key for attack in attacks}
    assert len(keys) == len(attacks)
    for key in keys:
        # "@" introduces a scope or a window. 128 leaves space for those, a reference and a suffix in 255 bytes.
        assert re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,127}", key)


@st.composite
def draw_scores(draw):
    """Return the number of candidates and an (attacks, texts) array with ties, a shift or an outlier."""
    candidate_count, nonmember_count = draw(st.sampled_from([(3, 30), (40, 25), (300, 400)]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    scores = rng.normal(size=(draw(st.integers(1, 3)), candidate_count + nonmember_count))
    scores[0, :candidate_count] += draw(st.sampled_from([0, 0, 0.2, 1, -1]))
    scores[0, 0] += draw(st.sampled_from([0, 0, 20]))
    return candidate_count, scores.round(draw(st.integers(0, 3)))


def summarize_scores(candidate_count, scores, side="member"):
    attacks = {f"attack{index}": create_result(row, []) for index, row in enumerate(scores)}
    return create_summary(candidate_count, side=side, **attacks)


def assert_same_rank_statistics(actual, expected):
    for key, metrics in expected.attacks.items():
        assert actual.attacks[key].auc == pytest.approx(metrics.auc)
        assert actual.attacks[key].tpr == metrics.tpr
    assert {metrics.key for metrics in actual.significant_attacks} == {
        metrics.key for metrics in expected.significant_attacks
    }


@limit_examples(30)
@given(draw_scores(), st.sampled_from(["member", "unknown"]), st.integers(0, 2**32))
def test_verdict_does_not_depend_on_the_order_of_the_texts(sample, side, seed):
    (candidate_count, scores), rng = sample, np.random.default_rng(seed)
    candidate_order = rng.permutation(candidate_count)
    order = [*candidate_order, *rng.permutation(range(candidate_count, scores.shape[1]))]
    expected, actual = (summarize_scores(candidate_count, values, side) for values in (scores, scores[:, order]))
    assert actual.verdict.kind == expected.verdict.kind
    assert sorted(candidate_order[actual.outliers]) == expected.outliers
    assert_same_rank_statistics(actual, expected)


@limit_examples(30)
@given(draw_scores(), st.sampled_from([np.exp, np.arctan, np.cbrt, stats.rankdata, lambda values: 7 * values - 100]))
def test_verdict_depends_only_on_ranks_unless_there_are_outliers(sample, transform):
    """The outlier test uses magnitudes by design. It can make a verdict inconclusive, but never makes it a leak."""
    candidate_count, scores = sample
    expected, actual = (summarize_scores(candidate_count, values) for values in (scores, list(map(transform, scores))))
    assert_same_rank_statistics(actual, expected)
    assert (actual.verdict.kind == "leak") == (expected.verdict.kind == "leak")
    assert actual.verdict.kind == expected.verdict.kind or bool(actual.outliers) != bool(expected.outliers)


@limit_examples(2)
@given(st.integers(2, 4), st.integers(10, 60), st.integers(10, 60), st.floats(0, 2), st.integers(0, 2**32))
@example(10, 50, 50, 0, 0)
def test_null_rate_of_leak_holds_for_any_number_of_attacks(
    attack_count, member_count, nonmember_count, shared_noise_scale, seed
):
    rng, trial_count, text_count = np.random.default_rng(seed), 50, member_count + nonmember_count
    samples = rng.normal(size=(trial_count, attack_count, text_count))
    samples += shared_noise_scale * rng.normal(size=(trial_count, 1, text_count))
    kinds = [summarize_scores(member_count, scores).verdict.kind for scores in samples]
    assert kinds.count("leak") <= stats.binom.isf(1e-3, trial_count, 0.05)
