"""Properties of windowing, packed attention, query digests, the query cache and `together`, on generated inputs."""

import functools
import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from support.model_factory import (
    CAUSAL_CONFIGS,
    build_checkpoint,
    create_network,
    get_stock_model_type,
    open_model,
)
from support.oracle import FullDistribution, compute_log_probs, execute_queries
from support.properties import limit_examples

from mimir_dlm_plugin import Query
from mimir_dlm_plugin.core.traits import Traits
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.engine.cache import QueryCache
from mimir_dlm_plugin.engine.windowing import build_windows
from mimir_dlm_plugin.probes import together
from mimir_dlm_plugin.readouts import Entropy, LogProb, TopTokens

# The ranges of ids are disjoint, so an id identifies its position and its role.
MASK_ID, START_ID, PADDING_ID, FIRST_PREFIX_ID, FIRST_TEXT_ID = 0, 1, 2, 100, 1000


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return functools.cache(lambda family: open_model(build_checkpoint(family, directory / family)))


@st.composite
def draw_traits(draw):
    lead, context = draw(st.sampled_from([(), (3,), (3, 4)])), draw(st.integers(6, 40))
    if draw(st.booleans()):
        return Traits(context, None, shifted=True, lead=lead, start_id=START_ID)
    block_size = draw(st.sampled_from([0, 0, 1, 3, 4]))
    padding_id = draw(st.sampled_from([None, PADDING_ID])) if block_size else None
    return Traits(
        # A model that requires complete blocks has a context of complete blocks.
        context if padding_id is None else context + -context % block_size,
        MASK_ID,
        shifted=draw(st.booleans()),
        block_size=block_size,
        lead=lead,
        tail=draw(st.sampled_from([(), (5,), (5, 6)])),
        start_id=START_ID,
        block_padding_id=padding_id,
    )


def draw_positions(data, length, min_size=0):
    """Return distinct positions in any order."""
    return data.draw(st.permutations(range(length)))[: data.draw(st.integers(min_size, length))]


@limit_examples(200)
@given(draw_traits(), st.integers(1, 90), st.just(0) | st.integers(1, 50), st.booleans(), st.data())
def test_windows_fit_the_context_and_read_each_position_once(traits, length, prefix_length, is_framed, data):
    tokens, prefix = FIRST_TEXT_ID + np.arange(length), FIRST_PREFIX_ID + np.arange(prefix_length)
    masked = [] if traits.causal else draw_positions(data, length)
    query = Query(tokens, masked, draw_positions(data, length), prefix=prefix, is_framed=is_framed)
    input_ids = np.where(np.isin(np.arange(length), masked), MASK_ID, tokens)
    windows = build_windows(query, traits)
    assert sorted(index for window in windows for index in window.read_indices) == list(range(len(query.read)))
    for window in windows:
        positions = query.read[window.read_indices]
        assert window.sequence.length <= traits.context
        assert (window.rows >= 0).all()
        assert window.target_ids.tolist() == tokens[positions].tolist()
        assert window.sequence.tokens[window.rows + traits.shifted].tolist() == input_ids[positions].tolist()
        visible_prefix = window.sequence.tokens[: window.text.start]
        visible_prefix = visible_prefix[visible_prefix >= FIRST_PREFIX_ID]
        assert visible_prefix.tolist() == prefix[prefix_length - len(visible_prefix) :].tolist()


# Attention: bidirectional, bidirectional sliding, causal, causal sliding, shifted, block, and shifted block.
@pytest.mark.parametrize("family", ["bert", "modernbert", "llama", "mistral", "dream", "sdar", "fast_dllm"])
def test_packed_batch_equals_one_forward_pass_for_each_sequence(family, get_model):
    model, stock_type = get_model(family), get_stock_model_type(family)
    network = create_network(stock_type)

    @limit_examples(12)
    @given(st.data())
    def check_batch(data):
        # Few distinct lengths, prefixes and ids, so that sequences share attention groups, prefixes and rows.
        token_ids = st.integers(2, 9)
        lengths = data.draw(st.lists(st.integers(1, 20), min_size=1, max_size=3))
        prefixes = data.draw(st.lists(st.lists(token_ids, max_size=12), min_size=1, max_size=3))
        queries = []
        for _ in range(data.draw(st.integers(2, 6))):
            length, prefix = data.draw(st.sampled_from(lengths)), data.draw(st.sampled_from(prefixes))
            tokens = data.draw(st.lists(token_ids, min_size=length, max_size=length))
            positions = draw_positions(data, length, min_size=1)
            masked = [] if model.traits.causal else sorted(positions)
            queries.append(Query(tokens, masked, positions[:3], FullDistribution(), prefix=prefix))
        for query, actual in zip(queries, execute_queries(model, queries), strict=True):
            expected = compute_log_probs(network, model.traits, query, stock_type in CAUSAL_CONFIGS)
            np.testing.assert_allclose(actual, expected, atol=1e-3)

    check_batch()


