"""DP-SGD, deduplication, early stopping and the goldfish loss in `finetune`."""

import json
import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.model_factory import build_checkpoint, create_network, create_sentences, open_model, write_jsonl

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.metrics.gaussian_dp import convert_mu_to_epsilon
from mimir_dlm_plugin.settings import TrainingSettings
from mimir_dlm_plugin.settings.defences import DefenceSettings
from mimir_dlm_plugin.training.goldfish import select_trained_tokens
from mimir_dlm_plugin.training.objective import Objective, sample_masked_example
from mimir_dlm_plugin.training.privacy import PrivateUpdates, plan_privacy
from mimir_dlm_plugin.training.updates import ShuffledUpdates


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return build_checkpoint("roberta", tmp_path_factory.mktemp("base"), scale=0.05)


def read_weights(directory):
    return load_file(next(directory.glob("*.safetensors")))


def read_record(directory):
    return json.loads((directory / "finetune.json").read_text())


def flatten_weights(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach().cpu()


def create_private_updates(model, examples_by_record, **plan):
    """With plain SGD at rate 1, an update subtracts the private gradient itself."""
    objective = Objective(model)
    plan = {"noise_multiplier": 0, "max_grad_norm": 1, "sampling_rate": 1, "updates": 4} | plan
    optimizer = torch.optim.SGD(objective.parameters(), 1)
    return PrivateUpdates(objective, optimizer, examples_by_record, TrainingSettings(), plan, None)


def compute_plain_gradient(network, traits, examples):
    """The gradient of one record's mean token loss, from the stock class's forward pass."""
    loss = 0
    for example in examples:
        query, weight = sample_masked_example(example, TrainingSettings(), "0")
        tokens = query.tokens.copy()
        tokens[query.masked] = traits.mask_id or 0
        logits = network(torch.tensor([[*traits.lead, *tokens, *traits.tail]])).logits[0]
        rows = query.read + len(traits.lead) - traits.shifted
        loss -= weight * logits.log_softmax(-1)[rows, query.tokens[query.read]].sum()
    gradients = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients]) / sum(len(doc.positions) for doc in examples)


@pytest.mark.parametrize("family", ["roberta", "gpt2"])
def test_each_record_is_clipped_as_in_a_plain_loop(family, tmp_path):
    """Both families tie their embeddings, and a record of several windows is clipped once."""
    model, network = open_model(build_checkpoint(family, tmp_path)), create_network(family)
    records = [
        model.encoder.encode(Passage(text), 0).split_into_windows(12) for text in create_sentences(5, 0, (4, 30))
    ]
    gradients = [compute_plain_gradient(network, model.traits, examples) for examples in records]
    max_norm = float(np.median([gradient.norm() for gradient in gradients]))
    expected = sum(gradient * min(1, max_norm / gradient.norm()) for gradient in gradients) / len(records)
    create_private_updates(model, records, max_grad_norm=max_norm).apply(0)
    assert max(map(len, records)) > 1
    actual = flatten_weights(network) - flatten_weights(model.trainable_network)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


def test_empty_batch_adds_noise_of_the_planned_scale_that_no_seed_reproduces(base):
    changes = []
    for _ in range(2):
        model = open_model(base)
        record, before = [model.encoder.encode(Passage("w1 w2"), 0)], flatten_weights(model.trainable_network)
        torch.manual_seed(0)
        create_private_updates(model, [record], noise_multiplier=3, max_grad_norm=2e-9, sampling_rate=1e-9).apply(0)
        changes.append(flatten_weights(model.trainable_network) - before)
    assert changes[0].std() == pytest.approx(6, rel=0.05)
    assert abs(np.corrcoef(changes)[0, 1]) < 0.1


def test_batches_are_poisson_samples_that_no_seed_reproduces(base, monkeypatch):
    batches = []
    monkeypatch.setattr(PrivateUpdates, "_add_clipped_gradient", lambda _, index, __: batches[-1].append(index) or 0)
    updates = create_private_updates(open_model(base), range(400), sampling_rate=0.25)
    for _ in range(30):
        batches.append([])
        updates.apply(0)
    sizes = list(map(len, batches))
    assert np.mean(sizes) == pytest.approx(100, abs=10)
    assert 3 < np.std(sizes) < 16
    assert len(set(map(tuple, batches))) == 30


def test_noise_for_full_batches_matches_the_analytic_gaussian_mechanism():
    plan = plan_privacy(8, TrainingSettings(epochs=9), DefenceSettings(dp_epsilon=2))
    assert 1.93 < convert_mu_to_epsilon(3 / plan["noise_multiplier"]) <= 2


@pytest.mark.parametrize("options", [{"lora_rank": 2}, {"dtype": "bfloat16"}], ids=str)
def test_private_model_is_auditable_and_records_no_statistic_of_its_texts(options, base, tmp_path, caplog):
    texts, handlers = create_sentences(6, 0), list(logging.root.handlers)
    out = tmp_path / "out"
    dlm.finetune(base, [*texts, texts[0], ""], out, dp_epsilon=1, batch_size=4, epochs=1, max_length=12, **options)
    record = read_record(out)
    assert not {"cut", "left_out", "loss_per_epoch"} & record.keys()
    assert (record["privacy"]["sampling_rate"], record["privacy"]["updates"]) == (4 / 7, 2)
    assert "add --deduplicate" in caplog.text
    assert logging.root.handlers == handlers
    run = dlm.audit(out, texts, create_sentences(6, 1), ref_model=base, attacks="ref", no_controls=True)
    assert np.ptp(run.scores("ref-" + base.name)[0]) > 0
    assert "epsilon 1 and delta 1e-05. Testing that needs" in " ".join(run.summary().verdict.details)


