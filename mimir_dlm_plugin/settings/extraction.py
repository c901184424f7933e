"""The options of `split` and `extract`."""

import re
from dataclasses import dataclass

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import check_options, option
from mimir_dlm_plugin.settings.gates import validate_gate_options
from mimir_dlm_plugin.settings.options import EngineSettings

_MAX_REPETITIONS = 256
SPAN_FLAGS = ("detector", "pattern", "secret_column", "method")
"""The flags of `extract` that may be repeated."""


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """How the texts are divided."""

    holdout_fraction: float = option(0.5, "the expected fraction of non-members; as many are members", low=0, high=0.5)
    canaries: int = option(0, "the number of canaries; each is trained on with probability 1/2", low=0, high=20_000)
    canary_repetitions: str = option("1,1,4,16", "the copies of successive canaries, cyclically")
    random_seed: int = option(0, "seeds the assignment and the canaries", low=0, high=2**32 - 1)

    def __post_init__(self) -> None:
        if isinstance(self.canary_repetitions, list | tuple):
            object.__setattr__(self, "canary_repetitions", ",".join(map(str, self.canary_repetitions)))
        check_options(self, "--")
        is_list = re.fullmatch(r" *[1-9]\d{0,5} *(, *[1-9]\d{0,5} *)*", self.canary_repetitions)
        if not is_list or max(self.repetitions) > _MAX_REPETITIONS:
            raise AuditError(
                f"--canary_repetitions must be integers from 1 to {_MAX_REPETITIONS}, such as 1,4,16, not "
                f"{self.canary_repetitions!r}."
            )

    @property
    def repetitions(self) -> list[int]:
        return list(map(int, self.canary_repetitions.split(",")))


@dataclass(frozen=True, kw_only=True)
class ExtractionSettings(EngineSettings):
    """How the extraction runs."""

    context: str = option(
        "auto",
        "the text that is visible around a span; auto is both for secrets and all for windows",
        choices=("auto", "prefix", "suffix", "both", "all"),
    )
    window_length: int = option(16, "the tokens of a window, and at most half of a text", low=4, high=256)
    windows_per_text: int = option(1, "the number of windows in each text", low=1, high=64)
    ner_model: str = option("dslim/bert-base-NER", "the token-classification model of --detector name")
    show_texts: bool = option(False, "write the spans' text to extraction.csv and the report")
    dry_run: bool = option(False, "show the planned forward passes and stop")
    fail_above: str | None = option(None, "exit with 3 above extracted=N or, with canaries, epsilon=X; repeats")

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_gate_options(self.fail_above, dry_run=self.dry_run)
