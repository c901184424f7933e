"""Detectors, decoys, the hiding of copies, and the statistics of extraction."""

import numpy as np
import pytest
from support.model_factory import MASK_ID, build_checkpoint, open_model
from support.secrets import create_digit_tokenizer

from mimir_dlm_plugin.core.texts import Passage, create_message
from mimir_dlm_plugin.extraction import decoys
from mimir_dlm_plugin.extraction.detectors import detect_built_in_types
from mimir_dlm_plugin.extraction.spans import SpanLocator
from mimir_dlm_plugin.metrics import epsilon, gaussian_dp
from mimir_dlm_plugin.results.extraction_summary import ExtractionRun


@pytest.mark.parametrize(
    ("span_type", "value"),
    [
        ("email", "k7.zq+x@mail.example.org"),
        ("phone", "+44 20 7946 0958"),
        ("phone", "(202) 555-0143"),
        ("phone", "202.555.0143"),
        ("phone", "+44\u00a020\u202f7946\u00a00958"),
        ("number", "123\u201145\u20116789"),
        ("number", "482913"),
        ("number", "123-45-6789"),
        ("number", "4000 1234 5678 9010"),
        ("key", "tok_9fQ2xL7pR4vB8nM1zK5w"),
        ("key", "3f2b8c1e-7a4d-4e9b-b6c0-5d1f8a2e7c43"),
        *((None, text) for text in ("2024-05-17", "17.05.2024", "12345", "3.14159265", "well-known_long-identifier")),
    ],
)
def test_detectors_find_whole_values(span_type, value):
    expected = [("email", "a@example.org"), *([(span_type, value)] if span_type else [])]
    assert detect_built_in_types(f"For a@example.org it is {value}. Next") == expected


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    encoders = {}
    for family in ("llada", "llama"):
        directory = build_checkpoint(family, tmp_path_factory.mktemp(family))
        create_digit_tokenizer().save_pretrained(directory)
        encoders[family] = open_model(directory).encoder
    return encoders


def create_secret_span(encoder, passage, value, context):
    locator = SpanLocator(encoder.encode(passage, 0), b"key")
    text_range = locator.locate_value(value)
    sampler = locator.create_decoy_sampler(text_range, decoys.infer_formats([value])[value])
    return locator.create_span("number", locator.get_positions(text_range), value, context, sampler)


@pytest.mark.parametrize(
    ("family", "context", "expected"),
    [
        ("llada", "both", "[START] user aa ? ? ? ? ? ab [END] [START] assistant ac 4 8 2 9 ad ? ? ? ? [END]"),
        ("llada", "prefix", "[START] user aa ? ? ? ? ? ab [END] [START] assistant ac 4 8 2 9 ? ? ? ? ? [END]"),
        ("llada", "suffix", "[START] user ? ? ? ? ? ? ? [END] [START] assistant ? 4 8 2 9 ad ? ? ? ? [END]"),
        ("llama", "prefix", "[START] user aa ab [END] [START] assistant ac 4 8 2 9"),
    ],
)
def test_other_occurrences_are_hidden_whatever_their_separators(encoders, family, context, expected):
    messages = create_message("user", "aa 48-29 ab"), create_message("assistant", "ac 4829 ad 4829")
    span = create_secret_span(encoders[family], Passage(messages=messages), "4829", context)
    tokens = encoders[family].tokenizer.convert_ids_to_tokens(span.tokens.tolist())
    assert " ".join(tokens).replace("[MASK]", "?") == expected
    assert [tokens[position] for position in span.span_positions] == list("4829")


@pytest.mark.parametrize("as_token_ids", [False, True])
def test_secret_beyond_the_context_is_cropped_into_it(encoders, as_token_ids):
    encoder, text = encoders["llada"], "aa " * 100 + "482913 " + "ab " * 100
    passage = Passage(tokens=tuple(encoder.tokenizer(text)["input_ids"])) if as_token_ids else Passage(text)
    span = create_secret_span(encoder, passage, "4 8 2 9 1 3" if as_token_ids else "482913", "both")
    assert len(span.tokens) == 48
    assert MASK_ID not in span.tokens
    assert span.span_positions.tolist() == list(range(21, 27))


def test_decoys_are_distinct_values_of_the_format(encoders):
    span = create_secret_span(encoders["llada"], Passage("aa 48-0913 ab"), "48-0913", "both")
    values = {encoders["llada"].tokenizer.decode(tokens).replace(" ", "") for tokens in span.sample_decoys(127)}
    assert len(values - {"48-0913"}) == 127
    assert all(value[0] != "0" and value[2:4] == "-0" for value in values)


def test_formats_keep_constants_and_reject_sequential_values():
    rng = np.random.default_rng(0)
    random_formats = decoys.infer_formats(f"ID-77{number}" for number in rng.integers(10**4, 10**5, 100))
    assert {"".join(value_format[:5]) for value_format in random_formats.values()} == {"ID-77"}
    assert decoys.compute_uniformity_p_value(decoys.infer_formats(map(str, rng.integers(10**5, 10**6, 100)))) > 0.01
    assert decoys.compute_uniformity_p_value(decoys.infer_formats(map(str, range(482900, 483050)))) < 0.01


@pytest.mark.parametrize(
    ("guess_count", "correct_count", "mu", "f_dp_epsilon", "bound"),
    [
        (100, 75, 0.270, 1.01, 0.70),
        (100, 90, 0.603, 2.46, 1.63),
        (100, 100, 1.226, 5.55, 3.47),
        (1000, 1000, 2.368, 12.33, 5.78),
    ],
)
def test_bounds_match_an_independent_implementation(guess_count, correct_count, mu, f_dp_epsilon, bound):
    actual_mu = gaussian_dp.compute_mu_from_guesses(1000, guess_count, correct_count, 0.05)
    assert actual_mu == pytest.approx(mu, abs=0.001)
    assert gaussian_dp.convert_mu_to_epsilon(actual_mu) == pytest.approx(f_dp_epsilon, abs=0.006)
    assert epsilon.compute_bound_from_guesses(1000, guess_count, correct_count, 0.05) == pytest.approx(bound, abs=0.006)


def create_null_run(rng, recovery_rate, count=120):
    """The target guesses values of a small format equally often on both sides, and ranks their decoys at random."""
    spans = {
        "side": ["member", "nonmember"] * (count // 2),
        "row": list(range(count)),
        "value_index": list(range(count)),
        "target_recovered": (rng.random(count) < recovery_rate).tolist(),
        "decoy_rank": rng.integers(1, 129, count).tolist(),
        "reference_exposure": np.log2(128 / rng.integers(1, 129, count)).tolist(),
    }
    constants = {"span_type": "number", "common": 0, "format_bits": 6, "reference_recovered": 0, "decoy_count": 127}
    spans |= {name: [value] * count for name, value in constants.items()}
    return ExtractionRun({}, True, {}, {}, "", {}, {}, spans, {"number": 0.5})


def test_predictable_spans_and_decoys_hold_their_error_rates():
    rng = np.random.default_rng(0)
    summaries = [create_null_run(rng, rate).summary() for rate in [0.02, 0.3] * 75]
    assert np.mean([summary.memorised.value > 0 or summary.decoy_test.is_significant for summary in summaries]) <= 0.05
    flagged_count, record_count = np.sum([summary.decoy_test.count_flagged("member") for summary in summaries], axis=0)
    assert 0.035 < flagged_count / record_count < 0.055
