# Generated from the signatures and the settings classes by tests/generate_stub.py. Do not edit.
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from mimir_dlm_plugin.api import Attacks, PathLike, load_run
from mimir_dlm_plugin.callback import AuditCallback as _AuditCallback
from mimir_dlm_plugin.core.attack import Attack, LearnedAttack, Setup
from mimir_dlm_plugin.core.capabilities import Need
from mimir_dlm_plugin.core.document import Document
from mimir_dlm_plugin.core.errors import AuditError, GateError
from mimir_dlm_plugin.core.extraction import ExtractionMethod, Span
from mimir_dlm_plugin.core.hooks import hookimpl
from mimir_dlm_plugin.core.options import option, prepared
from mimir_dlm_plugin.core.query import REFERENCE, TARGET, Query, Steps
from mimir_dlm_plugin.core.token_scores import TokenScore
from mimir_dlm_plugin.data.sources import Source
from mimir_dlm_plugin.data.split_record import SplitRecord
from mimir_dlm_plugin.notebook.results import ExtractionRun, ExtractionSummary, Run, Summary, SweepSummary
from mimir_dlm_plugin.probes import CoveringAttack
from mimir_dlm_plugin.reference_probes import ReferenceSetAttack
from mimir_dlm_plugin.report.trace import Trace

__all__ = [
    "REFERENCE",
    "TARGET",
    "Attack",
    "AuditCallback",
    "AuditError",
    "CoveringAttack",
    "Document",
    "ExtractionMethod",
    "ExtractionRun",
    "ExtractionSummary",
    "GateError",
    "LearnedAttack",
    "Need",
    "Query",
    "ReferenceSetAttack",
    "Run",
    "Setup",
    "Span",
    "SplitRecord",
    "Steps",
    "Summary",
    "SweepSummary",
    "TokenScore",
    "Trace",
    "add",
    "audit",
    "extract",
    "finetune",
    "hookimpl",
    "load_run",
    "option",
    "prepared",
    "score",
    "shadow",
    "split",
    "sweep",
    "trace",
    "write_report",
]

class AuditCallback(_AuditCallback):
    """Audits the model at each evaluation, or at each checkpoint if there is none, and after the last step.

    The arguments are those of `audit`. Without `ref_model`, the reference is a LoRA's base, or else the weights at the
    start of training. `out` defaults to the trainer's `output_dir` with the suffix `-audit`. With `fail_above`,
    training stops once a metric is shown to be above its limit, unless `stop_at_gate` is False."""
    def __init__(
        self,
        members: Source,
        nonmembers: Source,
        *,
        ref_model: Any = None,
        attacks: Attacks = (),
        out: PathLike | None = None,
        stop_at_gate: bool = True,
        random_seed: int = 0,
        max_length: int | None = None,
        score_on: Literal["auto", "all", "response"] = "auto",
        chat_template: Literal["auto", "on", "off"] = "auto",
        template_date: str | None = None,
        tokenizer: Any = None,
        ref_device: str | None = None,
        mask_token_id: int | None = None,
        shift_logits: bool | None = None,
        block_size: int | None = None,
        trust_remote_code: bool = False,
        no_model_check: bool = False,
        cache_dir: PathLike | None = None,
        quiet: bool = False,
        batch_size: int | None = None,
        query_cache: PathLike | None = None,
        one_model_at_a_time: bool = False,
        compile: Literal["auto", "on", "off"] = "auto",
        max_texts: int | None = None,
        no_controls: bool = False,
        save_texts: bool = False,
        show_texts: bool = False,
        random_assignment: bool = False,
        fdr: float = 0.05,
        fail_above: str | None = None,
        text_column: str | None = None,
        prompt_column: str | None = None,
        label_column: str = "label",
        id_column: str | None = None,
        encoding: str | None = None,
    ) -> None: ...

