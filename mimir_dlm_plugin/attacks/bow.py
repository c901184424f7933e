"""Bag of words (Das et al., 2024), with the SAMA paper's settings. It never queries the model.

If it separates the sets, they differ for reasons unrelated to training. The terms are selected on both sets together,
without labels. The forest is XGBoost's, which serializes without pickle.
"""

import contextlib
import hashlib
from dataclasses import dataclass, replace
from typing import Any, Self

lazy from sklearn.feature_extraction.text import TfidfVectorizer

from mimir_dlm_plugin.core.attack import LearnedAttack, Setup
from mimir_dlm_plugin.core.capabilities import NO_ACCESS
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import option, prepared
from mimir_dlm_plugin.core.query import Steps


@dataclass(frozen=True)
class BagOfWords(LearnedAttack):
    """A model-independent classifier on TF-IDF word features."""

    name = "bow"
    classifier: str = option("forest", "xgboost, mlp, lightgbm, logistic or forest")
    features: Any = prepared()
    row_by_seed: dict[int, int] = prepared()
    feature_names: tuple[str, ...] = prepared()

    def get_access(self) -> str:
        return NO_ACCESS

    def prepare(self, setup: Setup) -> Self:
        # scikit-learn raises if no word is frequent enough; the attack then has no features.
        with contextlib.suppress(ValueError):
            vectorizer = TfidfVectorizer(max_features=5000, min_df=0.05)
            features = vectorizer.fit_transform(doc.text for doc in setup.pool)
            terms = vectorizer.get_feature_names_out()
            # Feature names are written to result files, so they contain a hash of the vocabulary and none of its words.
            vocabulary_hash = hashlib.sha256(" ".join(terms).encode()).hexdigest()[:8]
            return replace(
                self,
                features=features,
                row_by_seed={doc.seed: row for row, doc in enumerate(setup.pool)},
                feature_names=tuple(f"{vocabulary_hash}/{column}" for column in range(len(terms))),
            )
        return self

    def measure(self, doc: Document) -> Steps[dict[str, float]]:
        yield from ()
        if self.features is None:
            return {"none/0": 0.0}
        values = self.features[self.row_by_seed[doc.seed]].toarray()[0].tolist()
        return dict(zip(self.feature_names, values, strict=True))
