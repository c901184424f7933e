"""Scores do not depend on how the work is batched, shared or placed."""

import numpy as np
import pytest
import torch
from support.assertions import assert_same_scores

from mimir_dlm_plugin.stock import StockAdapter


def test_attacks_share_forward_passes(masked_fixture, omit_held_out_loss):
    single_attack_run = masked_fixture.audit("ref")
    multi_attack_run = masked_fixture.audit(
        ["loss", "zlib", "ref", "min_k", "min_k++", "wbc", "ez", "ht", "informia"], no_controls=False
    )
    assert single_attack_run.passes_run == multi_attack_run.passes_run == 48 * 8
    assert multi_attack_run.attacks["ez"].passes_per_text == {"target": 4, "reference": 4}


def test_scores_are_invariant_to_text_order_batch_size_and_attack_set(masked_fixture):
    attacks = ["sama:steps=3", "rarity", "loss", "its:steps=4", "bow", "trajectory:features=8,masks=2"]
    reversed_sets = {"members": masked_fixture.members[::-1], "nonmembers": masked_fixture.nonmembers[::-1]}
    baseline = masked_fixture.audit(attacks)
    reordered = masked_fixture.audit([*reversed(attacks), "pia"], **reversed_sets, batch_size=3)
    for key in baseline.attacks:
        for expected, actual in zip(baseline.scores(key), reordered.scores(key), strict=True):
            np.testing.assert_allclose(actual[::-1], expected, atol=1e-4)


def test_scores_are_invariant_to_the_membership_label_but_depend_on_the_seed(masked_fixture):
    baseline = masked_fixture.audit(["sama:steps=3", "rarity"])
    swapped = masked_fixture.audit(
        ["sama:steps=3", "rarity"], members=masked_fixture.nonmembers, nonmembers=masked_fixture.members
    )
    for key in baseline.attacks:
        np.testing.assert_allclose(baseline.scores(key)[0], swapped.scores(key)[1], atol=1e-4)
    assert not np.allclose(
        masked_fixture.audit("sama:steps=3", random_seed=1).scores("sama_steps-3")[0],
        baseline.scores("sama_steps-3")[0],
    )


@pytest.mark.parametrize(
    ("placement", "expected_device_maps"),
    [
        ({"device_map": "auto"}, {"tuned": "auto", "base": "auto"}),
        ({"device_map": "auto", "ref_device": "cpu"}, {"tuned": "auto", "base": {"": torch.device("cpu")}}),
        ({"device_map": '{"": "cpu"}'}, {"tuned": {"": "cpu"}, "base": {"": "cpu"}}),
    ],
)
def test_device_placement_reaches_the_loader_and_does_not_change_scores(
    masked_fixture, placement, expected_device_maps, monkeypatch
):
    expected, load, device_maps = masked_fixture.audit("ref"), StockAdapter.load, {}

    def record_and_load(adapter, directory, dtype, device_map):
        device_maps[directory.name] = device_map
        return load(adapter, directory, dtype, device_map)

    monkeypatch.setattr(StockAdapter, "load", record_and_load)
    assert_same_scores(masked_fixture.audit("ref", **placement), expected, atol=1e-5)
    assert device_maps == expected_device_maps
