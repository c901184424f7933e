"""The attack interface. An attack never calls a model: it yields queries and receives their results."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from mimir_dlm_plugin.core.capabilities import LOGITS_ACCESS, WEIGHTS_ACCESS, Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.options import check_options, option
from mimir_dlm_plugin.core.plugin_code import is_built_in, record_definition
from mimir_dlm_plugin.core.query import Steps

MAX_PASSES = 4096
"""The maximum number of forward passes per text and model that an attack's options may request."""


class Setup(Protocol):
    """The data available to `Attack.prepare`. The run records which data the attack used."""

    @property
    def pool(self) -> Sequence[Document]:
        """The distinct audited texts of both sets, in an order that is independent of their labels."""

    @property
    def mimir_config(self) -> dict[str, Any]:
        """The run's MIMIR config, or MIMIR's defaults."""

    @property
    def reference_roles(self) -> Sequence[str]:
        """With `Need.REFERENCE_SET`, the role of each reference."""

    def get_reference_membership(self, doc: Document) -> Sequence[bool]:
        """For each of `reference_roles`, return whether `shadow` recorded training it on `doc`, a text of `pool`."""

    def read(self, file: str) -> Iterator[Document]:
        """Yield the documents in the user-supplied `file`."""

    def examples(self, side: str, count: int, file: str = "") -> list[Document]:
        """Return `count` known "member" or "nonmember" texts from `file`, or else from the start of that audited set.

        Audited texts that this method returns are excluded from this attack's evaluation.
        """

    def provides(self, need: Need) -> bool:
        """Return whether all of the attack's models have the optional capability `need`."""

    def note(self, name: str, value: Any) -> None:
        """Store the JSON-serializable `value` under `name` in run.json."""


@dataclass(frozen=True)
class Attack(ABC):
    """Subclass as a frozen dataclass whose fields are the options. `list` prints the docstring's first line."""

    name: ClassVar[str]
    keyed_by_reference: ClassVar[bool] = False
    """Whether the result key includes the reference's label even if the run has a single reference."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not is_built_in(cls):
            record_definition(cls)

    def __post_init__(self) -> None:
        check_options(self, f"{self.name}:")

    def needs(self) -> Need:
        return Need.NOTHING

    def get_access(self) -> str:
        """Return what the attacker needs of the target. Hidden states and attention maps require its weights."""
        return WEIGHTS_ACCESS if self.needs() & (Need.WEIGHTS | Need.HIDDEN_STATES | Need.ATTENTION) else LOGITS_ACCESS

    def helpers(self) -> Mapping[str, str]:
        """Return the additional masked models that the attack queries: role -> hub name or directory."""
        return {}

    def get_shadow_directory(self) -> str:
        """With `Need.REFERENCE_SET`, return a `shadow` directory whose models replace the run's references."""
        return ""

    def prepare(self, setup: Setup) -> Self:
        """Return a copy with its `prepared()` fields set."""
        return self

    @abstractmethod
    def measure(self, doc: Document) -> Steps[Any]:
        """Return the text's score, where higher means member, or any picklable value if `aggregate` is overridden."""

    def aggregate(self, values: Sequence[Any]) -> Iterable[Any]:
        """Return one score for each of `values`, which `measure` returned for the distinct documents of both sets.

        Their order is independent of the labels, the order of the files and the process count.
        """
        return values


@dataclass(frozen=True)
class LearnedAttack(Attack):
    """An attack whose `measure` returns features, {"group/name": value}, for a classifier to score.

    The run supplies the labels: those of the target, with cross-validation, or those of shadow models.
    """

    classifier: str = option("xgboost", "xgboost, mlp, lightgbm, logistic, forest, or a `shadow` directory")
    importance: bool = option(True, "also refit with each feature group excluded")