def add(
    run_directory: PathLike,
    attacks: Attacks,
    *,
    base_model: Any = None,
    ref_model: Any = None,
    score_on: Literal["auto", "all", "response"] = "auto",
    chat_template: Literal["auto", "on", "off"] = "auto",
    template_date: str | None = None,
    tokenizer: Any = None,
    lora_base: PathLike | None = None,
    quantization: Literal["auto", "none", "nf4", "nf4_double", "fp4", "fp4_double", "int8"] = "auto",
    device: str | None = None,
    ref_device: str | None = None,
    device_map: str | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    mask_token_id: int | None = None,
    shift_logits: bool | None = None,
    block_size: int | None = None,
    trust_remote_code: bool = False,
    no_model_check: bool = False,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
    batch_size: int | None = None,
    query_cache: PathLike | None = None,
    one_model_at_a_time: bool = False,
    compile: Literal["auto", "on", "off"] = "auto",
    max_texts: int | None = None,
    no_controls: bool = False,
    save_texts: bool = False,
    show_texts: bool = False,
    random_assignment: bool = False,
    fdr: float = 0.05,
    dry_run: bool = False,
    fail_above: str | None = None,
) -> Run:
    """Add attacks to a finished mimir-dlm or MIMIR run. Pass the models only if their locations have changed.

    Options, which have the names of the flags:
        score_on: all includes prompts; auto does so in an audit, unless labels or finetune.json exclude them
        chat_template: put prompt and response columns into the chat template
        template_date: the YYYY-MM-DD that a chat template prints as today's date
        tokenizer: a tokenizer's name or directory, if not the model's own
        lora_base: a LoRA's base model, if not the one that it names
        quantization: how the base model was quantised in training, as in QLoRA; _double is
            bnb_4bit_use_double_quant
        device: cpu, cuda or cuda:N (default: a GPU if there is one)
        ref_device: a second device, for reference models
        device_map: split each model over GPUs: auto, balanced, or a JSON map
        dtype: auto is float32 on a CPU and the checkpoint's own on a GPU
        mask_token_id: the mask token, for a checkpoint that does not name it
        shift_logits: row i-1 predicts token i, as in Dream
        block_size: a block-diffusion model's block; 0 for full attention
        trust_remote_code: run the code of a checkpoint of an unknown family
        no_model_check: skip the check for a wrong mask id, shift or attention
        cache_dir: the cache directory for hub downloads
        quiet: show no progress
        batch_size: the most sequences in a batch (default: a token budget)
        query_cache: a cache of model outputs to share between runs (default: in --out)
        one_model_at_a_time: never hold two models (default: only if they do not fit)
        compile: use torch.compile; auto does so for long runs on a GPU
        max_texts: audit a random sample of this many texts from each side
        no_controls: skip the checks that the two sets have one distribution
        save_texts: keep the texts in the result files
        show_texts: show the most exposed texts in the report
        random_assignment: membership was assigned at random with probability 1/2: bound epsilon
        fdr: the false-discovery rate of `score`'s decisions
        dry_run: show the planned forward passes and stop
        fail_above: exit with 3 above METRIC=LIMIT, such as auc=0.6 or tpr@1%=0.05; repeats"""

def audit(
    base_model: Any,
    members: Source,
    nonmembers: Source | None = None,
    *,
    ref_model: Any = None,
    attacks: Attacks = (),
    out: PathLike | None = None,
    random_seed: int = 0,
    max_length: int | None = None,
    score_on: Literal["auto", "all", "response"] = "auto",
    chat_template: Literal["auto", "on", "off"] = "auto",
    template_date: str | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    lora_base: PathLike | None = None,
    quantization: Literal["auto", "none", "nf4", "nf4_double", "fp4", "fp4_double", "int8"] = "auto",
    device: str | None = None,
    ref_device: str | None = None,
    device_map: str | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    mask_token_id: int | None = None,
    shift_logits: bool | None = None,
    block_size: int | None = None,
    trust_remote_code: bool = False,
    no_model_check: bool = False,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
    batch_size: int | None = None,
    query_cache: PathLike | None = None,
    one_model_at_a_time: bool = False,
    compile: Literal["auto", "on", "off"] = "auto",
    max_texts: int | None = None,
    no_controls: bool = False,
    save_texts: bool = False,
    show_texts: bool = False,
    random_assignment: bool = False,
    fdr: float = 0.05,
    dry_run: bool = False,
    fail_above: str | None = None,
    text_column: str | None = None,
    prompt_column: str | None = None,
    label_column: str = "label",
    id_column: str | None = None,
    encoding: str | None = None,
) -> Run | Any:
    """Score known members and non-members. A model is a hub name, a directory or a loaded model.

    `ref_model` may be a list. Nothing is written unless `out` is given. A failed `fail_above` raises `GateError`.
    Returns a `Run`; without `nonmembers`, an `ExtractionRun` that also tests the identifiers against decoys.

    Options, which have the names of the flags:
        random_seed: seeds masks, folds and splits
        max_length: truncate texts at this many tokens, special ones included (default: finetune.json's)
        score_on: all includes prompts; auto does so in an audit, unless labels or finetune.json exclude them
        chat_template: put prompt and response columns into the chat template
        template_date: the YYYY-MM-DD that a chat template prints as today's date
        revision: the hub revision of --base_model
        tokenizer: a tokenizer's name or directory, if not the model's own
        lora_base: a LoRA's base model, if not the one that it names
        quantization: how the base model was quantised in training, as in QLoRA; _double is
            bnb_4bit_use_double_quant
        device: cpu, cuda or cuda:N (default: a GPU if there is one)
        ref_device: a second device, for reference models
        device_map: split each model over GPUs: auto, balanced, or a JSON map
        dtype: auto is float32 on a CPU and the checkpoint's own on a GPU
        mask_token_id: the mask token, for a checkpoint that does not name it
        shift_logits: row i-1 predicts token i, as in Dream
        block_size: a block-diffusion model's block; 0 for full attention
        trust_remote_code: run the code of a checkpoint of an unknown family
        no_model_check: skip the check for a wrong mask id, shift or attention
        cache_dir: the cache directory for hub downloads
        quiet: show no progress
        batch_size: the most sequences in a batch (default: a token budget)
        query_cache: a cache of model outputs to share between runs (default: in --out)
        one_model_at_a_time: never hold two models (default: only if they do not fit)
        compile: use torch.compile; auto does so for long runs on a GPU
        max_texts: audit a random sample of this many texts from each side
        no_controls: skip the checks that the two sets have one distribution
        save_texts: keep the texts in the result files
        show_texts: show the most exposed texts in the report
        random_assignment: membership was assigned at random with probability 1/2: bound epsilon
        fdr: the false-discovery rate of `score`'s decisions
        dry_run: show the planned forward passes and stop
        fail_above: exit with 3 above METRIC=LIMIT, such as auc=0.6 or tpr@1%=0.05; repeats
        text_column: the column of the texts or responses (default: by its name)
        prompt_column: the column of the prompts (default: by its name)
        label_column: the column that says member or not, in --texts
        id_column: the column of record or person IDs, by which the report counts and lists
        encoding: for text files that are not Unicode, such as cp1252"""

