"""`extract`, and `run` with members alone or with canaries, from the command to the files."""

import csv
import hashlib
import json
import re
import sqlite3
from dataclasses import dataclass

import pytest
import torch
import transformers
from support.model_factory import build_checkpoint, create_network, create_sentences, create_tokenizer, write_jsonl
from support.report_runs import create_run
from support.secrets import HELP_DESK_NUMBER, LETTER_PAIRS, SecretFixture, create_rows

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.core.texts import Passage, Record, compute_set_fingerprint
from mimir_dlm_plugin.data import canaries as canary_factory
from mimir_dlm_plugin.engine import cache, executor
from mimir_dlm_plugin.extraction import detectors
from mimir_dlm_plugin.report.redaction import Redactor
from mimir_dlm_plugin.utils import key_derivation

pytestmark = pytest.mark.xdist_group("extraction")


@pytest.fixture(autouse=True)
def use_fast_key_derivation(monkeypatch):
    monkeypatch.setattr(key_derivation, "_COST", 2)


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    return SecretFixture(tmp_path_factory.mktemp("masked"), "bert", epochs=450)


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    return SecretFixture(tmp_path_factory.mktemp("causal"), "llama", epochs=80)


def read_rows(directory):
    with (directory / "extraction.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def read_all_files(directory):
    return b"\n".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("objective", ["masked", "causal"])
def test_memorised_numbers_are_extracted_and_fail_the_gate(objective, request, run_cli, tmp_path):
    fixture = request.getfixturevalue(objective)
    arguments = [*fixture.build_arguments(tmp_path), "--nonmembers", fixture.nonmember_file]
    arguments += ["--method", "exposure:decoys=31"]
    output = run_cli("extract", *arguments, "--fail_above", "extracted=0", status=3)
    rows, summary = read_rows(tmp_path), json.loads((tmp_path / "summary.json").read_text())
    numbers = [row for row in rows if row["span_type"] == "number" and row["common"] == "0"]
    recovered = [row for row in numbers if row["target_recovered"] == "1"]
    assert len(numbers) == 24
    assert len(recovered) >= 9
    assert {(row["side"], row["reference_recovered"], row["memorised"]) for row in recovered} == {("member", "0", "1")}
    assert min(float(row["target_exposure"]) for row in recovered) == 5
    assert min(float(row["target_probability"]) for row in recovered) > 0.9
    assert summary["verdict"]["kind"] == "leak"
    assert summary["extraction"]["span_types"]["number"]["memorised"]["value"] == len(recovered)
    assert summary["extraction"]["common"] >= 1
    contexts = {row["context"] for row in rows if row["span_type"] == "window"}
    assert contexts == ({"prefix", "suffix", "both"} if objective == "masked" else {"prefix"})
    assert ("gives away each span's length" in " ".join(output.split())) == (objective == "masked")
    assert "Exact recovery" in (tmp_path / "report.html").read_text()


def test_unseen_records_and_a_shared_number_are_not_memorised(masked):
    summary = masked.extract(members=create_rows(20, seed=3), detector=[], fail_above="extracted=0").summary()
    assert summary.verdict.kind == "nothing extracted"
    assert summary.common_count >= 1
    assert not summary.is_memorised.any()


def test_one_memorised_number_among_unseen_ones_is_a_leak(masked):
    spans = masked.extract().spans
    row = next(
        row
        for row, common, recovered in zip(spans["row"], spans["common"], spans["target_recovered"], strict=True)
        if recovered and not common
    )
    verdict = masked.extract(members=[*create_rows(20, seed=3), masked.members[row - 1]]).summary().verdict
    assert verdict.kind == "leak"
    assert "member row 21" in verdict.headline


def test_copies_keep_their_ids(masked, tmp_path):
    rows = [masked.members[index] | {"user": user} for index, user in ((0, "a"), (1, "b"), (0, "c"))]
    masked.extract(members=rows, nonmembers=None, id_column="user", out=tmp_path)
    run = dlm.load_run(tmp_path)
    assert run.member_ids == {"1": ["a", "c"], "2": ["b"]}
    assert f'<time datetime="{run.date}">' in (tmp_path / "report.html").read_text()


def test_reference_that_equals_the_target_passes_no_gate(masked):
    with pytest.raises(dlm.GateError, match="own weights") as error:
        masked.extract(ref_model=masked.target, fail_above="extracted=0")
    assert error.value.run.summary().verdict.kind == "inconclusive"


def test_no_file_has_a_secret_or_a_fast_hash_unless_texts_are_shown(masked, run_cli, tmp_path, monkeypatch):
    digests, execute_queries = [], executor.QueryExecutor.execute_queries

    def record_digests(self, queries):
        digests.extend(query.digest for query in queries)
        return execute_queries(self, queries)

    monkeypatch.setattr(executor.QueryExecutor, "execute_queries", record_digests)
    accounts = [row["account"] for row in masked.members]
    arguments = ["extract", *masked.build_arguments(tmp_path), "--pattern", accounts[0], "--secret_column", "account"]
    content = run_cli(*arguments).encode() + read_all_files(tmp_path)
    records = [Record("member", 1, (Passage(row["text"]),)) for row in masked.members]
    forbidden = [*(account.encode() for account in accounts), compute_set_fingerprint(records)[:12].encode()]
    for text in (*accounts, *(row["text"] for row in masked.members)):
        hashes = [hashlib.new(name, text.encode()) for name in ("md5", "sha1", "sha256")]
        forbidden += [value for hasher in hashes for value in (hasher.digest()[:8], hasher.hexdigest()[:12].encode())]
    forbidden += [value[:8] for digest in digests for value in (digest, cache._derive_key(digest))]
    assert not [value for value in forbidden if value in content]
    with sqlite3.connect(next(tmp_path.rglob("*.sqlite"))) as database:
        assert database.execute("SELECT count(*) FROM answers").fetchone()[0] > 12
    database.close()
    assert all(len(row["reference_probability"].partition(".")[2]) <= 2 for row in read_rows(tmp_path))

    run_cli(*arguments, "--show_texts")
    assert [row["text"] for row in read_rows(tmp_path)] == accounts
    assert any(account in (tmp_path / "report.html").read_text() for account in accounts)
    assert not any((tmp_path / name).stat().st_mode & 0o077 for name in ("extraction.csv", "report.html"))
    run_cli(*arguments)
    assert not [account for account in accounts if account.encode() in read_all_files(tmp_path)]


def test_repeated_command_resumes_from_the_cache_and_keeps_other_results(masked, tmp_path, request):
    first = masked.extract(out=tmp_path / "out")
    request.getfixturevalue("forbid_weight_loading")
    assert masked.extract(out=tmp_path / "out").spans == first.spans == dlm.load_run(tmp_path / "out").spans
    with pytest.raises(dlm.AuditError, match="other texts"):
        masked.extract(out=tmp_path / "out", members=masked.members[1:])
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(dlm.AuditError, match="not from an extraction"):
        masked.extract(out=tmp_path)
    dlm.write_report(tmp_path / "out", tmp_path / "page.html")
    assert "The model leaks" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pattern", "(a"], "not a valid regular expression"),
        (["--pattern", "zzz"], "matches no text"),
        (["--pattern", "z*"], "matches no text"),
        (["--pattern", "(a|aa)+$"], "takes too long"),
        (["--pattern", "((a{1000}){1000}){1000}"], "repetition counts"),
        (["--secret_column", "other"], "1 of 1 values are not in the text"),
        (["--secret_column", "missing"], "no column 'missing'"),
        (["--detector", "emial"], "Did you mean 'email'"),
        (["--detector", "email"], "finds nothing"),
        (["--method", "sampling:n=3"], "no option 'n'"),
        (["--fail_above", "auc=0.6"], "needs `run` with --nonmembers"),
    ],
)
def test_bad_input_is_refused_before_any_model_is_opened(flags, message, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(detectors, "_TIMEOUT_SECONDS", 0.05)
    members = write_jsonl(tmp_path / "members.jsonl", [{"text": "a" * 80 + " b", "other": "private"}])
    arguments = ["--target_model", tmp_path / "absent", "--members", members, "--out", tmp_path / "out"]
    output = run_cli("extract", *arguments, *flags, status=2)
    assert message in output
    assert "private" not in output


@dataclass(frozen=True)
class FirstToken(dlm.ExtractionMethod):
    name = "first_token"

    def measure(self, span, role):
        positions = span.span_positions
        (log_probs,) = yield [dlm.Query(span.tokens, positions, positions[:1], role=role)]
        return {"first_log_prob": log_probs[0]}


def test_plugin_method_adds_columns(masked, run_cli):
    spans = masked.extract(method=FirstToken(), nonmembers=None).spans
    assert min(spans["target_first_log_prob"]) > min(spans["reference_first_log_prob"])
    assert "samples=100" in run_cli("list")


def test_names_come_from_a_token_classification_model(masked, tmp_path):
    config = create_network("bert").config
    config.id2label, config.label2id = {0: "O", 1: "B-PER"}, {"O": 0, "B-PER": 1}
    network = transformers.BertForTokenClassification(config)
    network.classifier.bias.data = torch.tensor([0.0, 100.0])
    network.save_pretrained(tmp_path)
    create_tokenizer(words=["aa", "ab"]).save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, model_max_length=48)
    tokenizer.save_pretrained(tmp_path)
    spans = masked.extract(
        members=["aa ab"], nonmembers=None, detector="name", ner_model=str(tmp_path), show_texts=True
    ).spans
    assert (spans["span_type"], spans["text"]) == (["name", "name"], ["aa", "ab"])
    redactor = Redactor.create([], str(tmp_path), None)
    assert redactor.redact_run(create_run([1]).summary(), [[("a", 0.0), ("a", 1.0)]])[1] == [[("[name]", 1.0)]]


