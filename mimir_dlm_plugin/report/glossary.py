"""The definition of each term that the HTML pages use. The manual's glossary is checked against `TERMS`."""

import re
from typing import NamedTuple

from markupsafe import Markup


class Term(NamedTuple):
    pattern: str
    """A case-insensitive regular expression that matches the term in a page's text."""
    definition: str


TERMS = {
    "Target": Term(r"target", "The fine-tuned model that is audited."),
    "Reference": Term(
        r"reference", "The model as it was before fine-tuning. It shows what is predictable without the training."
    ),
    "Member": Term(r"(?<!non-)members?", "A record that the target was trained on."),
    "Non-member": Term(r"non-?members?", "A record of the same kind that the target was not trained on."),
    "Text in question": Term(r"texts? in question", "A record whose membership is unknown, and which `score` tests."),
    "Distinct record": Term(r"distinct (records?|members?|texts?)", "A record with all its copies, counted once."),
    "Attack": Term(r"attacks?", "A test that gives each record a score, which is meant to be higher for members."),
    "Control": Term(
        r"controls?",
        "A comparison that training cannot have affected. It shows how much of a result has another cause.",
    ),
    "At risk": Term(
        r"at risk",
        "Said of a record that a leaking model gives away: the best attack scores it above 99% of the non-members, it "
        "scores as a memorised record does, `score` declares it a member, or the model reproduces a part of it.",
    ),
    "Gate": Term(r"gates?", "An upper limit on a metric, set with `--fail_above`, that a model must meet for release."),
    "AUC": Term(
        r"auc",
        "Area under the ROC curve: the probability that a random member scores higher than a random non-member. "
        "0.5 is guessing, and 1 is always right.",
    ),
    "TPR": Term(
        r"tpr|true-positive rate",
        "True-positive rate: the fraction of members that score above a threshold. `tpr@1%` is its value at 1% FPR.",
    ),
    "FPR": Term(
        r"fpr|false[- ]positives?",
        "False-positive rate: the fraction of non-members that score above the threshold, as if they were members.",
    ),
    "ROC curve": Term(r"roc", "The TPR against the FPR, for every threshold. The diagonal is guessing."),
    "95% interval": Term(
        r"95% (intervals?|confidence|bands?)|\d+%? \[-?\d+",
        "A range, shown in brackets, that contains the true value in 95% of audits. It covers the choice of records, "
        "and not the variation between training runs.",
    ),
    "p-value": Term(
        r"p-values?|p(?= <?= )|(paired|set,) p",
        "The probability of a result at least this strong if there were no real effect.",
    ),
    "False-discovery rate": Term(
        r"false-discovery rate", "The expected fraction of the flagged texts that are in fact non-members."
    ),
    "Flagged": Term(r"flagged", "Declared a member, at the false-discovery rate `--fdr`."),
    "Outlier": Term(r"outliers?", "A record that scores far above all non-members, as a memorised record does."),
    "Token": Term(r"tokens?", "A word or a part of a word: the unit in which a model reads text."),
    "Loss": Term(r"loss(es)?", "A model's error in predicting a text, in nats per token. Lower is better."),
    "Held-out loss": Term(r"held-out loss", "The mean loss on the non-members. It measures quality, and not privacy."),
    "Pass": Term(r"passes(?= per| are)|forward pass(es)?", "One evaluation of a model on one text: the unit of cost."),
    "Access": Term(
        r"access(?= knows| is )",
        "What an attack reads of the target: its predicted probabilities (logits), or its weights.",
    ),
    "Knows": Term(r"knows", "Which records' membership an attack is told in advance. No labels means none."),
    "Mask ratio": Term(r"mask ratio", "The fraction of a text's tokens that are hidden from the model."),
    "Differential privacy": Term(
        r"differential[- ]privacy",
        "A way of training with added noise that provably limits how much any one record can change the model.",
    ),
    "Epsilon": Term(
        r"(dp_)?epsilon",
        "The limit that differential privacy sets; lower is more private, and delta is the probability that it fails. "
        "An audit can show that epsilon is high, but never that it is low.",
    ),
    "f-DP estimate": Term(r"f-dp", "An estimate of epsilon that assumes Gaussian noise. It is not a bound."),
    "Canary": Term(
        r"canary|canaries|artificial (records?|secrets)",
        "An artificial record with a random secret, added to the training data.",
    ),
    "Extraction": Term(
        r"extract(ion|ed|able)", "Making a model reproduce a hidden part of a record from the text around it."
    ),
    "Span": Term(r"spans?", "The part of a record that an extraction hides: an identifier, or a window."),
    "Window": Term(r"windows?", "A sequence of consecutive tokens of a text."),
    "Decoy": Term(
        r"decoys?", "A random value in the format of a true identifier, which the target was not trained on."
    ),
    "Exposure": Term(
        r"exposure",
        "How highly a model ranks a true identifier among its decoys, in bits: about 1.4 for an unseen random value.",
    ),
    "Fingerprint": Term(
        r"fingerprints?|sha-256", "A hash that identifies a model, a record or a set of records, such as SHA-256."
    ),
}


class Glossary:
    """Tracks the terms that one page has defined so far."""

    def __init__(self) -> None:
        self._undefined_terms = dict(TERMS)

    def take_new_definitions(self, html: str) -> dict[str, str]:
        """Return the undefined terms that `html` uses, directly or through a definition, and mark them as defined."""
        text, definitions = Markup(str(html).replace("<", " <")).striptags(), dict[str, str]()
        while names := [
            name
            for name, term in self._undefined_terms.items()
            if re.search(rf"(?i)(?<![a-z_])({term.pattern})\b", text)
        ]:
            definitions |= {name: self._undefined_terms.pop(name).definition for name in names}
            text = " ".join(definitions.values())
        return {name: definitions[name] for name in TERMS if name in definitions}