def extract(
    base_model: Any = None,
    members: Source | None = None,
    nonmembers: Source | None = None,
    *,
    target_model: Any = None,
    ref_model: Any = None,
    out: PathLike | None = None,
    detector: str | Sequence[str] = (),
    pattern: str | Sequence[str] = (),
    secret_column: str | Sequence[str] = (),
    method: str | ExtractionMethod | Sequence[str | ExtractionMethod] = (),
    random_seed: int = 0,
    max_length: int | None = None,
    score_on: Literal["auto", "all", "response"] = "auto",
    chat_template: Literal["auto", "on", "off"] = "auto",
    template_date: str | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    lora_base: PathLike | None = None,
    quantization: Literal["auto", "none", "nf4", "nf4_double", "fp4", "fp4_double", "int8"] = "auto",
    device: str | None = None,
    ref_device: str | None = None,
    device_map: str | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    mask_token_id: int | None = None,
    shift_logits: bool | None = None,
    block_size: int | None = None,
    trust_remote_code: bool = False,
    no_model_check: bool = False,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
    batch_size: int | None = None,
    query_cache: PathLike | None = None,
    one_model_at_a_time: bool = False,
    compile: Literal["auto", "on", "off"] = "auto",
    context: Literal["auto", "prefix", "suffix", "both", "all"] = "auto",
    window_length: int = 16,
    windows_per_text: int = 1,
    ner_model: str = "dslim/bert-base-NER",
    show_texts: bool = False,
    dry_run: bool = False,
    fail_above: str | None = None,
    text_column: str | None = None,
    prompt_column: str | None = None,
    label_column: str = "label",
    id_column: str | None = None,
    encoding: str | None = None,
) -> ExtractionRun:
    """Try to recover the members' secrets and windows. `target_model` is an alias of `base_model`.

    `detector`, `pattern`, `secret_column` and `method` each take one value or a list.

    Options, which have the names of the flags:
        random_seed: seeds masks, folds and splits
        max_length: truncate texts at this many tokens, special ones included (default: finetune.json's)
        score_on: all includes prompts; auto does so in an audit, unless labels or finetune.json exclude them
        chat_template: put prompt and response columns into the chat template
        template_date: the YYYY-MM-DD that a chat template prints as today's date
        revision: the hub revision of --base_model
        tokenizer: a tokenizer's name or directory, if not the model's own
        lora_base: a LoRA's base model, if not the one that it names
        quantization: how the base model was quantised in training, as in QLoRA; _double is
            bnb_4bit_use_double_quant
        device: cpu, cuda or cuda:N (default: a GPU if there is one)
        ref_device: a second device, for reference models
        device_map: split each model over GPUs: auto, balanced, or a JSON map
        dtype: auto is float32 on a CPU and the checkpoint's own on a GPU
        mask_token_id: the mask token, for a checkpoint that does not name it
        shift_logits: row i-1 predicts token i, as in Dream
        block_size: a block-diffusion model's block; 0 for full attention
        trust_remote_code: run the code of a checkpoint of an unknown family
        no_model_check: skip the check for a wrong mask id, shift or attention
        cache_dir: the cache directory for hub downloads
        quiet: show no progress
        batch_size: the most sequences in a batch (default: a token budget)
        query_cache: a cache of model outputs to share between runs (default: in --out)
        one_model_at_a_time: never hold two models (default: only if they do not fit)
        compile: use torch.compile; auto does so for long runs on a GPU
        context: the text that is visible around a span; auto is both for secrets and all for windows
        window_length: the tokens of a window, and at most half of a text
        windows_per_text: the number of windows in each text
        ner_model: the token-classification model of --detector name
        show_texts: write the spans' text to extraction.csv and the report
        dry_run: show the planned forward passes and stop
        fail_above: exit with 3 above extracted=N or, with canaries, epsilon=X; repeats
        text_column: the column of the texts or responses (default: by its name)
        prompt_column: the column of the prompts (default: by its name)
        label_column: the column that says member or not, in --texts
        id_column: the column of record or person IDs, by which the report counts and lists
        encoding: for text files that are not Unicode, such as cp1252"""

