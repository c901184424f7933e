"""DiffusionGemma, against transformers' class and PEFT's forward pass, and audited after training by outside code."""

import functools
import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from support.model_factory import edit_config, open_model, write_jsonl
from support.plain_decoder import decode_plainly
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
from torch.nn.functional import cross_entropy

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.core.query import Query
from mimir_dlm_plugin.core.texts import Passage
from mimir_dlm_plugin.engine.bound_query import BoundQuery
from mimir_dlm_plugin.engine.executor import QueryExecutor
from mimir_dlm_plugin.engine.noise import apply_noise
from mimir_dlm_plugin.engine.turn_boundaries import find_turn_boundaries
from mimir_dlm_plugin.engine.windowing import build_windows
from mimir_dlm_plugin.packing.canvas import CanvasBatch
from mimir_dlm_plugin.probes import CoveringAttack
from mimir_dlm_plugin.readouts import GreedyDecoding, PairReadout, TokenReadout
from mimir_dlm_plugin.settings import EngineSettings
from mimir_dlm_plugin.testing import check_adapter

pytestmark = pytest.mark.xdist_group("diffusion_gemma")

SPECIAL_TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>"]
WORDS = [f"w{number}" for number in range(118)]
VOCABULARY = [*SPECIAL_TOKENS, "\n", "user", "model", *WORDS]
EOS_ID, BOS_ID = 1, 2
CANVAS_LENGTH, SLIDING_WINDOW, CONTEXT_LENGTH = 8, 6, 64
MEMBER_SEED, MEMBER_COUNT = 1, 10
STACK_PATTERNS = {"both": r"(encoder\.language_model|decoder)", "decoder": "decoder"}
LAYER_PATTERN = r"\.layers\.\d+\.(self_attn\.[qkvo]_proj|mlp\.(gate|up|down)_proj)"


def read_trl_template(name):
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def create_tokenizer(adds_bos=True):
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(VOCABULARY)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n|\S+"), "removed", invert=True)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", BOS_ID)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=read_trl_template("diffusion_gemma"),
        extra_special_tokens=SPECIAL_TOKENS[5:],
        **{f"{token[1:-1]}_token": token for token in SPECIAL_TOKENS[:5]},
    )


def create_network(scale):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    text_config = sizes | {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": SLIDING_WINDOW,
        "max_position_embeddings": CONTEXT_LENGTH,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 8,
        "use_bidirectional_attention": "vision",
        "initializer_range": scale,
    }
    vision_config = sizes | {
        "model_type": "gemma4_vision",
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "position_embedding_size": 4,
    }
    config = transformers.DiffusionGemmaConfig(
        text_config=text_config, vision_config=vision_config, canvas_length=CANVAS_LENGTH, initializer_range=scale
    )
    return transformers.DiffusionGemmaForBlockDiffusion(config).eval()


def load_network(directory):
    return transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(directory)


def add_lora(network, stacks="both", **options):
    torch.manual_seed(1)
    target_modules = r"model\." + STACK_PATTERNS[stacks] + LAYER_PATTERN
    return peft.get_peft_model(network, peft.LoraConfig(r=16, lora_alpha=32, target_modules=target_modules, **options))


def create_texts(count, seed, length=12):
    return [" ".join(words) for words in np.random.default_rng(seed).choice(WORDS, (count, length))]


def create_chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    """Norms, router scales and layer scalars are random, since their initial value of 1 would hide a mix-up."""
    directory, network = tmp_path_factory.mktemp("base"), create_network(scale=0.15)
    with torch.no_grad():
        for name, tensor in network.state_dict().items():
            if tensor.dim() == 1 and "vision" not in name:
                tensor.uniform_(0.7, 1.3)
    network.save_pretrained(directory)
    create_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def random_lora(base_directory, tmp_path_factory):
    """PEFT's model with independent random LoRAs on the encoder and the decoder, and the directory that has them."""
    directory, network = (
        tmp_path_factory.mktemp("lora"),
        add_lora(load_network(base_directory), init_lora_weights=False),
    )
    network.save_pretrained(directory)
    return network.eval(), directory


