"""The trajectory attack's features, against a direct computation with the stock classes."""

import itertools

import numpy as np
import pandas
import pytest
import torch
from scipy.stats import entropy
from support.model_factory import (
    MASK_ID,
    build_checkpoint,
    create_network,
    create_sentences,
    get_stock_model_type,
    open_model,
)
from support.oracle import run_forward

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.attacks.trajectory import RATIOS, Trajectory
from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.packing import Batch

TEXTS = create_sentences(5, 0, (38, 40)), create_sentences(5, 1)


def compute_pass_statistics(network, document, mask, is_decoder):
    lead_length, token_ids = len(document.encoder.traits.lead), document.tokens.copy()
    token_ids[mask] = MASK_ID
    last_layer_outputs, layers = [], (network.model.layers if is_decoder else network.bert.encoder.layer)
    with layers[-1].register_forward_hook(lambda _, __, output: last_layer_outputs.append(output)):
        input_ids = [*document.encoder.traits.lead, *token_ids, *document.encoder.traits.tail]
        output = run_forward(
            network, input_ids, 0 if is_decoder else None, output_hidden_states=True, output_attentions=True
        )
    hidden = torch.cat([*output.hidden_states[:-1], *last_layer_outputs])[
        :, lead_length : lead_length + len(token_ids)
    ].numpy()
    attention, probs = torch.cat(output.attentions).numpy(), output.logits[0, mask + lead_length].softmax(-1).numpy()
    attention_maps = attention.mean(1)
    return {
        "loss": -np.log(probs[np.arange(len(mask)), document.tokens[mask]]).mean() if len(mask) else None,
        "entropy": entropy(probs, axis=1).mean() if len(mask) else None,
        "predictions": dict(zip(mask, probs.argmax(1), strict=True)),
        "hidden_norm": np.linalg.norm(hidden, axis=2).mean(),
        "final_state": hidden[-1].mean(0),
        "head_entropy": entropy(attention, axis=3).mean(2),
        "attention_crosslayer": np.corrcoef(attention_maps[0].ravel(), attention_maps[1].ravel())[0, 1],
        "attention_barycentre": attention_maps.mean((0, 1)) @ np.arange(len(input_ids)) / (len(input_ids) - 1),
    }


def compute_cosine(first, second):
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


def compute_finite_differences(values):
    return (
        np.array(
            [values[1] - values[0], (values[2] - values[0]) / 2, (values[3] - values[1]) / 2, values[3] - values[2]]
        )
        / 0.15
    )


