"""Short runs of transformers' Trainer on the tiny models, with dropout enabled."""

import random

import numpy as np
import peft
import torch
import transformers


def load_network(directory, *, has_lora=False, **options):
    transformers.set_seed(0)
    network = transformers.AutoModelForCausalLM.from_pretrained(directory, attention_dropout=0.2, **options)
    config = peft.LoraConfig(r=8, lora_dropout=0.2, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(network, config) if has_lora else network


def create_arguments(output_directory, arguments_class=transformers.TrainingArguments, **overrides):
    defaults = {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "learning_rate": 3e-3}
    defaults |= {"per_device_train_batch_size": 12, "use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    return arguments_class(str(output_directory), **defaults | overrides)


def create_trainer(network, texts, output_directory, callbacks=(), *, is_masked=False, **overrides):
    tokenizer = transformers.AutoTokenizer.from_pretrained(network.name_or_path)
    dataset = [{"input_ids": tokenizer.encode(text)} for text in texts]
    return transformers.Trainer(
        network,
        create_arguments(output_directory, **overrides),
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=is_masked),
        train_dataset=dataset,
        eval_dataset={"first": dataset[:2], "second": dataset[2:4]},
        processing_class=tokenizer,
        callbacks=list(callbacks),
    )


def get_random_states():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )
