"""Target-independent controls. If a control separates the sets, an attack's AUC is no evidence of a leak."""

from dataclasses import dataclass

from mimir_dlm_plugin.classifiers.cross_validation import FOLD_COUNT
from mimir_dlm_plugin.core.attack import Attack
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.query import REFERENCE, TARGET, Steps
from mimir_dlm_plugin.models.model import Model
from mimir_dlm_plugin.probes import CoveringAttack
from mimir_dlm_plugin.runs.model_set import AttackBinding
from mimir_dlm_plugin.runs.specs import Spec, parse_spec
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.scopes import PROMPT, RESPONSE, get_causal_scope


@dataclass(frozen=True)
class UntunedLoss(CoveringAttack):
    """The reference model's loss, which shares its forward passes with `ref`."""

    name = "loss"

    def needs(self) -> Need:
        return Need.REFERENCE

    def measure(self, doc: Document) -> Steps[float]:
        return -(yield from self.loss(doc.under(REFERENCE), REFERENCE))


@dataclass(frozen=True)
class TokenCount(Attack):
    """The number of scored tokens. Most scores depend on it."""

    name = "length"

    def measure(self, doc: Document) -> Steps[float]:
        yield from ()
        return len(doc.positions)


def bind_controls(target: Model, references: dict[str, Model], corpus: Corpus) -> list[AttackBinding]:
    bindings = []
    for scope in (RESPONSE, PROMPT):
        if scope not in corpus.scopes or not corpus.count_minority_class(scope):
            continue
        unscoped_bindings = []
        if corpus.count_minority_class(scope) >= FOLD_COUNT:
            unscoped_bindings.append(AttackBinding("bag of words", parse_spec("bow"), {TARGET: target}))
        unscoped_bindings.append(AttackBinding("length", Spec(TokenCount(), "length"), {TARGET: target}))
        for label, reference in references.items():
            key = f"loss on {label}"
            unscoped_bindings.append(
                AttackBinding(key, Spec(UntunedLoss(), key), {TARGET: target, REFERENCE: reference}, label)
            )
        bindings += [binding.with_scope(scope) for binding in unscoped_bindings]
        if (causal_scope := get_causal_scope(scope)) in corpus.scopes:
            bindings += [binding.with_scope(causal_scope) for binding in unscoped_bindings if binding.reference]
    return bindings