@pytest.mark.parametrize("family", ["bert", "llada"])
def test_each_feature_equals_a_direct_computation(family, tmp_path):
    target, reference = (build_checkpoint(family, tmp_path / str(seed), seed) for seed in (0, 1))
    dlm.audit(target, *TEXTS, ref_model=reference, attacks=Trajectory(importance=False), out=tmp_path / "run")
    actual = pandas.read_csv(tmp_path / "run/trajectory_importance-false_features.csv").iloc[0, 2:]
    document = open_model(target).encoder.encode(Passage(TEXTS[0][0]), 0)
    networks = [create_network(get_stock_model_type(family), seed) for seed in (0, 1)]
    masks = Trajectory().sample_masks(document)
    assert [[len(mask) for mask in ratio_masks] for ratio_masks in masks] == [
        [round(ratio * len(document.tokens))] * 8 for ratio in RATIOS
    ]
    target_statistics, reference_statistics = (
        [
            [compute_pass_statistics(network, document, mask, family == "llada") for mask in ratio_masks]
            for ratio_masks in masks
        ]
        for network in networks
    )
    unmasked_statistics = compute_pass_statistics(networks[0], document, np.array([], dtype=int), family == "llada")

    def compute_curve(get_value):
        return np.array([np.mean([get_value(sample) for sample in samples]) for samples in target_statistics])

    def compute_agreement(samples):
        pairs = itertools.combinations([sample["predictions"] for sample in samples], 2)
        return np.mean(
            [
                first[position] == second[position]
                for first, second in pairs
                for position in first.keys() & second.keys()
            ]
            or [1]
        )

    elbo = compute_curve(lambda sample: sample["loss"])
    curves = {
        "elbo": elbo,
        "elbo_slope": compute_finite_differences(elbo),
        "elbo_curvature": compute_finite_differences(compute_finite_differences(elbo)),
        "consistency": [compute_agreement(samples) for samples in target_statistics],
        "hidden_cosine": compute_curve(
            lambda sample: compute_cosine(sample["final_state"], unmasked_statistics["final_state"])
        ),
        "attention_entropy": compute_curve(lambda sample: sample["head_entropy"].mean()),
        "attention_perturbation": compute_curve(
            lambda sample: np.abs(sample["head_entropy"] - unmasked_statistics["head_entropy"]).mean()
        ),
    }
    for name in ("entropy", "hidden_norm", "attention_crosslayer", "attention_barycentre"):
        curves[name] = compute_curve(lambda sample, name=name: sample[name])
    expected = {
        f"{name}/{ratio:.2f}": value
        for name, values in curves.items()
        for ratio, value in zip(RATIOS, values, strict=True)
    }
    expected["elbo_variance"] = np.var([sample["loss"] for sample in target_statistics[0]], ddof=1)
    expected["cross_model_cosine"] = np.mean(
        [
            compute_cosine(
                target_statistics[step][index]["final_state"], reference_statistics[step][index]["final_state"]
            )
            for step in range(4)
            for index in range(4)
        ]
    )
    assert len(expected) == 46
    assert actual.to_dict() == pytest.approx(expected, rel=1e-3, abs=5e-4)


@pytest.mark.parametrize(
    ("features", "feature_count", "expected_passes", "uses_layer_callbacks"),
    [
        ("8", 8, {"target": 32}, False),
        ("elbo+consistency", 8, {"target": 32}, False),
        ("30", 30, {"target": 33, "reference": 16}, True),
        ("attention", 16, {"target": 33}, True),
    ],
)
def test_feature_subset_runs_only_the_passes_and_layer_callbacks_it_needs(
    features, feature_count, expected_passes, uses_layer_callbacks, tmp_path, monkeypatch
):
    has_callback_by_batch, initialize_batch = [], Batch.__init__

    def initialize_and_record(batch, *arguments, **options):
        initialize_batch(batch, *arguments, **options)
        has_callback_by_batch.append(batch.watched)

    monkeypatch.setattr(Batch, "__init__", initialize_and_record)
    texts = create_sentences(5, 0, (44, 46)), create_sentences(5, 1, (44, 46))
    reference = build_checkpoint("bert", tmp_path / "reference", 1) if "reference" in expected_passes else None
    attack = Trajectory(features=features, importance=False)
    dlm.audit(
        build_checkpoint("bert", tmp_path / "target"), *texts, ref_model=reference, attacks=attack, out=tmp_path / "run"
    )
    (result,) = dlm.load_run(tmp_path / "run").attacks.values()
    assert len(pandas.read_csv(next((tmp_path / "run").glob("*_features.csv"))).columns) == feature_count + 2
    assert result.passes_per_text == pytest.approx(expected_passes, abs=0.3)
    assert any(has_callback_by_batch) == uses_layer_callbacks


@pytest.mark.parametrize("family", ["sdar", "modernbert", "dream"])
def test_block_sliding_window_and_shifted_models_give_finite_features(family, tmp_path):
    target, reference = (build_checkpoint(family, tmp_path / str(seed), seed) for seed in (0, 1))
    members = [" ".join(TEXTS[0]), "w1", *TEXTS[0][:3]]
    run = dlm.audit(
        target, members, TEXTS[1], ref_model=reference, attacks=[Trajectory(masks=2, importance=False), "its"]
    )
    assert all(np.isfinite(result.values).all() for result in run.attacks.values())
