"""A causal model that scores one text at a time."""

import torch
import transformers


class LanguageModel:
    def __init__(self, config):
        self.device = config.env_config["device"]
        self.model = transformers.AutoModelForCausalLM.from_pretrained(config.base_model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(config.base_model)

    def load(self):
        self.model.to(self.device)

    @torch.no_grad()
    def get_probabilities(self, text):
        """Return the log probability of each token after the first."""
        input_ids = torch.tensor([self.tokenizer.encode(text)], device=self.device)
        log_probs = self.model(input_ids).logits[0, :-1].log_softmax(-1)
        return log_probs.gather(1, input_ids[0, 1:, None])[:, 0].tolist()
