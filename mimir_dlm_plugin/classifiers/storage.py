"""The file that `shadow` writes: classifiers, their features' names, and hashes of the pool."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mimir_dlm_plugin.classifiers.estimators import CLASSIFIER_TYPES, Classifier
from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.records import ModelDescription
from mimir_dlm_plugin.utils.stored_formats import CLASSIFIER_FORMAT

CLASSIFIER_FILENAME = CLASSIFIER_FORMAT.filename
# The options that configure the classifier and do not affect the features.
_CLASSIFIER_OPTIONS = ("classifier", "importance")


@dataclass(frozen=True)
class SavedClassifier:
    attack: str
    options: dict[str, Any]
    feature_names: list[str]
    classifier: Classifier
    importance: dict[str, list[float]]

    @property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()


def get_feature_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _CLASSIFIER_OPTIONS}


def compute_feature_set_key(attack: str, options: dict[str, Any]) -> str:
    """Return the key by which an audit selects a classifier. A shadow directory has one classifier per key."""
    return json.dumps([attack, get_feature_options(options)], sort_keys=True)


@dataclass(frozen=True)
class ShadowFile:
    base_model: ModelDescription
    max_length: int | None
    pool: list[str]
    classifiers: list[SavedClassifier]

    def write(self, directory: Path) -> None:
        CLASSIFIER_FORMAT.write(directory, asdict(self))

    @classmethod
    def read(cls, directory: Path) -> ShadowFile:
        if not (directory / CLASSIFIER_FILENAME).exists():
            raise AuditError(
                f"classifier={directory} is neither one of {', '.join(CLASSIFIER_TYPES)} nor a directory with the "
                f"{CLASSIFIER_FILENAME} "
                "that `mimir-dlm shadow` writes."
            )
        with CLASSIFIER_FORMAT.read(directory) as content:
            classifiers = [
                SavedClassifier(**fields | {"classifier": Classifier(**fields["classifier"])})
                for fields in content.pop("classifiers")
            ]
            return cls(**content, classifiers=classifiers)

    def find(self, attack: str, options: dict[str, Any]) -> SavedClassifier:
        """Return the first classifier for `attack` that matches every feature option in `options`."""
        requested_options = {name: str(value) for name, value in get_feature_options(options).items()}
        for classifier in self.classifiers:
            if classifier.attack == attack and all(
                str(classifier.options.get(name)) == requested_options[name] for name in requested_options
            ):
                return classifier
        available = "; ".join(f"{classifier.attack} with {classifier.options}" for classifier in self.classifiers)
        raise AuditError(
            f"No saved classifier matches {attack} with {requested_options}; the saved classifiers are for "
            f"{available}. Run `mimir-dlm shadow` with this attack and these options."
        )