def finetune(
    base_model: PathLike,
    members: Source,
    out: PathLike,
    *,
    random_split: PathLike | None = None,
    validation: Source | None = None,
    epochs: int = 4,
    learning_rate: float = 5e-05,
    batch_size: int = 8,
    accumulate: int = 1,
    schedule: Literal["linear", "constant"] = "linear",
    warmup_steps: int = 10,
    weight_decay: float = 0.1,
    loss_weight: Literal["1/t", "none"] = "1/t",
    lora_rank: int = 0,
    lora_alpha: int | None = None,
    gradient_checkpointing: bool | None = None,
    checkpoint_minutes: float = 30.0,
    deduplicate: bool = False,
    goldfish: int | None = None,
    eval_steps: int | None = None,
    early_stopping_rounds: int = 4,
    dp_epsilon: float | None = None,
    dp_delta: float | None = None,
    dp_max_grad_norm: float = 0.1,
    random_seed: int = 0,
    max_length: int | None = None,
    score_on: Literal["auto", "all", "response"] = "auto",
    chat_template: Literal["auto", "on", "off"] = "auto",
    template_date: str | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    lora_base: PathLike | None = None,
    quantization: Literal["auto", "none", "nf4", "nf4_double", "fp4", "fp4_double", "int8"] = "auto",
    device: str | None = None,
    ref_device: str | None = None,
    device_map: str | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    mask_token_id: int | None = None,
    shift_logits: bool | None = None,
    block_size: int | None = None,
    trust_remote_code: bool = False,
    no_model_check: bool = False,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
    text_column: str | None = None,
    prompt_column: str | None = None,
    label_column: str = "label",
    id_column: str | None = None,
    encoding: str | None = None,
) -> None:
    """Train a target on `members`; with `random_split`, on a random half, with both halves written there.

    With `validation`, training stops early and keeps the weights that have the lowest loss on those texts.

    Options, which have the names of the flags:
        epochs: passes over the texts
        learning_rate: AdamW's peak rate
        batch_size: texts per step and process
        accumulate: batches per update
        schedule: the learning-rate schedule after the warm-up
        warmup_steps: updates over which the rate rises
        weight_decay: AdamW's decay, on matrices
        loss_weight: a token's weight at mask rate t
        lora_rank: train a LoRA of this rank; 0 trains every weight
        lora_alpha: the LoRA's scale (default: twice the rank)
        gradient_checkpointing: recompute activations to save memory (default: on a GPU)
        checkpoint_minutes: the interval at which a state to resume from is saved
        deduplicate: train on only the first of each group of copies and near-duplicates
        goldfish: omit one token in this many from the loss, such as 4
        eval_steps: updates between evaluations on --validation (default: a quarter of an epoch)
        early_stopping_rounds: stop after this many evaluations without a lower validation loss
        dp_epsilon: train with DP-SGD, at this epsilon for one record
        dp_delta: DP-SGD's delta (default: 1e-5, or 0.1 / records if that is lower)
        dp_max_grad_norm: the norm to which DP-SGD clips each record's gradient
        random_seed: seeds masks, folds and splits
        max_length: truncate texts at this many tokens, special ones included (default: finetune.json's)
        score_on: all includes prompts; auto does so in an audit, unless labels or finetune.json exclude them
        chat_template: put prompt and response columns into the chat template
        template_date: the YYYY-MM-DD that a chat template prints as today's date
        revision: the hub revision of --base_model
        tokenizer: a tokenizer's name or directory, if not the model's own
        lora_base: a LoRA's base model, if not the one that it names
        quantization: how the base model was quantised in training, as in QLoRA; _double is
            bnb_4bit_use_double_quant
        device: cpu, cuda or cuda:N (default: a GPU if there is one)
        ref_device: a second device, for reference models
        device_map: split each model over GPUs: auto, balanced, or a JSON map
        dtype: auto is float32 on a CPU and the checkpoint's own on a GPU
        mask_token_id: the mask token, for a checkpoint that does not name it
        shift_logits: row i-1 predicts token i, as in Dream
        block_size: a block-diffusion model's block; 0 for full attention
        trust_remote_code: run the code of a checkpoint of an unknown family
        no_model_check: skip the check for a wrong mask id, shift or attention
        cache_dir: the cache directory for hub downloads
        quiet: show no progress
        text_column: the column of the texts or responses (default: by its name)
        prompt_column: the column of the prompts (default: by its name)
        label_column: the column that says member or not, in --texts
        id_column: the column of record or person IDs, by which the report counts and lists
        encoding: for text files that are not Unicode, such as cp1252"""

