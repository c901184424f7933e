"""The options of `finetune` that reduce leakage."""

import importlib.util
from dataclasses import dataclass

from mimir_dlm_plugin.core.errors import AuditError
from mimir_dlm_plugin.core.options import check_options, get_option_fields, option


@dataclass(frozen=True, kw_only=True)
class DefenceSettings:
    """Defences against leakage."""

    deduplicate: bool = option(False, "train on only the first of each group of copies and near-duplicates")
    goldfish: int | None = option(None, "omit one token in this many from the loss, such as 4", low=2, high=1024)
    eval_steps: int | None = option(
        None, "updates between evaluations on --validation (default: a quarter of an epoch)", low=1
    )
    early_stopping_rounds: int = option(4, "stop after this many evaluations without a lower validation loss", low=1)
    dp_epsilon: float | None = option(None, "train with DP-SGD, at this epsilon for one record", low=0.1, high=50)
    dp_delta: float | None = option(
        None, "DP-SGD's delta (default: 1e-5, or 0.1 / records if that is lower)", low=1e-10, high=0.01
    )
    dp_max_grad_norm: float = option(0.1, "the norm to which DP-SGD clips each record's gradient", low=1e-4, high=1e4)

    def __post_init__(self) -> None:
        check_options(self, "--")
        if self.dp_epsilon is None:
            self.reject_options("dp_delta", "dp_max_grad_norm", required_flag="--dp_epsilon")
        elif importlib.util.find_spec("opacus") is None:
            raise AuditError('--dp_epsilon requires Opacus. Install it with: pip install "mimir-dlm-plugin[dp]"')

    def reject_options(self, *names: str, required_flag: str) -> None:
        """Raise an error if one of `names` is set, because the user would expect a defence that is not applied."""
        for name in names:
            if getattr(self, name) != get_option_fields(self)[name].default:
                raise AuditError(f"--{name} has no effect without {required_flag}. Add {required_flag}.")
