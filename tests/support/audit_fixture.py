"""The trained models that most end-to-end tests audit."""

import json

from filelock import FileLock

import mimir_dlm_plugin as dlm
from support.model_factory import build_checkpoint, create_sentences, write_jsonl


class AuditFixture:
    """A tiny reference model, a target fine-tuned from it until it memorises `members`, and both text sets."""

    def __init__(self, directory, family):
        self.members, self.nonmembers = create_sentences(24, seed=1), create_sentences(24, seed=2)
        self.member_file, self.nonmember_file = directory / "members.jsonl", directory / "nonmembers.jsonl"
        self.reference, self.target = str(directory / "base"), str(directory / "tuned")
        # The workers of pytest-xdist share `directory`: the first one trains, and the others wait for it.
        with FileLock(directory / "training.lock"):
            if not (directory / "trained").exists():
                self._train_models(directory, family)
                (directory / "trained").touch()

    def _train_models(self, directory, family):
        write_jsonl(self.member_file, self.members)
        write_jsonl(self.nonmember_file, self.nonmembers)
        untrained = build_checkpoint(family, directory / "untrained", scale=0.1)
        dlm.finetune(
            untrained,
            create_sentences(400, seed=3),
            self.reference,
            epochs=14,
            learning_rate=1e-2,
            batch_size=12,
            loss_weight="none",
        )
        dlm.finetune(self.reference, self.members, self.target, epochs=60, learning_rate=3e-3, batch_size=12)

    def audit(self, attacks, **options):
        inputs = {"members": self.members, "nonmembers": self.nonmembers, "ref_model": self.reference}
        return dlm.audit(**{"base_model": self.target, "no_controls": True} | inputs | options, attacks=attacks)

    def build_arguments(self, output_directory, members=None, nonmembers=None):
        models = ["--base_model", self.target, "--ref_model", self.reference]
        text_sets = ["--members", members or self.member_file, "--nonmembers", nonmembers or self.nonmember_file]
        return [*models, *text_sets, "--out", output_directory]

    def write_config(self, directory, **changes):
        config = {
            "experiment_name": "trial",
            "base_model": self.target,
            "dataset_member": "the_pile",
            "dataset_nonmember": "the_pile",
            "presampled_dataset_member": str(self.member_file),
            "presampled_dataset_nonmember": str(self.nonmember_file),
            "specific_source": "Tiny-Set",
            "min_words": 1,
            "n_samples": 24,
            "load_from_hf": False,
            "blackbox_attacks": ["loss", "ref"],
            "ref_config": {"models": [self.reference]},
            "env_config": {"cache_dir": str(directory / "cache"), "results": str(directory / "results")},
        }
        (directory / "config.json").write_text(json.dumps(config | changes))
        return directory / "config.json"

    def get_results_directory(self, directory):
        return directory / "results" / "trial" / self.target.replace("/", "_") / "tiny_set"
