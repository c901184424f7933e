"""`trace` shows the queries of an audit, and no text unless it is asked to."""

import re

import numpy as np
import pytest
from support.model_factory import build_checkpoint, create_sentences, write_jsonl

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.readouts import TopTokens
from mimir_dlm_plugin.testing import fake_world


def trace_fake_model(attacks, texts=None, **options):
    world = fake_world()
    return dlm.trace(
        world.target, texts or world.members[:3], attacks=attacks, ref_model=world.reference, quiet=True, **options
    )


def test_trace_has_the_scores_and_passes_of_the_audit():
    world, attacks = fake_world(), ["jump", "rarity"]
    members, nonmembers = world.members[:3], world.nonmembers[:3]
    run = dlm.audit(world.target, members, nonmembers, ref_model=world.reference, attacks=attacks, no_controls=True)
    trace = trace_fake_model(attacks, members, nonmembers=nonmembers, row=2)
    for call in trace.calls:
        assert call.value == pytest.approx(run.attacks[call.key].scores[1], abs=1e-5)
        assert call.pass_counts == run.attacks[call.key].passes_per_text
        assert f"Score: {call.value:.6g}" in str(trace)
    frame = trace.to_frame().query("key == 'jump'")
    assert frame.groupby("round")["model"].agg(list).to_dict() == {1: ["reference"] * 4, 2: ["target", "reference"]}
    target, reference = frame.query("round == 2")["result"]
    assert np.clip(target - reference, -1, 1).mean() == pytest.approx(trace.calls[0].value)


class Prediction(dlm.Attack):
    name = "prediction"

    def measure(self, doc):
        (token_ids,) = yield [dlm.Query(doc.tokens, [1], [0, 1], TopTokens())]
        return 1 / int(len(doc.tokens) - 2) + 0 * token_ids.sum()


def test_text_and_token_ids_are_shown_only_on_request():
    text = "w700 w800 w900"
    token_id = str(fake_world().target.encoder.tokenizer.encode(text)[0])
    hidden, shown = (trace_fake_model(Prediction, [text], show_texts=show_texts) for show_texts in (False, True))
    assert "'w700 [[w800]] w900'" in str(shown)
    assert token_id in str(shown)
    assert "masks 1; reads 0-1" in str(hidden)
    for output in (
        str(hidden),
        hidden._repr_html_(),
        hidden.to_frame().to_csv(),
        repr([shown, shown.calls[0].queries]),
    ):
        assert not re.search(f"w[789]00|{token_id}", output)


def test_exception_of_an_attack_has_its_earlier_queries():
    with pytest.raises(ZeroDivisionError, match=r"Round 1\n  target, TopTokens"):
        trace_fake_model(Prediction, ["w1 w2"])


@pytest.mark.parametrize(("row", "message"), [(0, "at least 1"), (2, "is not scored"), (3, "at most 2")])
def test_invalid_row_is_refused(row, message):
    with pytest.raises(dlm.AuditError, match=message):
        trace_fake_model("loss", ["w1 w2", ""], row=row)


def test_command_traces_every_scope_and_writes_no_file(tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    build_checkpoint("llama", tmp_path / "model")
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "w1 w2", "response": text} for text in create_sentences(2, 0)])
    paths = set(tmp_path.rglob("*"))
    output = run_cli("trace", "--target_model", "model", "--texts", "rows.jsonl", "--attack", "loss", "--row", 2)
    assert re.findall(r"^(loss|loss@prompt) on row 2", output, re.MULTILINE) == ["loss", "loss@prompt"]
    assert not re.search(r"\bw\d", output)
    assert set(tmp_path.rglob("*")) == paths
