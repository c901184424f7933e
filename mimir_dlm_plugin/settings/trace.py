"""The options of `trace`."""

from dataclasses import dataclass

from mimir_dlm_plugin.core.options import check_options, option


@dataclass(frozen=True, kw_only=True)
class TraceSettings:
    """What is traced."""

    row: int = option(1, "the 1-based row of --texts to trace", low=1)
    show_texts: bool = option(False, "print each query's text, and results that may be token ids")

    def __post_init__(self) -> None:
        check_options(self, "--")