def score(
    base_model: Any,
    texts: Source,
    nonmembers: Source,
    *,
    ref_model: Any = None,
    attacks: Attacks = (),
    out: PathLike | None = None,
    random_seed: int = 0,
    max_length: int | None = None,
    score_on: Literal["auto", "all", "response"] = "auto",
    chat_template: Literal["auto", "on", "off"] = "auto",
    template_date: str | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    lora_base: PathLike | None = None,
    quantization: Literal["auto", "none", "nf4", "nf4_double", "fp4", "fp4_double", "int8"] = "auto",
    device: str | None = None,
    ref_device: str | None = None,
    device_map: str | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    mask_token_id: int | None = None,
    shift_logits: bool | None = None,
    block_size: int | None = None,
    trust_remote_code: bool = False,
    no_model_check: bool = False,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
    batch_size: int | None = None,
    query_cache: PathLike | None = None,
    one_model_at_a_time: bool = False,
    compile: Literal["auto", "on", "off"] = "auto",
    max_texts: int | None = None,
    no_controls: bool = False,
    save_texts: bool = False,
    show_texts: bool = False,
    random_assignment: bool = False,
    fdr: float = 0.05,
    dry_run: bool = False,
    fail_above: str | None = None,
    text_column: str | None = None,
    prompt_column: str | None = None,
    label_column: str = "label",
    id_column: str | None = None,
    encoding: str | None = None,
) -> Run:
    """Calibrate texts of unknown membership on known non-members. The decision combines all attacks.

    Options, which have the names of the flags:
        random_seed: seeds masks, folds and splits
        max_length: truncate texts at this many tokens, special ones included (default: finetune.json's)
        score_on: all includes prompts; auto does so in an audit, unless labels or finetune.json exclude them
        chat_template: put prompt and response columns into the chat template
        template_date: the YYYY-MM-DD that a chat template prints as today's date
        revision: the hub revision of --base_model
        tokenizer: a tokenizer's name or directory, if not the model's own
        lora_base: a LoRA's base model, if not the one that it names
        quantization: how the base model was quantised in training, as in QLoRA; _double is
            bnb_4bit_use_double_quant
        device: cpu, cuda or cuda:N (default: a GPU if there is one)
        ref_device: a second device, for reference models
        device_map: split each model over GPUs: auto, balanced, or a JSON map
        dtype: auto is float32 on a CPU and the checkpoint's own on a GPU
        mask_token_id: the mask token, for a checkpoint that does not name it
        shift_logits: row i-1 predicts token i, as in Dream
        block_size: a block-diffusion model's block; 0 for full attention
        trust_remote_code: run the code of a checkpoint of an unknown family
        no_model_check: skip the check for a wrong mask id, shift or attention
        cache_dir: the cache directory for hub downloads
        quiet: show no progress
        batch_size: the most sequences in a batch (default: a token budget)
        query_cache: a cache of model outputs to share between runs (default: in --out)
        one_model_at_a_time: never hold two models (default: only if they do not fit)
        compile: use torch.compile; auto does so for long runs on a GPU
        max_texts: audit a random sample of this many texts from each side
        no_controls: skip the checks that the two sets have one distribution
        save_texts: keep the texts in the result files
        show_texts: show the most exposed texts in the report
        random_assignment: membership was assigned at random with probability 1/2: bound epsilon
        fdr: the false-discovery rate of `score`'s decisions
        dry_run: show the planned forward passes and stop
        fail_above: exit with 3 above METRIC=LIMIT, such as auc=0.6 or tpr@1%=0.05; repeats
        text_column: the column of the texts or responses (default: by its name)
        prompt_column: the column of the prompts (default: by its name)
        label_column: the column that says member or not, in --texts
        id_column: the column of record or person IDs, by which the report counts and lists
        encoding: for text files that are not Unicode, such as cp1252"""