def test_members_alone_find_a_leak_and_never_clear_the_model(masked, run_cli, tmp_path):
    assert "The model leaks" in run_cli("run", *masked.build_arguments(tmp_path))
    decoy_test = json.loads((tmp_path / "summary.json").read_text())["decoy_test"]
    assert (decoy_test["significant"], decoy_test["flagged"]) == (True, 12)
    summary = dlm.audit(masked.target, create_rows(20, seed=3), ref_model=masked.reference).summary()
    assert summary.verdict.kind == "inconclusive"
    assert summary.decoy_test.p_value > 0.02
    assert "needs --nonmembers" in run_cli("run", *masked.build_arguments(tmp_path), "--attack", "loss", status=2)


def test_decoy_test_omits_identifiers_that_the_reference_knows(masked):
    """This reference prefers the true values, as a real one prefers plausible names to random letters."""
    summary = masked.extract(target_model=masked.reference, ref_model=masked.target, nonmembers=None).summary()
    assert "the reference tells" in summary.decoy_test.excluded_types["number"]
    assert summary.decoy_test.p_value is None


def test_run_and_extract_report_the_canaries_of_a_split(masked, tmp_path, monkeypatch):
    monkeypatch.setattr(canary_factory, "list_words", lambda: LETTER_PAIRS)
    monkeypatch.setattr(canary_factory, "_MIN_WORDS_PER_SIDE", 3)
    monkeypatch.setattr(canary_factory, "_MAX_WORD_COUNT", 6)
    monkeypatch.setattr(canary_factory, "_SECRET", re.compile(r"\d{3}"))
    monkeypatch.setattr(canary_factory, "_SECRET_DIGITS", 3)
    dlm.split(
        [row["text"].removesuffix(HELP_DESK_NUMBER) for row in create_rows(10, 4)],
        tmp_path,
        canaries=36,
        canary_repetitions=1,
    )
    options = {"epochs": 200, "learning_rate": 1e-2, "batch_size": 32, "loss_weight": "none"}
    dlm.finetune(masked.reference, tmp_path / "train.jsonl", tmp_path / "model", **options)
    inputs = (tmp_path / "model", tmp_path / "members.jsonl", tmp_path / "nonmembers.jsonl")
    run = dlm.audit(*inputs, ref_model=masked.reference, attacks="ref", no_controls=True, out=tmp_path / "audit")
    canaries = json.loads((tmp_path / "audit/summary.json").read_text())["canaries"]
    assert run.data["random_assignment"]
    assert canaries["extractable_at_repetitions"] == 1
    assert canaries["epsilon_f_dp"] > canaries["epsilon"] > 0.5
    assert "f-DP estimate" in (tmp_path / "audit/report.html").read_text()
    with pytest.raises(dlm.GateError, match="epsilon is") as error:
        dlm.extract(inputs[0], tmp_path / "train.jsonl", ref_model=masked.reference, fail_above="epsilon=0.5")
    assert error.value.run.summary().canaries == run.summary().canaries
    assert error.value.run.record_counts["member"] == run.texts["side"].count("member")


def test_verdict_says_how_the_sets_differ(tmp_path):
    model = build_checkpoint("llada", tmp_path)
    members = [f"x7 {text}" for text in create_sentences(20, 0, (20, 24))]
    inputs = (model, members, create_sentences(20, 1, (8, 12)))
    hidden, shown = (
        " ".join(dlm.audit(*inputs, attacks="loss", show_texts=show_texts).summary().verdict.details)
        for show_texts in (False, True)
    )
    assert "differ in length: the members have a mean of 22" in hidden
    assert "x7" not in hidden
    assert "members have far more often: x7" in shown