@pytest.mark.parametrize(("claimed_epsilon", "expected"), [(0.1, "contradicts it"), (8, "is consistent")])
def test_audit_tests_the_claimed_epsilon(claimed_epsilon, expected, masked_fixture):
    run = masked_fixture.audit("ref", random_assignment=True)
    run.target["privacy"] = {"epsilon": claimed_epsilon, "delta": 1e-5}
    assert expected in " ".join(run.summary().verdict.details)


def test_deduplication_trains_as_if_only_the_first_copies_were_given(base, tmp_path):
    texts = create_sentences(5, 0)
    dlm.finetune(base, texts, tmp_path / "distinct", epochs=1)
    dlm.finetune(base, [*texts, texts[1], texts[3] + " w1"], tmp_path / "copies", epochs=1, deduplicate=True)
    torch.testing.assert_close(read_weights(tmp_path / "copies"), read_weights(tmp_path / "distinct"), atol=0, rtol=0)
    assert [(note["row"], note["reason"]) for note in read_record(tmp_path / "copies")["left_out"]] == [
        (6, "it duplicates member row 2"),
        (7, "it duplicates member row 4"),
    ]


def test_early_stopping_saves_the_weights_of_the_best_update_after_an_interruption(base, tmp_path, monkeypatch):
    texts, out = create_sentences(4, 0), tmp_path / "stopped"
    options = {"learning_rate": 2e-2, "schedule": "constant", "warmup_steps": 0, "device": "cpu"}
    validation = write_jsonl(tmp_path / "validation.jsonl", [*create_sentences(9, 1), texts[0]])
    stopping = {"validation": validation, "early_stopping_rounds": 2, "epochs": 50, "checkpoint_minutes": 0}
    with monkeypatch.context() as patch:
        patch.setattr("mimir_dlm_plugin.training.trainer.save_model", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            dlm.finetune(base, texts, out, **stopping, **options)
    with monkeypatch.context() as patch:
        patch.delattr(ShuffledUpdates, "apply")
        dlm.finetune(base, texts, out, **stopping, **options)
    record = read_record(out)
    best_update, losses = record["validation"]["best_update"], record["validation"]["losses"]
    assert best_update == np.argmin(losses) + 1 == len(losses) - 2
    assert [(note["side"], note["row"]) for note in record["left_out"]] == [("validation", 10)]
    dlm.finetune(base, texts, tmp_path / "short", epochs=best_update, **options)
    torch.testing.assert_close(read_weights(out), read_weights(tmp_path / "short"), atol=0, rtol=0)


def test_goldfish_omits_the_same_quarter_of_a_passage_in_every_context():
    rng = np.random.default_rng(0)
    passage, positions = rng.integers(50_000, size=4000), np.arange(3, 4000)
    is_trained = select_trained_tokens(passage, positions, 4)
    assert is_trained.mean() == pytest.approx(0.75, abs=0.02)
    assert np.array_equal(select_trained_tokens(np.r_[7, 8, passage], positions + 2, 4), is_trained)


@pytest.mark.parametrize("family", ["llama", "llada"])
def test_goldfish_never_raises_the_probability_of_an_omitted_token(family, tmp_path):
    """With an untied head, a token's row can move along the hidden states only if the token is a label."""
    base, text = build_checkpoint(family, tmp_path / "base", scale=0.02), " ".join(f"w{index}" for index in range(16))
    dlm.finetune(base, [text] * 4, tmp_path / "out", goldfish=2, epochs=30, learning_rate=1e-2)
    model = open_model(tmp_path / "out", device="cpu")
    tokens = model.encoder.encode(Passage(text), 0).tokens
    with torch.no_grad():
        log_probs = model.network(torch.tensor(tokens)[None]).logits[0].log_softmax(-1).amax(0)[tokens[1:]].numpy()
    is_trained = select_trained_tokens(tokens, np.arange(1, 16), 2)
    assert log_probs[~is_trained].max() < -np.log(model.encoder.size) < log_probs[is_trained].min()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dp_delta": 1e-6}, "--dp_delta has no effect without --dp_epsilon"),
        ({"eval_steps": 5}, "--eval_steps has no effect without --validation"),
        ({"dp_epsilon": 0}, "--dp_epsilon must be at least"),
        ({"dp_epsilon": 1, "dp_delta": 0.01}, "must be below 1 / 100"),
        ({"validation": create_sentences(2, 0)}, "2 of 2 --validation records duplicate"),
        ({"validation": [*create_sentences(1, 0), "w5 w9"], "dp_epsilon": 1}, "1 of 2 --validation records duplicate"),
    ],
)
def test_defence_that_would_not_work_is_rejected(options, message, base, tmp_path):
    with pytest.raises(dlm.AuditError, match=message):
        dlm.finetune(base, create_sentences(100, 0), tmp_path / "out", **options)