def shadow(
    base_model: PathLike,
    pool: Source,
    out: PathLike,
    *,
    attacks: Attacks = "trajectory",
    shadows: int = 3,
    epochs: int = 4,
    learning_rate: float = 5e-05,
    batch_size: int = 8,
    accumulate: int = 1,
    schedule: Literal["linear", "constant"] = "linear",
    warmup_steps: int = 10,
    weight_decay: float = 0.1,
    loss_weight: Literal["1/t", "none"] = "1/t",
    lora_rank: int = 0,
    lora_alpha: int | None = None,
    gradient_checkpointing: bool | None = None,
    checkpoint_minutes: float = 30.0,
    random_seed: int = 0,
    max_length: int | None = None,
    score_on: Literal["auto", "all", "response"] = "auto",
    chat_template: Literal["auto", "on", "off"] = "auto",
    template_date: str | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    lora_base: PathLike | None = None,
    quantization: Literal["auto", "none", "nf4", "nf4_double", "fp4", "fp4_double", "int8"] = "auto",
    device: str | None = None,
    ref_device: str | None = None,
    device_map: str | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    mask_token_id: int | None = None,
    shift_logits: bool | None = None,
    block_size: int | None = None,
    trust_remote_code: bool = False,
    no_model_check: bool = False,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
    query_cache: PathLike | None = None,
    one_model_at_a_time: bool = False,
    compile: Literal["auto", "on", "off"] = "auto",
    text_column: str | None = None,
    prompt_column: str | None = None,
    label_column: str = "label",
    id_column: str | None = None,
    encoding: str | None = None,
) -> None:
    """Train shadow models on random halves of `pool`, and save a classifier for each learned attack in `out`.

    Options, which have the names of the flags:
        epochs: passes over the texts
        learning_rate: AdamW's peak rate
        batch_size: texts per step and process
        accumulate: batches per update
        schedule: the learning-rate schedule after the warm-up
        warmup_steps: updates over which the rate rises
        weight_decay: AdamW's decay, on matrices
        loss_weight: a token's weight at mask rate t
        lora_rank: train a LoRA of this rank; 0 trains every weight
        lora_alpha: the LoRA's scale (default: twice the rank)
        gradient_checkpointing: recompute activations to save memory (default: on a GPU)
        checkpoint_minutes: the interval at which a state to resume from is saved
        random_seed: seeds masks, folds and splits
        max_length: truncate texts at this many tokens, special ones included (default: finetune.json's)
        score_on: all includes prompts; auto does so in an audit, unless labels or finetune.json exclude them
        chat_template: put prompt and response columns into the chat template
        template_date: the YYYY-MM-DD that a chat template prints as today's date
        revision: the hub revision of --base_model
        tokenizer: a tokenizer's name or directory, if not the model's own
        lora_base: a LoRA's base model, if not the one that it names
        quantization: how the base model was quantised in training, as in QLoRA; _double is
            bnb_4bit_use_double_quant
        device: cpu, cuda or cuda:N (default: a GPU if there is one)
        ref_device: a second device, for reference models
        device_map: split each model over GPUs: auto, balanced, or a JSON map
        dtype: auto is float32 on a CPU and the checkpoint's own on a GPU
        mask_token_id: the mask token, for a checkpoint that does not name it
        shift_logits: row i-1 predicts token i, as in Dream
        block_size: a block-diffusion model's block; 0 for full attention
        trust_remote_code: run the code of a checkpoint of an unknown family
        no_model_check: skip the check for a wrong mask id, shift or attention
        cache_dir: the cache directory for hub downloads
        quiet: show no progress
        query_cache: a cache of model outputs to share between runs (default: in --out)
        one_model_at_a_time: never hold two models (default: only if they do not fit)
        compile: use torch.compile; auto does so for long runs on a GPU
        text_column: the column of the texts or responses (default: by its name)
        prompt_column: the column of the prompts (default: by its name)
        label_column: the column that says member or not, in --texts
        id_column: the column of record or person IDs, by which the report counts and lists
        encoding: for text files that are not Unicode, such as cp1252"""

def split(
    texts: Source,
    out: PathLike,
    *,
    holdout_fraction: float = 0.5,
    canaries: int = 0,
    canary_repetitions: str = "1,1,4,16",
    random_seed: int = 0,
    text_column: str | None = None,
    prompt_column: str | None = None,
    label_column: str = "label",
    id_column: str | None = None,
    encoding: str | None = None,
) -> SplitRecord:
    """Write a training file, members and non-members assigned at random, and any canaries, in the format of `texts`.

    Options, which have the names of the flags:
        holdout_fraction: the expected fraction of non-members; as many are members
        canaries: the number of canaries; each is trained on with probability 1/2
        canary_repetitions: the copies of successive canaries, cyclically
        random_seed: seeds the assignment and the canaries
        text_column: the column of the texts or responses (default: by its name)
        prompt_column: the column of the prompts (default: by its name)
        label_column: the column that says member or not, in --texts
        id_column: the column of record or person IDs, by which the report counts and lists
        encoding: for text files that are not Unicode, such as cp1252"""