@limit_examples(25)
@given(st.lists(st.integers(0, 1), min_size=2, max_size=4), st.integers(2, 250))
def test_distinct_queries_have_distinct_digests(get_model, indices, token_id):
    """Queries that divide one list differently among their fields have equal concatenated bytes."""
    tokens, models = [token_id, 3], (get_model("bert"), get_model("dream"))
    queries = [
        Query([*tokens, *indices[:first]], indices[first:second], indices[second:third], prefix=indices[third:])
        for first, second, third in itertools.combinations_with_replacement(range(len(indices) + 1), 3)
    ]
    arguments = {"tokens": tokens, "masked": indices, "read": indices, "prefix": indices}
    queries += [Query(**arguments | {name: [1 - indices[0], *indices[1:]]}) for name in ("masked", "read", "prefix")]
    queries += [Query(**arguments | {"tokens": [token_id + offset, 3]}) for offset in (1, 2**8, 2**16)]
    queries += [
        Query(**arguments, readout=readout, is_framed=is_framed)
        for readout in (LogProb(), Entropy(), TopTokens(1), TopTokens(token_id))
        for is_framed in (True, False)
    ]
    digests = [BoundQuery(query, (model,)).digest for model in models for query in queries]
    assert len(set(digests)) == len(digests)
    assert BoundQuery(Query(**arguments), models[:1]).digest in digests


RESULT_ARRAYS = numpy_strategies.arrays(
    st.sampled_from(["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]),
    numpy_strategies.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4),
)


@limit_examples(50)
@given(
    st.dictionaries(st.binary(min_size=32, max_size=32), RESULT_ARRAYS | RESULT_ARRAYS.map(np.transpose), min_size=1)
)
def test_query_cache_returns_each_array_bit_for_bit(results):
    with tempfile.TemporaryDirectory() as directory:
        QueryCache(Path(directory)).put("model", results)
        loaded = QueryCache(Path(directory)).get("model", [*results, b"absent digest"])
        assert QueryCache(Path(directory)).get("other_model", results) == {}
    assert loaded.keys() == results.keys()
    for digest, expected in results.items():
        actual = loaded[digest]
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def run_adaptive_probe(rounds):
    """Yield one query for each offset in each round. Its token depends on all earlier results."""
    history = []
    for offsets in rounds:
        history.append((yield [Query([offset + sum(map(sum, history)) % 101]) for offset in offsets]))
    return history


def execute_rounds(generator):
    """Return the generator's value and the number of rounds that it needed."""
    results, round_count = None, 0
    while True:
        try:
            results = [3 * int(query.tokens[0]) + 1 for query in generator.send(results)]
        except StopIteration as stop:
            return stop.value, round_count
        round_count += 1


PROBE_ROUNDS = st.lists(st.lists(st.integers(0, 100), max_size=3), max_size=4)


@limit_examples(100)
@given(st.lists(PROBE_ROUNDS, max_size=4), st.lists(PROBE_ROUNDS, max_size=3))
def test_together_equals_sequential_execution_in_the_rounds_of_the_longest_probe(outer_probes, nested_probes):
    expected_outer, expected_nested = (
        [execute_rounds(run_adaptive_probe(rounds))[0] for rounds in probes] for probes in (outer_probes, nested_probes)
    )
    nested = together(*map(run_adaptive_probe, nested_probes))
    actual, round_count = execute_rounds(together(nested, *map(run_adaptive_probe, outer_probes)))
    assert actual == [expected_nested, *expected_outer]
    assert round_count == max(map(len, outer_probes + nested_probes), default=0)
