"""TRL's SFTTrainer and PEFT are the oracle: an audit scores the tokens that they trained on, and finds the leak."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from support.leaks import create_chat, create_texts, save_untrained_model
from support.model_factory import open_model, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.data.sources import read_texts
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.tokenization.corpus import Corpus
from mimir_dlm_plugin.tokenization.plan import TokenizationPlan
from mimir_dlm_plugin.tokenization.rendering import Rendering

SIDE_SIZE = 32
# Like SentencePiece's, this tokenizer attaches a space to the next word, so a split between two strings matters.
MARKUP_WORDS = ["system", "user", "assistant", "tool", "human", "gpt", "tools", "think", "call"]
TEMPLATE = (
    "{% if tools %}<turn> tools{% for tool in tools %} {{ tool.function.description }}{% endfor %}<end>{% endif %}"
    "{% for m in messages %}<turn> {{ m.role }}"
    "{% if m.role == 'assistant' %}{% generation %}"
    "{% if m.reasoning_content %} think {{ m.reasoning_content }}{% endif %}"
    "{% if m.content %} {{ m.content }}{% endif %}"
    "{% for call in m.tool_calls or [] %} call {{ call.function.arguments.note }}{% endfor %}<end>"
    "{% endgeneration %}{% else %} {{ m.content }}<end>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<turn> assistant{% endif %}"
)


def create_metaspace_tokenizer():
    words = ["<start>", "<pad>", "<unk>", "<turn>", "<end>", "▁", *(f"▁{word}" for word in MARKUP_WORDS)]
    words += [f"▁x{number}" for number in range(200)]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<start> $A", None, [("<start>", 0)])
    special_tokens = {"bos_token": "<start>", "pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "<end>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, extra_special_tokens=["<turn>"], **special_tokens
    )


def create_tool_row(first, second):
    call = {"type": "function", "function": {"name": "save", "arguments": {"note": second}}}
    messages = [
        {"role": "user", "content": "x1"},
        {"role": "assistant", "content": None, "reasoning_content": first, "tool_calls": [call]},
        {"role": "tool", "content": "x2"},
        {"role": "assistant", "content": "x3"},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "save", "description": "x4"}}]}


def create_conversational_pair(first, second):
    history = create_chat("x1", first)["messages"]
    user, assistant = create_chat("x2", second)["messages"]
    return {"prompt": [*history, user], "completion": [assistant]}


def create_token_row(first, second):
    prompt_ids, response_ids = (
        create_metaspace_tokenizer()(text, add_special_tokens=False).input_ids for text in (first, second)
    )
    return {
        "input_ids": [3, *prompt_ids, *response_ids, 4],
        "labels": [-100] * (1 + len(prompt_ids)) + [*response_ids, 4],
    }


def convert_alpaca_row(row):
    """TRL does not read the Alpaca, question-and-answer or DPO layout for SFT, so its users convert them."""
    turns = [*row["history"][0], f"{row['instruction']}", row["output"]]
    messages = [*create_chat(*turns[:2])["messages"], *create_chat(*turns[2:])["messages"]]
    return {"messages": [{"role": "system", "content": row["system"]}, *messages]}


BOTH_SCOPES = ("response", "prompt")
# Layout -> (row factory for two texts, row conversion for TRL, SFTConfig options, scopes that contribute to the loss).
LAYOUTS = {
    "text": (lambda first, second: {"text": f"{first} {second}"}, dict, {}, BOTH_SCOPES),
    "rendered text": (
        lambda *texts: {
            "text": "<start>"
            + create_metaspace_tokenizer().apply_chat_template(create_chat(*texts)["messages"], tokenize=False)
        },
        dict,
        {},
        BOTH_SCOPES,
    ),
    "prompt and completion": (
        lambda first, second: {"prompt": f"{first} ", "completion": second},
        dict,
        {},
        ["response"],
    ),
    "messages": (create_chat, dict, {}, BOTH_SCOPES),
    "assistant-only loss": (create_chat, dict, {"assistant_only_loss": True}, ["response"]),
    "conversational pair": (create_conversational_pair, dict, {}, ["response"]),
    "tool calls": (create_tool_row, dict, {}, BOTH_SCOPES),
    "ShareGPT": (
        lambda first, second: {"conversations": [{"from": "human", "value": first}, {"from": "gpt", "value": second}]},
        dict,
        {},
        BOTH_SCOPES,
    ),
    "input_ids": (create_token_row, dict, {}, BOTH_SCOPES),
    "Alpaca": (
        lambda first, second: {
            "instruction": "x1",
            "input": "",
            "output": second,
            "system": "x2",
            "history": [["x3", first]],
        },
        convert_alpaca_row,
        {},
        BOTH_SCOPES,
    ),
    "question and answer": (
        lambda first, second: {"question": first, "answer": second},
        lambda row: create_chat(row["question"], row["answer"]),
        {},
        BOTH_SCOPES,
    ),
    "DPO": (
        lambda first, second: {
            "prompt": first,
            "chosen": create_chat(first, second)["messages"],
            "rejected": create_chat(first, "x9")["messages"],
        },
        lambda row: {"messages": row["chosen"]},
        {},
        BOTH_SCOPES,
    ),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    directory = save_untrained_model(tmp_path_factory.mktemp("base"), "causal")
    network = transformers.AutoModelForCausalLM.from_pretrained(directory)
    # A LoRA leaves the head frozen, and the logits of a newly initialised one are too small to learn a text with.
    network.lm_head.weight.data *= 10
    network.save_pretrained(directory)
    create_metaspace_tokenizer().save_pretrained(directory)
    return directory


def train_with_trl(base, rows, directory, **options):
    torch.manual_seed(0)
    config = trl.SFTConfig(
        directory,
        num_train_epochs=40,
        learning_rate=5e-3,
        per_device_train_batch_size=SIDE_SIZE,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(base),
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=create_metaspace_tokenizer(),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()
    return trainer


@pytest.mark.parametrize("layout", LAYOUTS)
def test_audit_scores_the_trained_tokens_and_detects_the_leak(layout, base, tmp_path):
    create_row, convert_row, options, trained_scopes = LAYOUTS[layout]
    members, nonmembers = (
        list(map(create_row, create_texts(SIDE_SIZE, [seed, 0], 6), create_texts(SIDE_SIZE, [seed, 1], 8), strict=True))
        for seed in (1, 2)
    )
    trainer = train_with_trl(base, list(map(convert_row, members)), tmp_path / "lora", **options)
    files = [write_jsonl(tmp_path / f"{index}.jsonl", rows) for index, rows in enumerate((members, nonmembers))]
    run = dlm.audit(tmp_path / "lora", *files, quiet=True)
    assert run.summary().verdict.kind == "leak"
    assert run.summary().attacks["ref-" + base.name].auc.value > 0.85

    stored_plan = run.data["tokenization"]
    plan = TokenizationPlan(**stored_plan | {"rendering": Rendering(**stored_plan["rendering"])})
    encoder = open_model(tmp_path / "lora").encoder
    corpus = Corpus(read_texts({"member": files[0]}, ColumnSettings()).records, encoder, plan, 0)
    markup_ids = [*encoder.special_ids, *encoder.tokenizer.convert_tokens_to_ids([f"▁{word}" for word in MARKUP_WORDS])]
    for index, document in enumerate(corpus.documents):
        batch = trainer.data_collator([trainer.train_dataset[index]])
        input_ids, labels = batch["input_ids"][0].numpy(), batch["labels"][0].numpy()
        leading_ids = list(encoder.traits.lead) if document.is_framed else []
        # TRL appends an end token to a plain text, after every token that is scored.
        assert [*leading_ids, *document.tokens] in (input_ids.tolist(), input_ids[:-1].tolist())
        scoped_documents = [corpus.scopes.get(scope, {}).get(index) for scope in trained_scopes]
        scored_positions = {
            position + len(leading_ids)
            for scoped_document in scoped_documents
            if scoped_document
            for position in scoped_document.positions
        }
        trained_positions = set(np.flatnonzero(labels != -100))
        assert scored_positions <= trained_positions
        assert set(input_ids[sorted(trained_positions - scored_positions)]) <= set(
            markup_ids if layout != "input_ids" else ()
        )
