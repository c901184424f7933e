"""Zlib (Carlini et al., 2021), as MIMIR defines it. Only the part of a text that is scored is compressed."""

import zlib
from dataclasses import dataclass

from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.query import Steps
from mimir_dlm_plugin.probes import CoveringAttack


@dataclass(frozen=True)
class Zlib(CoveringAttack):
    """The loss divided by the text's compressed size."""

    name = "zlib"

    def measure(self, doc: Document) -> Steps[float]:
        return -(yield from self.loss(doc)) / len(zlib.compress(doc.text.encode()))