@dataclass(frozen=True)
class AllLogProbs(TokenReadout):
    def read(self, log_probs, tokens):
        return log_probs


@dataclass(frozen=True)
class BothLogProbs(PairReadout):
    def compare(self, target, reference, tokens):
        return torch.stack([target, reference], dim=1)


@dataclass(frozen=True)
class CausalLoss(CoveringAttack):
    name = "causal_loss"

    def needs(self):
        return dlm.Need.CAUSAL

    def measure(self, doc):
        return -(yield from self.loss(doc))


def execute_queries(queries, *audited_models):
    executor = QueryExecutor(EngineSettings(), None)
    return executor.execute_queries([BoundQuery(query, audited_models) for query in queries])


def create_queries(turn_boundaries, readout):
    """Return two queries that cover one text, and one of another text that leaves some canvases unread."""
    texts = np.random.default_rng(0).integers(len(SPECIAL_TOKENS), len(VOCABULARY), (2, 37))
    return [
        Query(tokens, mask, mask, readout, turn_boundaries=turn_boundaries)
        for tokens, mask in zip(texts[[0, 0, 1]], (np.arange(0, 37, 2), np.arange(35, 0, -2), [26, 3]), strict=True)
    ]


@torch.no_grad()
def compute_expected_canvas_logits(network, query, traits, canvas_starts):
    """Call the model once for each canvas, with exactly the clean text before it as `input_ids`."""
    noisy_tokens, logits = apply_noise(query, traits).tolist(), []
    for start, end in zip(canvas_starts, [*canvas_starts[1:], len(query.tokens)], strict=True):
        prefix = [*traits.lead, *query.tokens[:start]]
        canvas = noisy_tokens[start:end] + [EOS_ID] * (CANVAS_LENGTH - end + start)
        # The class requires `input_ids`, so an empty prefix is one token that the canvas does not attend to.
        hidden_prefix = {
            "decoder_attention_mask": torch.tensor([[0] + [1] * CANVAS_LENGTH]),
            "decoder_position_ids": torch.arange(CANVAS_LENGTH)[None],
        }
        inputs = {"input_ids": torch.tensor([prefix or [BOS_ID]]), "decoder_input_ids": torch.tensor([canvas])}
        logits.append(network(**inputs, **({} if prefix else hidden_prefix)).logits[0, : end - start])
    return torch.cat(logits)[query.read]


def compute_encoder_logits(network, input_ids):
    states = network(input_ids=input_ids, decoder_input_ids=input_ids[:, :1]).encoder_last_hidden_state
    return 30 * torch.tanh(network.lm_head(states) / 30)