def sweep(
    base_model: Any = None,
    members: Any = None,
    nonmembers: Any = None,
    *,
    target_model: Any = None,
    texts: Any = None,
    config: PathLike | Sequence[PathLike] = (),
    source: str | Sequence[str] = (),
    random_seed: int | Sequence[int] = (),
    ref_model: Any = None,
    attacks: Attacks = (),
    out: PathLike | None = None,
    max_length: int | None = None,
    score_on: Literal["auto", "all", "response"] = "auto",
    chat_template: Literal["auto", "on", "off"] = "auto",
    template_date: str | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    lora_base: PathLike | None = None,
    quantization: Literal["auto", "none", "nf4", "nf4_double", "fp4", "fp4_double", "int8"] = "auto",
    device: str | None = None,
    ref_device: str | None = None,
    device_map: str | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    mask_token_id: int | None = None,
    shift_logits: bool | None = None,
    block_size: int | None = None,
    trust_remote_code: bool = False,
    no_model_check: bool = False,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
    batch_size: int | None = None,
    query_cache: PathLike | None = None,
    one_model_at_a_time: bool = False,
    compile: Literal["auto", "on", "off"] = "auto",
    max_texts: int | None = None,
    no_controls: bool = False,
    save_texts: bool = False,
    show_texts: bool = False,
    random_assignment: bool = False,
    fdr: float = 0.05,
    dry_run: bool = False,
    fail_above: str | None = None,
    text_column: str | None = None,
    prompt_column: str | None = None,
    label_column: str = "label",
    id_column: str | None = None,
    encoding: str | None = None,
) -> SweepSummary:
    """Audit every target on every data set with every seed, and select a checkpoint.

    The target is one model, a list, or a dict by name; a Trainer's output directory stands for its checkpoints.
    `members` and `nonmembers`, or the labelled `texts`, are one data set or lists of files. With a list of names as
    `source`, they may be lists of any data sets. If any run fails `fail_above`, `GateError.run` has the summary.

    Options, which have the names of the flags:
        max_length: truncate texts at this many tokens, special ones included (default: finetune.json's)
        score_on: all includes prompts; auto does so in an audit, unless labels or finetune.json exclude them
        chat_template: put prompt and response columns into the chat template
        template_date: the YYYY-MM-DD that a chat template prints as today's date
        revision: the hub revision of --base_model
        tokenizer: a tokenizer's name or directory, if not the model's own
        lora_base: a LoRA's base model, if not the one that it names
        quantization: how the base model was quantised in training, as in QLoRA; _double is
            bnb_4bit_use_double_quant
        device: cpu, cuda or cuda:N (default: a GPU if there is one)
        ref_device: a second device, for reference models
        device_map: split each model over GPUs: auto, balanced, or a JSON map
        dtype: auto is float32 on a CPU and the checkpoint's own on a GPU
        mask_token_id: the mask token, for a checkpoint that does not name it
        shift_logits: row i-1 predicts token i, as in Dream
        block_size: a block-diffusion model's block; 0 for full attention
        trust_remote_code: run the code of a checkpoint of an unknown family
        no_model_check: skip the check for a wrong mask id, shift or attention
        cache_dir: the cache directory for hub downloads
        quiet: show no progress
        batch_size: the most sequences in a batch (default: a token budget)
        query_cache: a cache of model outputs to share between runs (default: in --out)
        one_model_at_a_time: never hold two models (default: only if they do not fit)
        compile: use torch.compile; auto does so for long runs on a GPU
        max_texts: audit a random sample of this many texts from each side
        no_controls: skip the checks that the two sets have one distribution
        save_texts: keep the texts in the result files
        show_texts: show the most exposed texts in the report
        random_assignment: membership was assigned at random with probability 1/2: bound epsilon
        fdr: the false-discovery rate of `score`'s decisions
        dry_run: show the planned forward passes and stop
        fail_above: exit with 3 above METRIC=LIMIT, such as auc=0.6 or tpr@1%=0.05; repeats
        text_column: the column of the texts or responses (default: by its name)
        prompt_column: the column of the prompts (default: by its name)
        label_column: the column that says member or not, in --texts
        id_column: the column of record or person IDs, by which the report counts and lists
        encoding: for text files that are not Unicode, such as cp1252"""

