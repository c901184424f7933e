"""A redacted page is handed over, so the identifiers must be absent from the file."""

import base64
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markupsafe import Markup
from support.model_factory import write_jsonl
from support.properties import limit_examples
from support.report_runs import create_extraction, create_run
from support.scores import create_normal_quantiles

from mimir_dlm_plugin.report.page import render_run_page
from mimir_dlm_plugin.report.redaction import Redactor
from mimir_dlm_plugin.results.exposure import TRUNCATION_MARKER

IDENTIFIERS = ["quenby.roe@zolmail.example", "+1 415-555-0132", "4111 1111 1111 1234", "sk_9fQ2xLm47TzPw81Rb"]
TEXT = "Mail {}, call {} about card {} with {}. Thanks".format(*IDENTIFIERS)
SUMMARY = create_run(create_normal_quantiles(20, 3)).summary()


def redact_tokens(tokens):
    return "".join(token for token, _ in Redactor().redact_run(SUMMARY, [[(token, 0.5) for token in tokens]])[1][0])


def read_all_content(page):
    """Return the page's source, its text without markup, and its embedded files."""
    embedded = [base64.b64decode(content).decode() for content in re.findall(r'base64,([^"]+)', page)]
    return "\n".join([re.sub(r'base64,[^"]+', "", page), Markup(page).striptags(), *embedded]).casefold()


@limit_examples(40)
@given(st.lists(st.integers(0, len(TEXT)), max_size=60).map(sorted))
def test_masking_does_not_depend_on_token_boundaries(offsets):
    tokens = [TEXT[start:end] for start, end in zip([0, *offsets], [*offsets, len(TEXT)], strict=True)]
    assert redact_tokens(tokens) == "Mail [email], call [phone] about card [number] with [key]. Thanks"


@pytest.mark.parametrize("identifier", [*IDENTIFIERS, f"{60 * 'q'}@zolmail.example"])
def test_no_part_of_a_truncated_identifier_remains(identifier):
    for length in range(1, len(identifier)):
        redacted = redact_tokens([30 * "and ", identifier[:length], TRUNCATION_MARKER])
        assert re.fullmatch(r"(and )+(\[\w+\] ?)+", redacted.removesuffix(TRUNCATION_MARKER))


def test_numbers_with_non_breaking_separators_are_masked():
    assert redact_tokens(["Call\u00a0415\u00a0555\u20110132."]) == "Call\u00a0[phone]."


def test_identifiers_are_absent_from_the_page_of_an_audit():
    run = create_run(
        create_normal_quantiles(20, 3),
        ids=20 * ["Ysolde Vantongeren"],
        distinctive_words={"member": ["zolmail"], "nonmember": []},
        commands=["mimir-dlm run --members from-86753091.jsonl"],
    )
    # A control that separates the sets makes the verdict list the distinctive words.
    run.controls["length"].scores = run.attacks["update"].scores
    highlights = 10 * [[(character, 0.5) for character in f"{TEXT}, YSOLDE VANTONGEREN"]]
    secrets = [*IDENTIFIERS, "quenby", "zolmail", "ysolde", "vantongeren", "86753091", run.texts["sha256"][0][:12]]
    plain_content = read_all_content(render_run_page(run.summary(), highlights=highlights))
    summary, redacted_highlights = Redactor().redact_run(run.summary(), highlights)
    content = read_all_content(render_run_page(summary, highlights=redacted_highlights))
    assert [secret for secret in secrets if secret.casefold() not in plain_content] == []
    assert [secret for secret in secrets if secret.casefold() in content] == []
    assert "about card [number] with [key]. thanks, [id]" in content
    assert summary.verdict.headline == run.summary().verdict.headline


def test_spans_and_ids_are_absent_from_the_page_of_an_extraction():
    member_ids = {str(row): [f"ysolde{row // 2}"] for row in range(20)}
    summary = create_extraction([2, 3], texts=20 * ["to quenby.r"], member_ids=member_ids).summary()
    plain_content = read_all_content(render_run_page(summary))
    content = read_all_content(render_run_page(Redactor().redact_extraction(summary)))
    assert all(secret in plain_content and secret not in content for secret in ("quenby", "ysolde"))
    assert "2 of 20 audited records, with 1 of 10 distinct ids" in content


def test_report_command_redacts_tokenized_and_truncated_texts(masked_fixture, run_cli, tmp_path):
    texts = ["w1 Kestrel-7 w2 quenby.roe@zolmail.example w3", f"{12 * 'w4 '}card 4111 1111 1111 1234"]
    members = write_jsonl(tmp_path / "members.jsonl", [{"text": text, "user": "ysolde"} for text in texts])
    inputs = {"members": members, "nonmembers": write_jsonl(tmp_path / "nonmembers.jsonl", ["w5 w6", "w7 w8"])}
    masked_fixture.audit("loss", out=tmp_path / "audit", id_column="user", max_length=16, **inputs)
    secrets, page = ["kestrel", "quenby", "card 4111", "ysolde"], tmp_path / "page.html"
    arguments = ["report", tmp_path / "audit", "--show_texts", "--out", page]
    run_cli(*arguments)
    assert [secret for secret in secrets if secret not in read_all_content(page.read_text())] == []
    assert "Add --redact" in run_cli(*arguments, "--pattern", "Kestrel", status=2)
    run_cli(*arguments, "--redact", "--pattern", r"Kestrel-\d")
    content = read_all_content(page.read_text())
    assert [secret for secret in secrets if secret in content] == []
    assert "w1 [masked] w2 [email] w3" in content
    assert "[masked] […]" in content