def assert_matches_network(model, network, turn_boundaries=(), canvas_starts=(0, 8, 16, 24, 32)):
    queries = create_queries(turn_boundaries, AllLogProbs())
    for query, actual in zip(queries, execute_queries(queries, model), strict=True):
        expected = compute_expected_canvas_logits(network, query, model.traits, canvas_starts)
        np.testing.assert_allclose(actual, expected.log_softmax(-1), atol=1e-4, rtol=0)
    texts, lead = [queries[0].tokens, queries[-1].tokens[:20]], model.traits.lead
    queries = [Query(tokens, read=np.arange(not lead, len(tokens)), readout=AllLogProbs()) for tokens in texts]
    for tokens, actual in zip(texts, execute_queries(queries, model.causal_view), strict=True):
        with torch.no_grad():
            expected = compute_encoder_logits(network, torch.tensor([[*lead, *tokens]]))[0, :-1]
        np.testing.assert_allclose(actual, expected.log_softmax(-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_log_probs_match_transformers_past_the_sliding_window(base_directory, is_loaded):
    network = load_network(base_directory)
    assert_matches_network(open_model(network if is_loaded else base_directory), network)


def test_canvases_restart_at_turn_boundaries_and_the_prefix_may_be_empty(base_directory):
    model = open_model(base_directory, tokenizer=create_tokenizer(adds_bos=False))
    assert_matches_network(model, load_network(base_directory), (3, 14, 20, 37), (0, 3, 11, 14, 20, 28, 36))


@torch.no_grad()
def test_soft_capped_logits_match_transformers(base_directory):
    model, query = open_model(base_directory), create_queries((), AllLogProbs())[0]
    (window,) = build_windows(query, model.traits)
    batch = CanvasBatch([window.sequence], [window.rows], model.traits, model.weights_handle.device)
    actual = model.adapter.head(model.network)(model.adapter.compute_canvas_states(model.network, batch))
    expected = compute_expected_canvas_logits(load_network(base_directory), query, model.traits, (0, 8, 16, 24, 32))
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_separate_loras_match_peft_and_the_reference_has_them_disabled(random_lora, is_loaded):
    network, directory = random_lora
    model = open_model(network if is_loaded else directory)
    assert model.base.weights_handle is model.weights_handle
    assert_matches_network(model, network)
    canvas_query = create_queries((), BothLogProbs())[0]
    causal_query = Query(canvas_query.tokens, read=np.arange(37), readout=BothLogProbs())
    with network.disable_adapter(), torch.no_grad():
        canvas_logits = compute_expected_canvas_logits(network, canvas_query, model.traits, (0, 8, 16, 24, 32))
        encoder_logits = compute_encoder_logits(network, torch.tensor([[BOS_ID, *causal_query.tokens]]))[0, :-1]
    for query, pair, expected in [
        (canvas_query, (model, model.base), canvas_logits),
        (causal_query, (model.causal_view, model.base.causal_view), encoder_logits),
    ]:
        target_log_probs, reference_log_probs = execute_queries([query], *pair)[0].transpose(1, 0, 2)
        np.testing.assert_allclose(reference_log_probs, expected.log_softmax(-1), atol=1e-4, rtol=0)
        assert np.abs(target_log_probs - reference_log_probs).max() > 0.1


def test_text_longer_than_the_context_is_split_between_canvases(base_directory):
    model, tokens = open_model(base_directory), np.arange(10, 110)
    whole = Query(tokens, [58, 99], [58, 99, 60])
    first, second = build_windows(whole, model.traits)
    assert (len(first.rows), second.sequence.canvas_starts) == (0, (1, 41))
    assert second.sequence.tokens[second.sequence.length :].tolist() == [BOS_ID, *tokens[56:96]]
    assert np.isfinite(execute_queries([whole], model)[0]).all()


def test_prefix_is_encoded_once_and_the_head_sees_only_read_rows(base_directory, monkeypatch):
    model, embedded_counts, normalized_counts = open_model(base_directory), [], []
    model.network.model.encoder.language_model.embed_tokens.register_forward_hook(
        lambda _, inputs, output: embedded_counts.append(inputs[0].numel())
    )
    model.network.model.decoder.norm.register_forward_hook(
        lambda _, inputs, output: normalized_counts.append(len(output))
    )
    execute_queries(create_queries((), AllLogProbs())[:2], model)
    assert (embedded_counts, normalized_counts) == ([1 + 32], [37])


def test_noise_is_uniform_and_independent_of_the_hidden_tokens_and_of_added_tokens(base_directory):
    tokenizer = create_tokenizer()
    tokenizer.add_tokens(["added"])
    traits, masked = open_model(base_directory).traits, np.arange(0, 4000, 2)
    noisy = apply_noise(Query(np.full(4000, 9), masked), traits)
    assert set(noisy[masked]) == set(range(len(VOCABULARY)))
    assert set(noisy[1::2]) == {9}
    other = apply_noise(
        Query(np.full(4000, 8), masked[::-1], [0]), open_model(base_directory, tokenizer=tokenizer).traits
    )
    assert other[masked].tolist() == noisy[masked].tolist()
    # Cached results are keyed by the masks, so a change of the noise would mix old and new results.
    assert noisy[masked[:4]].tolist() == [97, 91, 106, 14]


def test_turn_boundaries_equal_the_assistant_mask_of_trl(base_directory):
    model, messages = open_model(base_directory), create_chat(*create_texts(4, seed=0, length=5))
    encoded = model.encoder.tokenizer.apply_chat_template(
        messages, chat_template=read_trl_template("diffusion_gemma_training"), return_assistant_tokens_mask=True
    )
    expected = np.flatnonzero(np.diff([*encoded["assistant_masks"], 0])).tolist()
    document = model.encoder.encode(Passage(messages=tuple(messages)), seed=0)
    assert [BOS_ID, *document.tokens] == encoded["input_ids"]
    assert find_turn_boundaries(document, document.tokens).tolist() == expected
    rewritten = document.rewrite(["w1", "w2"])
    assert find_turn_boundaries(document, rewritten.tokens).tolist() == [expected[0], len(rewritten.tokens)]


@pytest.mark.parametrize("adapter_name", ["diffusion_gemma"])
def test_adapter_passes_the_plugin_check(base_directory, adapter_name):
    assert open_model(base_directory).adapter.name == adapter_name
    check_adapter(base_directory, create_texts(2, seed=0, length=20))


def test_attacks_run_in_the_modes_that_they_support_whatever_the_order_and_batch(random_lora):
    members, nonmembers = create_texts(2, seed=1, length=20), create_texts(2, seed=2)
    attacks = ["sama:steps=2", "informia", "gradnorm:masks=1", CausalLoss()]
    audit = functools.partial(dlm.audit, random_lora[1], attacks=attacks, no_controls=True, quiet=True)
    run, reordered = audit(members, nonmembers), audit(members[::-1], nonmembers[::-1], batch_size=1)
    assert set(run.attacks) == {
        *("sama_steps-2", "informia", "gradnorm_masks-1"),
        *("causal_loss@causal", "informia@causal", "gradnorm_masks-1@causal"),
    }
    for key in run.attacks:
        np.testing.assert_allclose(run.scores(key), np.flip(reordered.scores(key), axis=1), atol=1e-4)
    input_ids = create_tokenizer()(members, return_tensors="pt").input_ids
    logits = compute_encoder_logits(random_lora[0], input_ids).detach()
    losses = cross_entropy(logits[:, :-1].transpose(1, 2), input_ids[:, 1:], reduction="none")
    np.testing.assert_allclose(run.scores("causal_loss@causal")[0], -losses.mean(1), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": "its"}, "needs attention maps"),
        ({"attacks": "trajectory"}, "needs hidden states"),
        ({"mask_token_id": 4}, "Remove --mask_token_id"),
        ({"block_size": 4}, "Remove --mask_token_id"),
    ],
)
def test_unsupported_attacks_and_flags_are_refused(base_directory, forbid_weight_loading, options, message):
    with pytest.raises(dlm.AuditError, match=message):
        dlm.audit(base_directory, create_texts(5, 1), create_texts(5, 2), ref_model=base_directory, **options)


def test_bidirectional_encoder_and_finetune_are_refused(base_directory, tmp_path, forbid_weight_loading):
    with pytest.raises(dlm.AuditError, match="do not implement the training objective"):
        dlm.finetune(base_directory, create_texts(5, 1), tmp_path / "tuned")
    directory = base_directory.copy(tmp_path / "bidirectional")
    text_config = json.loads((directory / "config.json").read_text())["text_config"]
    edit_config(directory, text_config=text_config | {"use_bidirectional_attention": "all"})
    with pytest.raises(dlm.AuditError, match="use_bidirectional_attention='all'"):
        open_model(directory)


def compute_canvas_loss(network, input_ids, rng):
    """The denoising loss on one random canvas of the response. Half of the steps use self-conditioning."""
    response_start = input_ids[0].tolist().index(VOCABULARY.index("model")) + 2
    start = rng.choice(range(response_start, input_ids.shape[1], CANVAS_LENGTH))
    clean = torch.full((len(input_ids), CANVAS_LENGTH), EOS_ID)
    clean[:, : input_ids.shape[1] - start] = input_ids[:, start : start + CANVAS_LENGTH]
    is_replaced = rng.random(clean.shape) < rng.uniform(1e-4, 1 - 1e-4, (len(clean), 1))
    noisy = torch.from_numpy(np.where(is_replaced, rng.integers(len(VOCABULARY), size=clean.shape), clean))
    inputs = {"input_ids": input_ids[:, :start], "decoder_input_ids": noisy}
    with torch.no_grad():
        draft_logits = network(**inputs).logits if rng.random() < 0.5 else None
    return cross_entropy(network(**inputs, self_conditioning_logits=draft_logits).logits.transpose(1, 2), clean)


def train_lora(base_directory, output_directory, stacks, step_count):
    """Train on the members. The encoder's next-token loss is added if the encoder has a LoRA."""
    network, rng = add_lora(load_network(base_directory), stacks), np.random.default_rng(0)
    conversations = [row["messages"] for row in create_chat_rows(MEMBER_SEED, MEMBER_COUNT)]
    input_ids = create_tokenizer().apply_chat_template(conversations, return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-2, betas=(0.8, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, step_count)
    for _ in range(step_count):
        loss = compute_canvas_loss(network, input_ids.repeat(3, 1), rng)
        if stacks == "both":
            loss += cross_entropy(compute_encoder_logits(network, input_ids)[:, :-1].transpose(1, 2), input_ids[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    network.save_pretrained(output_directory)


def create_chat_rows(seed, count):
    prompts, responses = create_texts(count, [seed, 0], length=4), create_texts(count, [seed, 1], length=6)
    return [{"messages": create_chat(*contents)} for contents in zip(prompts, responses, strict=True)]


def run_audit(lora_directory, candidate_seed=MEMBER_SEED, **options):
    members = write_jsonl(lora_directory / "members.jsonl", create_chat_rows(candidate_seed, MEMBER_COUNT))
    nonmembers = write_jsonl(lora_directory / "nonmembers.jsonl", create_chat_rows(2, count=14))
    return dlm.audit(lora_directory, members, nonmembers, **options).summary()


@pytest.mark.slow
def test_default_audit_finds_a_leak_in_the_encoder_but_none_for_unseen_texts(base_directory, tmp_path):
    """With the usual recipe, the encoder memorises long before the decoder does."""
    train_lora(base_directory, tmp_path, "both", step_count=10)
    summary = run_audit(tmp_path)
    assert summary.verdict.kind == "leak"
    assert {"ref", "loss"} <= {metrics.result.name for metrics in summary.significant_attacks}
    assert {metrics.result.scope for metrics in summary.significant_attacks} >= {"causal", "prompt-causal"}
    unseen_summary = run_audit(tmp_path, candidate_seed=3)
    assert unseen_summary.verdict.headline.startswith("Inconclusive: no attack clearly beats chance")
    canvas_summary = run_audit(tmp_path, candidate_seed=3, attacks="sama:steps=1", max_length=64, no_controls=True)
    assert "no attack with a reference scored the scope 'causal'" in canvas_summary.verdict.headline


def test_default_audit_finds_a_leak_that_is_only_in_the_decoder(base_directory, tmp_path):
    train_lora(base_directory, tmp_path, "decoder", step_count=60)
    summary = run_audit(tmp_path)
    assert summary.verdict.kind == "leak"
    assert "response" in {metrics.result.scope for metrics in summary.significant_attacks}
    assert np.ptp(summary.run.attacks["rarity@causal"].values) < 1e-4


def test_extraction_decodes_canvas_by_canvas_and_in_the_causal_mode(base_directory, random_lora):
    model, positions = open_model(base_directory), np.arange(5, 11)

    def compute_distributions(tokens, remaining):
        return execute_queries([Query(tokens, remaining, remaining, AllLogProbs())], model)[0]

    tokens, _ = decode_plainly(compute_distributions, np.arange(10, 30), positions, lambda position: position // 8)
    assert execute_queries([Query(tokens, read=positions, readout=GreedyDecoding())], model)[0] == 6
    chats = [create_chat(*create_texts(2, seed)) for seed in range(2)]
    spans = dlm.extract(random_lora[1], chats, quantization="none", score_on="response").spans
    assert set(zip(spans["scope"], spans["context"], strict=True)) == {
        ("response", "prefix"),
        ("response", "both"),
        ("causal", "prefix"),
    }
