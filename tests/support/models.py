"""Tiny seeded models saved by transformers, and what transformers computes with them."""

import functools
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

VOCAB_SIZE = 512
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS_TOKEN_ID = SPECIAL_TOKENS.index("<|im_end|>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 12,
    "num_key_value_heads": 6,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "pad_token_id": 0,
    "eos_token_id": EOS_TOKEN_ID,
}
# The last layer is recurrent too. A state's cells do not fill its slabs, and two value heads share each key head.
_HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 6,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_HYBRID_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 48,
}
_LATENT = {
    "num_key_value_heads": 12,
    "head_dim": 8,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
}
_LATENT_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 512,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}
_GEMMA4 = {"sliding_window": 48, "global_head_dim": 32, "vocab_size_per_layer_input": VOCAB_SIZE}
# As the small ones are, and as the one with experts is. On two ranks, each holds the one KV head of the full layers.
_GEMMA4_SHARING = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
}
_GEMMA4_EXPERTS = _GEMMA4 | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 3,
    "moe_intermediate_size": 40,
    "final_logit_softcapping": 30.0,
}
# family: (transformers' model type, what sets it apart)
FAMILIES = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 48}),
    "gemma3": (
        "gemma3_text",
        {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 8},
    ),
    "gemma4": ("gemma4_text", _GEMMA4_SHARING),
    "gemma4_moe": ("gemma4_text", _GEMMA4_EXPERTS),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "num_experts": 6,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 40,
        },
    ),
    "qwen3_5": ("qwen3_5_text", _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", _HYBRID | _HYBRID_EXPERTS),
    "qwen3_next": ("qwen3_next", _HYBRID | _HYBRID_EXPERTS | {"mlp_only_layers": [1]}),
    "deepseek_v2": ("deepseek_v2", _LATENT | {"q_lora_rank": None, "rope_parameters": _LATENT_YARN}),
    "deepseek_v3": ("deepseek_v3", _LATENT | {"n_group": 4, "topk_group": 2, "rope_parameters": _LATENT_YARN}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT | {"v_head_dim": 32}),
    "glm4_moe": (
        "glm4_moe",
        {
            "attention_bias": True,
            "use_qk_norm": True,
            "n_routed_experts": 6,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 40,
            "routed_scaling_factor": 1.5,
        },
    ),
    "minimax_m2": (
        "minimax_m2",
        {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 40, "partial_rotary_factor": 0.5},
    ),
    "ministral3": (
        "ministral3",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 128.0,
                "original_max_position_embeddings": 32,
                "llama_4_scaling_beta": 0.3,
            }
        },
    ),
    "qwen2_moe": (
        "qwen2_moe",
        {
            "num_experts": 6,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 40,
            "shared_expert_intermediate_size": 80,
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "intermediate_size": 64,
            "sliding_window": 48,
            "max_position_embeddings": 131072,
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 64}),
    "granite": (
        "granite",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.5,
        },
    ),
    "granite_moe": (
        "granitemoe",
        {
            "num_local_experts": 5,
            "intermediate_size": 48,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 1.5,
        },
    ),
}
# These have no family, and transformers' own classes run them.
LONG_TAIL = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": 12, "head_dim": 8}),
    "phi": ("phi", {"head_dim": 8}),
    "phi3": ("phi3", {"sliding_window": 48}),
    "olmo2": ("olmo2", {}),
    "cohere2": ("cohere2", {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}),
    "starcoder2": ("starcoder2", {"sliding_window": 48}),
    "gemma2": ("gemma2", {"sliding_window": 48, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8}),
}
# For Gemma 3. A window's page then takes three slabs, and fills only half of the last.
UNEQUAL_GROUPS = {
    "num_hidden_layers": 7,
    "layer_types": [*["sliding_attention"] * 2, "full_attention"] * 2 + ["sliding_attention"],
}
_CORPUS = """Once upon a time there was a small server that kept its pages in a store. The quick brown fox jumps over
the lazy dog. Hello world, what is the capital of France? You are a helpful assistant, and the user asks questions about
the weather, numbers, history and science. Please answer with one short sentence. Workers come and go, but nothing that
they have computed is ever lost, because every other worker can read it back whenever another request needs it.
{"name": "value", "items": [1, 2, 3], "enabled": true, "other": false, "nothing": null} system user assistant"""


def tiny_model(family="llama", *, seed=0, **config_overrides) -> Path:
    """A float32 model folder with a tokenizer. It is shared between processes: copy it before changing it."""
    recipe = repr((family, seed, sorted(config_overrides.items()))).encode() + Path(__file__).read_bytes()
    cache = Path(tempfile.gettempdir()) / f"kvrelay-test-models-{os.getuid()}"
    folder = cache / f"{family}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not folder.exists():
        cache.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=cache))
        _save_model(draft, family, seed, config_overrides)
        _save_tokenizer(draft)
        try:
            draft.rename(folder)
        except OSError:  # another process was faster
            shutil.rmtree(draft)
    return folder


def reference_greedy(folder, token_ids, max_tokens) -> list[int]:
    """The next `max_tokens` tokens by transformers' greedy choice, EOS ignored."""
    import torch

    prompt = torch.tensor([list(token_ids)])
    output = reference_model(folder).generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=max_tokens, do_sample=False, eos_token_id=None
    )
    return output[0, prompt.shape[1] :].tolist()


def reference_logprobs(folder, token_ids):
    """A [len(token_ids), vocab] tensor whose row i holds the logprobs of the token that follows `token_ids[i]`."""
    import torch

    with torch.no_grad():
        return reference_model(folder)(torch.tensor([list(token_ids)])).logits[0].log_softmax(-1)


@functools.lru_cache(maxsize=8)
def reference_model(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    if getattr(model.config, "attn_logit_softcapping", None):  # the default attention of some releases drops the cap
        model.set_attn_implementation("eager")
    return model


def _save_model(folder, family, seed, overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, traits = (FAMILIES | LONG_TAIL).get(family, (family, {}))
    config = AutoConfig.for_model(model_type, **{**_SHAPE, **traits, **overrides})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.ndim >= 2:  # large enough that attention is peaked and the logits are spread out
                weight.copy_(noise * 1.5 / weight.shape[-1] ** 0.5)
            elif name.endswith(".A_log"):  # slow decays, so that a state remembers many pages
                weight.copy_(1.5 * noise - 4)
            elif name == "model.norm.weight":  # mixed signs, or tied embeddings would repeat the last token
                weight.copy_(2 * (noise - noise.mean()) - int(family == "gemma3"))  # Gemma adds 1 to norms
            else:
                weight.add_(0.2 * noise)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "layer_scalar")):
                buffer.add_(0.2 * torch.randn(buffer.shape, generator=generator))
    model.save_pretrained(folder)


def _save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS, _CORPUS.title()], trainer)
    assert tokenizer.get_vocab_size() == VOCAB_SIZE
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
