"""The options of the commands. Each field is a flag, and a keyword of the Python API."""

import datetime
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from mimir_dlm_plugin.core.errors import AuditError, format_choices
from mimir_dlm_plugin.core.options import check_options, get_option_fields, option
from mimir_dlm_plugin.settings.gates import validate_gate_options

OPTIONS_FIXED_BY_STORED_RUN = ("random_seed", "max_length", "revision")
_DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """How models are opened."""

    random_seed: int = option(0, "seeds masks, folds and splits", low=0, high=2**32 - 1)
    max_length: int | None = option(
        None, "truncate texts at this many tokens, special ones included (default: finetune.json's)", low=1
    )
    score_on: str = option(
        "auto",
        "all includes prompts; auto does so in an audit, unless labels or finetune.json exclude them",
        choices=("auto", "all", "response"),
    )
    chat_template: str = option(
        "auto", "put prompt and response columns into the chat template", choices=("auto", "on", "off")
    )
    template_date: str | None = option(None, "the YYYY-MM-DD that a chat template prints as today's date")
    revision: str | None = option(None, "the hub revision of --base_model")
    tokenizer: Any = option(None, "a tokenizer's name or directory, if not the model's own")
    lora_base: str | None = option(None, "a LoRA's base model, if not the one that it names")
    quantization: str = option(
        "auto",
        "how the base model was quantised in training, as in QLoRA; _double is bnb_4bit_use_double_quant",
        choices=("auto", "none", "nf4", "nf4_double", "fp4", "fp4_double", "int8"),
    )
    device: str | None = option(None, "cpu, cuda or cuda:N (default: a GPU if there is one)")
    ref_device: str | None = option(None, "a second device, for reference models")
    device_map: str | None = option(None, "split each model over GPUs: auto, balanced, or a JSON map")
    dtype: str = option(
        "auto",
        "auto is float32 on a CPU and the checkpoint's own on a GPU",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    mask_token_id: int | None = option(None, "the mask token, for a checkpoint that does not name it", low=0)
    shift_logits: bool | None = option(None, "row i-1 predicts token i, as in Dream")
    block_size: int | None = option(None, "a block-diffusion model's block; 0 for full attention", low=0, high=4096)
    trust_remote_code: bool = option(False, "run the code of a checkpoint of an unknown family")
    no_model_check: bool = option(False, "skip the check for a wrong mask id, shift or attention")
    cache_dir: str | None = option(None, "the cache directory for hub downloads")
    quiet: bool = option(False, "show no progress")

    def __post_init__(self) -> None:
        check_options(self, "--")
        if self.template_date is not None:
            try:
                datetime.date.fromisoformat(self.template_date)
            except ValueError:
                raise AuditError(f"--template_date must be YYYY-MM-DD, not {self.template_date!r}.") from None
        if self.device_map is not None and self.device_map not in _DEVICE_MAPS:
            try:
                dict(json.loads(self.device_map))
            except (TypeError, ValueError) as error:
                raise AuditError(
                    f"--device_map must be one of {', '.join(_DEVICE_MAPS)} or a JSON object, not {self.device_map!r}."
                ) from error


@dataclass(frozen=True, kw_only=True)
class EngineSettings(ModelSettings):
    """How queries are executed."""

    batch_size: int | None = option(None, "the most sequences in a batch (default: a token budget)", low=1)
    query_cache: str | None = option(None, "a cache of model outputs to share between runs (default: in --out)")
    one_model_at_a_time: bool = option(False, "never hold two models (default: only if they do not fit)")
    compile: str = option(
        "auto", "use torch.compile; auto does so for long runs on a GPU", choices=("auto", "on", "off")
    )


@dataclass(frozen=True, kw_only=True)
class AuditSettings(EngineSettings):
    """How the audit runs."""

    max_texts: int | None = option(None, "audit a random sample of this many texts from each side", low=1)
    no_controls: bool = option(False, "skip the checks that the two sets have one distribution")
    save_texts: bool = option(False, "keep the texts in the result files")
    show_texts: bool = option(False, "show the most exposed texts in the report")
    random_assignment: bool = option(False, "membership was assigned at random with probability 1/2: bound epsilon")
    fdr: float = option(0.05, "the false-discovery rate of `score`'s decisions", low=1e-6, high=0.5)
    dry_run: bool = option(False, "show the planned forward passes and stop")
    fail_above: str | None = option(None, "exit with 3 above METRIC=LIMIT, such as auc=0.6 or tpr@1%=0.05; repeats")

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_gate_options(self.fail_above, dry_run=self.dry_run)
        if self.max_texts and self.random_assignment:
            raise AuditError("The bound of --random_assignment needs every assigned text. Omit it or --max_texts.")


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """How a model is fine-tuned. The defaults are SAMA's, at a batch that fits one device."""

    epochs: int = option(4, "passes over the texts", low=1, high=10_000)
    learning_rate: float = option(5e-5, "AdamW's peak rate", low=0, high=1)
    batch_size: int = option(8, "texts per step and process", low=1)
    accumulate: int = option(1, "batches per update", low=1)
    schedule: str = option("linear", "the learning-rate schedule after the warm-up", choices=("linear", "constant"))
    warmup_steps: int = option(10, "updates over which the rate rises", low=0)
    weight_decay: float = option(0.1, "AdamW's decay, on matrices", low=0, high=10)
    loss_weight: str = option("1/t", "a token's weight at mask rate t", choices=("1/t", "none"))
    lora_rank: int = option(0, "train a LoRA of this rank; 0 trains every weight", low=0, high=8192)
    lora_alpha: int | None = option(None, "the LoRA's scale (default: twice the rank)", low=1)
    gradient_checkpointing: bool | None = option(None, "recompute activations to save memory (default: on a GPU)")
    checkpoint_minutes: float = option(30.0, "the interval at which a state to resume from is saved", low=0)

    def __post_init__(self) -> None:
        check_options(self, "--")

    def describe(self) -> dict[str, Any]:
        """Return the options that determine the trained weights."""
        options = asdict(self)
        del options["gradient_checkpointing"], options["checkpoint_minutes"]
        return options


@dataclass(frozen=True, kw_only=True)
class ColumnSettings:
    """How users' files are read."""

    text_column: str | None = option(None, "the column of the texts or responses (default: by its name)")
    prompt_column: str | None = option(None, "the column of the prompts (default: by its name)")
    label_column: str = option("label", "the column that says member or not, in --texts")
    id_column: str | None = option(None, "the column of record or person IDs, by which the report counts and lists")
    encoding: str | None = option(None, "for text files that are not Unicode, such as cp1252")

    def __post_init__(self) -> None:
        check_options(self, "--")


def split_options(options: Mapping[str, Any], *settings_classes: type) -> list[Any]:
    """Return one object of each class. An option that two classes have goes to the first."""
    remaining, objects = dict(options), []
    for settings_class in settings_classes:
        names = [name for name in get_option_fields(settings_class) if name in remaining]
        objects.append(settings_class(**{name: remaining.pop(name) for name in names}))
    if remaining:
        name = next(iter(remaining))
        accepted = [option_name for cls in settings_classes for option_name in get_option_fields(cls)]
        raise AuditError(f"There is no option {name!r}. {format_choices(name, accepted)}")
    return objects
