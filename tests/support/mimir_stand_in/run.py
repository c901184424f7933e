"""A stand-in for the run.py of a MIMIR checkout, with the names and the call order on which hosting depends.

Like the original, it truncates both sides to one length, skips attacks whose names start with "ref" in its scoring
loop, reads a module-level `config`, and writes its own result files.
"""

import json
from pathlib import Path

from mimir import data_utils, plot_utils
from mimir.attacks import AllAttacks, get_attacker
from mimir.config import ExperimentConfig
from mimir.models import LanguageModel

config: ExperimentConfig


def generate_data(dataset, train=True, presampled=None, mask_model_tokenizer=None):
    source = data_utils.Data(dataset, config=config, presampled=presampled)  # noqa: F821
    return source, source.load()


def generate_data_processed(target_model, mask_model, members, batch_size, raw_data_non_member):
    count = min(len(members), len(raw_data_non_member))
    return {"member": members[:count], "nonmember": raw_data_non_member[:count]}, [], count


def get_mia_scores(data, attackers, source, target_model, ref_models, config, is_train, n_samples=None, **keywords):
    texts = data["records"][:n_samples]
    log_probs = [target_model.get_probabilities(text) for text in texts]
    scores = {f"{AllAttacks.LOSS}": [-sum(values) / len(values) for values in log_probs]}
    for name, attacker in attackers.items():
        if not name.startswith(AllAttacks.REFERENCE_BASED):
            scores[name] = [attacker.attack(text, probs=values) for text, values in zip(texts, log_probs, strict=True)]
    return scores, texts


def compute_metrics_from_scores(member_scores, nonmember_scores, member_texts, nonmember_texts, n_samples):
    return {name: {"member": member_scores[name], "nonmember": nonmember_scores[name]} for name in member_scores}


def main(config):
    output_directory = Path(config.env_config["results"], config.experiment_name)
    output_directory.mkdir(parents=True)
    print(f"The stand-in writes to {output_directory}.")
    model = LanguageModel(config)
    attackers = {name: get_attacker(name)(config, model) for name in config.blackbox_attacks}
    model.load()
    nonmember_source, nonmembers = generate_data(
        config.dataset_nonmember, train=False, presampled=config.presampled_dataset_nonmember
    )
    member_source, members = generate_data(config.dataset_member, presampled=config.presampled_dataset_member)
    texts, _, count = generate_data_processed(model, None, members, batch_size=50, raw_data_non_member=nonmembers)
    keywords = {"target_model": model, "ref_models": None, "config": config, "n_samples": count}
    (member_scores, member_texts), (nonmember_scores, nonmember_texts) = (
        get_mia_scores({"records": texts[side]}, attackers, source, is_train=side == "member", **keywords)
        for side, source in (("member", member_source), ("nonmember", nonmember_source))
    )
    results = compute_metrics_from_scores(member_scores, nonmember_scores, member_texts, nonmember_texts, count)
    for name, result in results.items():
        (output_directory / f"{name}_results.json").write_text(json.dumps(result))
    plot_utils.save_roc_curves(list(results.values()), save_folder=output_directory)
