"""Each attack's formula, on query results that are small enough for a closed-form expected score."""

import json
import math
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.model_factory import MASK_ID, build_checkpoint, create_network, create_sentences, create_tokenizer
from support.oracle import run_attack

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.attacks.ez import Missed
from mimir_dlm_plugin.attacks.informia import InformationGain
from mimir_dlm_plugin.attacks.min_k_plus_plus import Standardised
from mimir_dlm_plugin.attacks.rarity import GapWithImprint
from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.probes import compute_subset_vote, sample_partition_masks
from mimir_dlm_plugin.readouts import Entropy, TopTokens
from mimir_dlm_plugin.runs.specs import parse_spec
from mimir_dlm_plugin.tokenization.encoder import Encoder

ENCODER = Encoder(create_tokenizer(), Traits(512, MASK_ID))
TEXT = "w0 w1 w2 w3 w4"
TARGET_LOG_PROBS = np.array([-1.0, -2.0, -3.0, -4.0, -5.0])
REFERENCE_LOG_PROBS = np.array([-3.0, -1.5, -6.0, -3.0, -5.25])
GAPS = [2, -0.5, 3, -1, 0.25]


def create_document(text=TEXT, **changes):
    encoders = dict.fromkeys(("target", "reference", "filler"), ENCODER)
    return replace(ENCODER.encode(Passage(text), 0), encoders=encoders, **changes)


def get_log_probs(query):
    return (TARGET_LOG_PROBS if query.role == "target" else REFERENCE_LOG_PROBS)[query.read]


def compute_score(spec, execute_query=get_log_probs, document=None, query_log=None, **prepared_fields):
    """Return the attack's score for `document`. Each query is appended to `query_log`."""

    def log_and_execute(query):
        if query_log is not None:
            query_log.append(query)
        return execute_query(query)

    attack = replace(parse_spec(spec).attack, **prepared_fields)
    return run_attack(attack.measure(document or create_document()), log_and_execute)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("loss", -3),
        ("loss:masks=2,repeats=3", -3),
        ("ref", 0.75),
        ("ref:ratio=true", 3.75 / 3),
        ("zlib", -3 / len(zlib.compress(TEXT.encode()))),
        ("min_k:k=0.4", -4.5),
        ("min_k:k=0.1", -5),
        ("wbc", (3 / 4 + 3 / 3 + 2 / 2) / 3),
        ("ht:min_tokens=3", 2 / 3),
        ("jump:mask_frac=0.4", (1 + 0.25) / 2),
        ("sama:density=1,steps=2", 1),
        ("sama:density=1,steps=2,vote=false", 0.75),
        ("sama:density=1,steps=2,reference=false", -3),
    ],
)
def test_score_equals_closed_form(spec, expected):
    assert compute_score(spec) == pytest.approx(expected)


def test_min_k_plus_plus_averages_the_lowest_standardised_log_probs():
    def execute_query(query):
        return (
            np.array([0.5, -2.0, 1.0, -1.0, 0.0])[query.read]
            if query.readout == Standardised()
            else get_log_probs(query)
        )

    assert compute_score("min_k++:k=0.4", execute_query) == pytest.approx(-1.5)
    assert compute_score("min_k:k=0.4", execute_query) == pytest.approx(-4.5)


def test_ez_equals_closed_form():
    def create_executor(is_missed):
        return lambda query: np.array(is_missed)[query.read] if query.readout == Missed() else get_log_probs(query)

    assert compute_score("ez", create_executor([1, 1, 0, 1, 0])) == pytest.approx(2 / 3.5)
    assert compute_score("ez", create_executor([0] * 5)) == 1


def test_qskew_equals_closed_form():
    # With a wide bandwidth the weights are uniform, and the score is (mean - median) / standard deviation.
    assert compute_score("qskew:bandwidth=1000") == pytest.approx((0.75 - 0.25) / np.std(GAPS), rel=1e-4)
    # With a narrow bandwidth only the second lowest and second highest gaps have weight.
    assert compute_score("qskew:rounds=1,quantile=0.3,bandwidth=0.02") == pytest.approx(
        ((2 - 0.5) / 2 - 0.25) / np.std(GAPS)
    )


def test_recall_and_con_recall_equal_closed_form():
    def execute_query(query):
        assert set(query.read) == set(query.masked) <= set(range(5))
        return TARGET_LOG_PROBS[query.read] * (query.prefix[0] if len(query.prefix) else 1)

    assert compute_score("recall", execute_query, prefix=np.array([3])) == pytest.approx(3)
    assert compute_score(
        "con_recall:gamma=0.5", execute_query, prefixes=(np.array([3]), np.array([2]))
    ) == pytest.approx(2)


def test_secmi_and_pia_equal_closed_form():
    document = create_document(" ".join(["w1"] * 10))
    # Masks of 1 and 8 tokens, with weights 1 and 1/2.
    assert compute_score(
        "secmi:steps=2", lambda query: np.full(len(query.read), -len(query.masked)), document
    ) == pytest.approx(-5 / 1.5)
    assert compute_score(
        "pia", lambda query: np.full(len(query.read), -len(query.masked) - 0.5), document
    ) == pytest.approx(-3)


def test_lowercase_and_neighbourhood_equal_closed_form():
    def execute_query(query):
        return np.full(len(query.read), -float(query.tokens[0]))

    assert compute_score("lowercase", execute_query, create_document("W1 w2")) == 3 - 253
    assert (
        compute_score("ne:filler=none", execute_query, create_document(neighbours=("w1 w1", "w5 w1")))
        == (3 + 7) / 2 - 2
    )


def test_generated_neighbours_replace_one_token_with_a_different_non_special_token():
    def execute_query(query):
        if isinstance(query.readout, TopTokens):
            return [[MASK_ID, query.tokens[position], 30] for position in query.read]
        return np.full(len(query.read), -1.0 - np.sum(query.tokens == 30))

    query_log = []
    assert compute_score("ne:count=3", execute_query, query_log=query_log) == 1
    assert not any(MASK_ID in query.tokens for query in query_log)


def test_dc_pdd_equals_closed_form_with_and_without_its_cap():
    class StubSetup:
        pool = (create_document(),)

        def read(self, file):
            return [create_document("w0 w0 w0")]

    def compute_dc_pdd(cap):
        attack = parse_spec(f"dc_pdd:frequencies=any,cap={cap}").attack.prepare(StubSetup())
        return run_attack(attack.measure(create_document("w0 w1 w0")), get_log_probs)

    # With add-one smoothing over 256 tokens, w0 has frequency 4/259 and w1 has 1/259. Only w0's term exceeds 1.
    w0_term, w1_term = math.exp(-1) * math.log(259 / 4), math.exp(-2) * math.log(259)
    assert compute_dc_pdd(cap=10) == pytest.approx((w0_term + w1_term) / 2)
    assert compute_dc_pdd(cap=1) == pytest.approx((1 + w1_term) / 2)


def test_bow_features_are_normalised_tf_idf_and_their_names_contain_no_text():
    class StubSetup:
        pool = (create_document("w10 w11"), create_document("w10 w12"))

    features = run_attack(parse_spec("bow").attack.prepare(StubSetup()).measure(create_document("w10 w11")), None)
    rare_word_idf = 1 + math.log(3 / 2)
    np.testing.assert_allclose(list(features.values()), np.array([1, rare_word_idf, 0]) / math.hypot(1, rare_word_idf))
    assert not any("w10" in name.split("/") for name in features)