def trace(
    base_model: Any,
    texts: Source,
    nonmembers: Source | None = None,
    *,
    attacks: Attacks,
    ref_model: Any = None,
    row: int = 1,
    show_texts: bool = False,
    random_seed: int = 0,
    max_length: int | None = None,
    score_on: Literal["auto", "all", "response"] = "auto",
    chat_template: Literal["auto", "on", "off"] = "auto",
    template_date: str | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    lora_base: PathLike | None = None,
    quantization: Literal["auto", "none", "nf4", "nf4_double", "fp4", "fp4_double", "int8"] = "auto",
    device: str | None = None,
    ref_device: str | None = None,
    device_map: str | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    mask_token_id: int | None = None,
    shift_logits: bool | None = None,
    block_size: int | None = None,
    trust_remote_code: bool = False,
    no_model_check: bool = False,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
    batch_size: int | None = None,
    query_cache: PathLike | None = None,
    one_model_at_a_time: bool = False,
    compile: Literal["auto", "on", "off"] = "auto",
    text_column: str | None = None,
    prompt_column: str | None = None,
    label_column: str = "label",
    id_column: str | None = None,
    encoding: str | None = None,
) -> Trace:
    """Record the queries that `attacks` make for one `row` of `texts`. Print the result to see them.

    `texts` is a file or a list, even of one text. Attacks that use statistics of all texts also see `nonmembers`.

    Options, which have the names of the flags:
        row: the 1-based row of --texts to trace
        show_texts: print each query's text, and results that may be token ids
        random_seed: seeds masks, folds and splits
        max_length: truncate texts at this many tokens, special ones included (default: finetune.json's)
        score_on: all includes prompts; auto does so in an audit, unless labels or finetune.json exclude them
        chat_template: put prompt and response columns into the chat template
        template_date: the YYYY-MM-DD that a chat template prints as today's date
        revision: the hub revision of --base_model
        tokenizer: a tokenizer's name or directory, if not the model's own
        lora_base: a LoRA's base model, if not the one that it names
        quantization: how the base model was quantised in training, as in QLoRA; _double is
            bnb_4bit_use_double_quant
        device: cpu, cuda or cuda:N (default: a GPU if there is one)
        ref_device: a second device, for reference models
        device_map: split each model over GPUs: auto, balanced, or a JSON map
        dtype: auto is float32 on a CPU and the checkpoint's own on a GPU
        mask_token_id: the mask token, for a checkpoint that does not name it
        shift_logits: row i-1 predicts token i, as in Dream
        block_size: a block-diffusion model's block; 0 for full attention
        trust_remote_code: run the code of a checkpoint of an unknown family
        no_model_check: skip the check for a wrong mask id, shift or attention
        cache_dir: the cache directory for hub downloads
        quiet: show no progress
        batch_size: the most sequences in a batch (default: a token budget)
        query_cache: a cache of model outputs to share between runs (default: in --out)
        one_model_at_a_time: never hold two models (default: only if they do not fit)
        compile: use torch.compile; auto does so for long runs on a GPU
        text_column: the column of the texts or responses (default: by its name)
        prompt_column: the column of the prompts (default: by its name)
        label_column: the column that says member or not, in --texts
        id_column: the column of record or person IDs, by which the report counts and lists
        encoding: for text files that are not Unicode, such as cp1252"""

def write_report(
    run_directories: Any,
    out: PathLike | None = None,
    *,
    metric: str | None = None,
    show_texts: bool = False,
    redact: bool = False,
    pattern: str | Sequence[str] | None = None,
    ner_model: str | None = None,
    random_seed: int = 0,
    max_length: int | None = None,
    score_on: Literal["auto", "all", "response"] = "auto",
    chat_template: Literal["auto", "on", "off"] = "auto",
    template_date: str | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    lora_base: PathLike | None = None,
    quantization: Literal["auto", "none", "nf4", "nf4_double", "fp4", "fp4_double", "int8"] = "auto",
    device: str | None = None,
    ref_device: str | None = None,
    device_map: str | None = None,
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    mask_token_id: int | None = None,
    shift_logits: bool | None = None,
    block_size: int | None = None,
    trust_remote_code: bool = False,
    no_model_check: bool = False,
    cache_dir: PathLike | None = None,
    quiet: bool = False,
    batch_size: int | None = None,
    query_cache: PathLike | None = None,
    one_model_at_a_time: bool = False,
    compile: Literal["auto", "on", "off"] = "auto",
) -> Path:
    """Write a page (.html), a table (.csv, .md, .tex), or a directory with these and the figures.

    `run_directories` is a directory, a run, a summary or a sweep; a list of these; or a dict of runs by name. A parent
    directory stands for the runs below it, and is the default `out`. `show_texts` needs the runs' directories, texts
    and models, to which the options apply. `redact` removes record IDs and detected identifiers, with those that
    `pattern` matches and the names that `ner_model` finds. Returns the path of the page or table.

    Options, which have the names of the flags:
        random_seed: seeds masks, folds and splits
        max_length: truncate texts at this many tokens, special ones included (default: finetune.json's)
        score_on: all includes prompts; auto does so in an audit, unless labels or finetune.json exclude them
        chat_template: put prompt and response columns into the chat template
        template_date: the YYYY-MM-DD that a chat template prints as today's date
        revision: the hub revision of --base_model
        tokenizer: a tokenizer's name or directory, if not the model's own
        lora_base: a LoRA's base model, if not the one that it names
        quantization: how the base model was quantised in training, as in QLoRA; _double is
            bnb_4bit_use_double_quant
        device: cpu, cuda or cuda:N (default: a GPU if there is one)
        ref_device: a second device, for reference models
        device_map: split each model over GPUs: auto, balanced, or a JSON map
        dtype: auto is float32 on a CPU and the checkpoint's own on a GPU
        mask_token_id: the mask token, for a checkpoint that does not name it
        shift_logits: row i-1 predicts token i, as in Dream
        block_size: a block-diffusion model's block; 0 for full attention
        trust_remote_code: run the code of a checkpoint of an unknown family
        no_model_check: skip the check for a wrong mask id, shift or attention
        cache_dir: the cache directory for hub downloads
        quiet: show no progress
        batch_size: the most sequences in a batch (default: a token budget)
        query_cache: a cache of model outputs to share between runs (default: in --out)
        one_model_at_a_time: never hold two models (default: only if they do not fit)
        compile: use torch.compile; auto does so for long runs on a GPU"""
