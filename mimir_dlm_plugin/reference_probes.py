"""The base class of attacks that compare the target with a set of reference models."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mimir_dlm_plugin.core.attack import Setup
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import option, prepared
from mimir_dlm_plugin.core.query import TARGET, Steps
from mimir_dlm_plugin.core.types import Array
from mimir_dlm_plugin.probes import CoveringAttack, together

log = logging.getLogger("mimir_dlm")


class ReferenceLogProbs(NamedTuple):
    """One document's log probabilities. The last axis of each array follows `positions`."""

    positions: Array
    target: Array
    in_models: Array
    """One row for each reference that was trained on the document. It has no rows if the attack is offline."""
    out_models: Array
    """One row for each reference that was not."""


@dataclass(frozen=True)
class ReferenceSetAttack(CoveringAttack):
    """Measures every model on the same masks. A subclass implements `aggregate` over `ReferenceLogProbs`.

    Every text uses the same number of IN and of OUT models, so that the noise in its score does not depend on it.
    """

    online: bool = option(False, "also use the references that were trained on the text")
    shadows: str = option("", "a `shadow` directory of references (default: every --ref_model)")
    roles_by_seed: Mapping[int, tuple[list[str], list[str]]] = prepared()
    """The roles of each document's IN models and OUT models."""

    def needs(self) -> Need:
        return Need.REFERENCE_SET

    def get_shadow_directory(self) -> str:
        return self.shadows

    def check_model_counts(self, in_count: int, out_count: int) -> None:
        """Raise `AuditError` if the options need more IN or OUT models for each text."""

    def prepare(self, setup: Setup) -> Self:
        roles = np.array(setup.reference_roles)
        is_trained = np.array([setup.get_reference_membership(doc) for doc in setup.pool])
        in_counts, out_counts = is_trained.sum(1), (~is_trained).sum(1)
        if not out_counts.all():
            raise AuditError(
                f"{self.name} needs a reference that was not trained on the text, but {np.sum(out_counts == 0)} of "
                f"{len(out_counts)} texts may have been in the training set of all {len(roles)} references. Run "
                f"`mimir-dlm shadow --attack {self.name} --shadows 4` with a new --out."
            )
        if self.online and not in_counts.all():
            raise AuditError(
                f"{self.name}:online=true needs a reference that was trained on the text, but "
                f"{np.sum(in_counts == 0)} of {len(in_counts)} texts have no record of one. Run `mimir-dlm shadow "
                f"--attack {self.name}` with a --pool that contains all audited texts, and pass shadows=DIR."
            )
        in_count, out_count = int(in_counts.min()) if self.online else 0, int(out_counts.min())
        self.check_model_counts(in_count, out_count)
        if out_counts.max() > out_count + 1:
            log.warning(
                "%s uses %d of %d references as OUT models, because the others were trained on some audited texts.",
                *(self.name, out_count, len(roles)),
            )
        setup.note("models_per_text", {"in": in_count, "out": out_count})
        roles_by_seed = {
            doc.seed: (roles[row][:in_count].tolist(), roles[~row][:out_count].tolist())
            for doc, row in zip(setup.pool, is_trained, strict=True)
        }
        return replace(self, roles_by_seed=roles_by_seed)

    def measure(self, doc: Document) -> Steps[ReferenceLogProbs]:
        in_roles, out_roles = self.roles_by_seed[doc.seed]
        steps = (self.per_token(doc, role=role) for role in (TARGET, *in_roles, *out_roles))
        log_probs = np.array((yield from together(*steps)))
        return ReferenceLogProbs(doc.positions, log_probs[0], *np.split(log_probs[1:], [len(in_roles)]))