def test_its_masks_follow_the_schedule_and_never_contain_linked_tokens():
    attack, links = parse_spec("its:candidates=1,steps=8").attack, np.kron(np.eye(6), np.ones((2, 2)))
    masks = attack.select_masks(links, np.random.default_rng(0))
    assert [len(mask) for mask in masks] == [round(12 * (0.05 + 0.05 * step)) for step in range(1, 9)]
    assert all(len(set(mask // 2)) == len(mask) for mask in masks)
    assert np.ptp(np.bincount(np.concatenate(masks), minlength=12)) <= 1


def test_rarity_equals_closed_form():
    frequencies = np.full(256, 81.0)
    frequencies[[2, 4]] = 1, 16
    document, query_log = create_document("w0 w1 w2 w3"), []
    # The rarest half is the first token and the third, with weights 1 and 16 ** -0.75.
    score = compute_score(
        "rarity:imprint=false", document=document, query_log=query_log, smoothed_document_frequency=frequencies
    )
    assert score == pytest.approx((math.tanh(2) + math.tanh(3) / 8) / (9 / 8) + 1.5 * (1 - math.tanh(2)))
    assert [query.masked.tolist() for query in query_log if query.role == "target"] == [[0], [2]]
    assert compute_score(
        "rarity", lambda query: [[0, 2]], document, smoothed_document_frequency=frequencies
    ) == pytest.approx(1.5)


@pytest.mark.parametrize("pass_count", [1, 3, 4, 9, 16])
def test_rarity_uses_one_distinct_mask_per_requested_pass(pass_count):
    query_log, document = [], create_document(" ".join(create_sentences(5, 0)))
    compute_score(
        f"rarity:passes={pass_count}",
        lambda query: np.zeros((len(query.read), 2)),
        document,
        query_log,
        smoothed_document_frequency=np.arange(1.0, 257),
    )
    assert len({query.masked.tobytes() for query in query_log}) == pass_count


def test_imprint_equals_the_standardised_least_squares_residual():
    torch.manual_seed(0)
    reference_head, hidden_states, tokens = torch.randn(2000, 8), torch.randn(2, 3, 8), torch.tensor([5, 6, 7])
    target_head = reference_head + 0.02 * torch.randn_like(reference_head)
    target_head[5] += 0.1 * hidden_states[0, 0]
    target, reference = (
        (hidden_states[0] @ target_head.T).log_softmax(-1),
        (hidden_states[1] @ reference_head.T).log_softmax(-1),
    )
    gaps, imprints = (
        GapWithImprint().with_heads([target_head], [reference_head]).compare(target.clone(), reference, tokens).T
    )
    basis, all_gaps = np.column_stack([reference_head, np.ones(2000)]), (target - reference).T.numpy()
    residuals = all_gaps - basis @ np.linalg.lstsq(basis, all_gaps)[0]
    np.testing.assert_allclose(imprints, residuals[tokens, range(3)] / residuals.std(0), atol=0.02)
    np.testing.assert_allclose(gaps, all_gaps[tokens, range(3)])
    assert imprints[0] > 5
    assert imprints[1:].abs().max() < 3
    rounded_head_readout = GapWithImprint().with_heads([reference_head.bfloat16()], [reference_head])
    assert not rounded_head_readout.compare(target, reference, tokens)[:, 1].any()


def test_imprint_is_accurate_for_an_ill_conditioned_head():
    torch.manual_seed(0)
    head = (torch.randn(4000, 128) / torch.arange(1, 129)) @ torch.linalg.qr(torch.randn(128, 128))[0]
    gaps, tokens = torch.randn(16, 128) @ head.T + 0.01 * torch.randn(16, 4000), torch.arange(16)
    basis = np.column_stack([head, np.ones(4000)])
    residuals = gaps.T.numpy() - basis @ np.linalg.lstsq(basis, gaps.T.numpy())[0]
    actual = GapWithImprint().with_heads([2 * head], [head]).compare(gaps, torch.zeros_like(gaps), tokens)
    np.testing.assert_allclose(actual[:, 1], residuals.diagonal() / residuals.std(0), atol=0.05)


def test_rarity_records_the_source_of_its_token_frequencies(masked_fixture):
    run = masked_fixture.audit(["rarity", f"rarity:frequencies={masked_fixture.member_file}"])
    from_pool, from_file = run.attacks.values()
    assert (from_pool.setup, from_file.setup["frequencies"]) == ({"frequencies": "audited texts"}, "file")
    assert from_file.setup["files"][0]["texts"] == 24
    assert from_pool.scores != from_file.scores


def test_readouts_equal_closed_form():
    target, reference, token = (
        torch.tensor([[0.5, 0.25, 0.25]]).log(),
        torch.tensor([[0.25, 0.25, 0.5]]).log(),
        torch.tensor([0]),
    )
    assert Entropy().read(target, token).item() == pytest.approx(1.5 * math.log(2))
    assert Standardised().read(target, token).item() == pytest.approx(1, abs=1e-5)
    assert [Missed().read(log_probs, token).item() for log_probs in (target, reference)] == [0, 1]
    assert InformationGain().compare(target, reference, token).item() == pytest.approx(1.25 * math.log(2))


def test_gradnorm_is_the_negated_mean_of_per_tensor_maximum_gradients(tmp_path):
    network, input_ids = create_network("gpt2"), torch.tensor([[2, 3, 4, 5, 6]])
    network(input_ids, labels=input_ids).loss.backward()
    expected = -np.mean([weight.grad.abs().max() for weight in network.parameters()])
    run = dlm.audit(build_checkpoint("gpt2", tmp_path), [TEXT], ["w9 w8"], attacks="gradnorm")
    assert run.scores("gradnorm")[0][0] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("length", [1, 2, 5, 33])
def test_partition_masks_cover_each_token_once_and_are_balanced(length):
    masks = sample_partition_masks(create_document(" ".join(["w1"] * length)), 4)
    assert sorted(np.concatenate(masks)) == list(range(length))
    assert np.ptp([len(mask) for mask in masks]) <= 1


def test_subset_vote_converges_to_the_fraction_of_positive_subsets():
    # Three of the ten pairs sum to zero or less.
    assert compute_subset_vote(np.array(GAPS), 2, 20_000, np.random.default_rng(0)) == pytest.approx(0.7, abs=0.01)


def test_sama_mask_schedule_and_step_weights_match_the_paper():
    query_log, document = [], create_document(" ".join(["w1"] * 100))
    score = compute_score(
        "sama",
        lambda query: np.full(len(query.read), (len(query.read) == 5) * (query.role == "target") - 0.0),
        document,
        query_log,
    )
    masks = [query.masked for query in query_log if query.role == "target"]
    assert [len(mask) for mask in masks] == list(range(5, 51, 3))
    assert not set(masks[-2]) <= set(masks[-1])
    assert all(np.array_equal(mask, query.masked) for mask, query in zip(masks, query_log[16:], strict=True))
    assert score == pytest.approx(1 / sum(1 / step for step in range(1, 17)))
    equal_weight_score = compute_score(
        "sama:weights=equal",
        lambda query: np.full(len(query.read), (len(query.read) == 5) * (query.role == "target")),
        document,
    )
    assert equal_weight_score == 1 / 16


def test_released_sama_variant_nests_its_masks_and_reads_each_token_once():
    query_log = []
    compute_score(
        "sama:variant=released,steps=4",
        lambda query: np.zeros(len(query.read)),
        create_document(" ".join(["w1"] * 100)),
        query_log,
    )
    assert [len(query.masked) for query in query_log[:4]] == [14, 23, 32, 41]
    assert sorted(np.concatenate([query.read for query in query_log[:4]])) == sorted(query_log[3].masked)


def test_released_sama_variant_matches_the_reference_implementation(shared_directory):
    directory, repeats = shared_directory / "goldens/sama", 24
    golden = json.loads((directory / "released_scores.json").read_text())
    attack = f"sama:variant=released,steps=4,subset_size=8,repeats={repeats}"
    files = directory / "members.jsonl", directory / "nonmembers.jsonl"
    run = dlm.audit(directory / "target", *files, ref_model=directory / "reference", attacks=attack, no_controls=True)
    mean, standard_deviation = (
        np.concatenate([golden["member"][key], golden["nonmember"][key]]) for key in ("mean", "std")
    )
    z_scores = (next(iter(run.attacks.values())).values - mean) / (
        standard_deviation * math.sqrt(1 / repeats + 1 / 100)
    )
    assert abs(z_scores.mean()) < 3 / math.sqrt(len(z_scores))
    assert 0.75 < z_scores.std() < 1.25
    assert np.abs(z_scores).max() < 4
