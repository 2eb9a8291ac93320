import dataclasses
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.kv_fields import kv_fields
from kvrelay.shared.models.layers import attention
from kvrelay.shared.worker.settings import WorkerSettings
from kvrelay.shared.worker.sizing import resolve_settings

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 7,
    "num_attention_heads": 32,
    "vocab_size": 99,
}
LLAMA = {"model_type": "llama", **SHAPE}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}
OLD_SPELLINGS = [
    LLAMA,
    {**LLAMA, "rope_theta": 500000, "rope_scaling": {"type": "linear", "factor": 2.0}, "torch_dtype": "bfloat16"},
    {**SHAPE, "model_type": "mistral"},
    {**SHAPE, "model_type": "mistral", "sliding_window": None},
    {**SHAPE, "model_type": "qwen2", "sliding_window": 64, "max_window_layers": 3, "rope_scaling": YARN},
    {**SHAPE, "model_type": "qwen2", "sliding_window": 64, "max_window_layers": 3, "use_sliding_window": True},
    {**SHAPE, "model_type": "qwen3", "rope_theta": 1000000, "rope_scaling": None},
    {**SHAPE, "model_type": "gemma3_text", "sliding_window_pattern": 3, "rope_local_base_freq": 5000},
    {**SHAPE, "model_type": "mistral", "layer_types": ["full_attention"] + ["sliding_attention"] * 6, "head_dim": 8},
    {**SHAPE, "model_type": "mixtral"},
    {**SHAPE, "model_type": "glm4_moe"},
    {**SHAPE, "model_type": "minimax_m2", "partial_rotary_factor": 0.5, "rotary_dim": 64},
    {"model_type": "mistral3", "text_config": {**SHAPE, "model_type": "ministral3"}, "tie_word_embeddings": False},
    {**SHAPE, "model_type": "deepseek_v2", "num_experts_per_tok": 6, "moe_intermediate_size": 64, "q_lora_rank": None},
    {**SHAPE, "model_type": "deepseek_v3", "rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
    {**SHAPE, "model_type": "glm4_moe_lite"},
    {"model_type": "gemma4", "text_config": {**SHAPE, "vocab_size_per_layer_input": 99, "num_kv_shared_layers": 1}},
    {**SHAPE, "model_type": "gemma4_unified_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    {**SHAPE, "model_type": "gpt_oss"},
    {**SHAPE, "model_type": "qwen2_moe", "use_sliding_window": True, "max_window_layers": 4, "decoder_sparse_step": 2},
    {**SHAPE, "model_type": "granite"},
    {**SHAPE, "model_type": "granitemoe", "attention_multiplier": 0.015625},
    {**SHAPE, "model_type": "qwen3_moe"},
    {**SHAPE, "model_type": "qwen3_next", "rope_theta": 10000000, "full_attention_interval": 3},
    {"model_type": "qwen3_5", "text_config": SHAPE},
    {"model_type": "qwen3_5_moe", "text_config": SHAPE},
    {**SHAPE, "model_type": "qwen3_moe", "num_experts": 16, "use_sliding_window": True, "mlp_only_layers": [2]},
    {"model_type": "gemma3", "text_config": {**SHAPE, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}},
]


def config_of(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return load_config(folder)


@pytest.mark.parametrize("settings", OLD_SPELLINGS)
def test_a_config_means_the_same_after_transformers_rewrites_it(tmp_path, settings):
    old = config_of(tmp_path, settings)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    new = load_config(tmp_path)
    assert new == old
    assert kv_fields(new) == kv_fields(old)


def test_kv_fields_never_change():
    config = load_config(Path(__file__).parents[3] / "benchmarks/shapes/llama-3.1-8b")
    assert kv_fields(config) == {
        "hidden_size": "4096",
        "intermediate_size": "14336",
        "num_layers": "32",
        "num_heads": "32",
        "num_kv_heads": "8",
        "head_dim": "128",
        "vocab_size": "128256",
        "norm_eps": "1e-05",
        "norm_offset": "0",
        "embedding_scale": "1",
        "attention_scale": "0.0883883476483",
        "qkv_bias": "0",
        "out_bias": "0",
        "mlp_bias": "0",
        "qk_norm": "0",
        "output_norms": "0",
        "activation": "silu",
        "windows": ",".join(["0"] * 32),
        "ropes": ",".join(["llama3 500000 8 8192 1 4 1 0"] * 32),
    }


@pytest.mark.parametrize(
    ("change", "affects_kv"),
    [({"rope_theta": 2e4}, True), ({"rms_norm_eps": 1e-5}, True), ({"max_position_embeddings": 99}, False)],
)
def test_kv_fields_follow_what_affects_kv(tmp_path, change, affects_kv):
    assert (kv_fields(config_of(tmp_path, LLAMA)) != kv_fields(config_of(tmp_path, LLAMA | change))) == affects_kv


def test_yarn_extends_the_context(tmp_path):
    assert config_of(tmp_path, {**SHAPE, "model_type": "qwen3", "rope_scaling": YARN}).max_position == 131072


def test_the_context_ends_where_dual_chunk_attention_would_begin(tmp_path):
    chunks = {"chunk_size": 262144, "local_size": 8192, "original_max_position_embeddings": 262144}
    settings = {"model_type": "qwen2", "max_position_embeddings": 1010000, "dual_chunk_attention_config": chunks}
    assert config_of(tmp_path, SHAPE | settings).max_position == 262144


def test_whole_numbers_may_have_a_point(tmp_path):
    assert repr(config_of(tmp_path, LLAMA | {"hidden_size": 256.0})) == repr(config_of(tmp_path, LLAMA))


@pytest.mark.parametrize(
    ("model_type", "major", "dtype"),
    [("llama", 9, "float16"), ("gemma3_text", 9, "bfloat16"), ("gemma3_text", 7, "float32")],
)
def test_a_checkpoint_in_float16_runs_in_it_unless_it_would_overflow(tmp_path, monkeypatch, model_type, major, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    config = config_of(tmp_path, {**SHAPE, "model_type": model_type, "torch_dtype": "float16"})
    assert resolve_settings(WorkerSettings(), config, torch.device("cuda", 0)).dtype == dtype


@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt_oss"])
def test_float16_is_refused_where_it_would_overflow(tmp_path, model_type):
    config = config_of(tmp_path, {**SHAPE, "model_type": model_type})
    with pytest.raises(StartupError, match="overflows float16"):
        resolve_settings(WorkerSettings(dtype="float16"), config, torch.device("cpu"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "classifiers and reward models"),
        ({"model_type": "chatglm"}, "'chatglm'.*no code from a checkpoint"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized.*hqq"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "lacks the setting 'factor'"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"hidden_act": "relu"}, "'relu'"),
        ({"use_bidirectional_attention": True}, "bidirectional"),
        ({"attn_logit_softcapping": 50.0}, "softcapping"),
        ({"layer_types": ["linear_attention"] * 7}, "'linear_attention'"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9, but there are 8 experts"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "n_group is 7, which does not suit 256 experts"),
        ({"model_type": "deepseek_v3", "topk_group": 9}, "topk_group is 9, of 8 groups"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func 'softmax' is not supported"),
        ({"head_dim": 514}, "head size 514"),
        ({"num_key_value_heads": 5}, "5 KV heads"),
        ({"hidden_size": "big"}, "hidden_size is 'big'"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers is 2.5"),
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta is 0"),
        ({"rope_scaling": {"type": "linear", "factor": -2}}, "factor is -2"),
        ({"rms_norm_eps": float("inf")}, "rms_norm_eps is inf"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral9"}}, "'mistral9'"),
        ({"model_type": "gemma3", "text_config": {}, "quantization_config": {"quant_method": "hqq"}}, "quantized"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, change, reason):
    with pytest.raises(StartupError, match=reason):
        config_of(tmp_path, LLAMA | change)


def test_missing_or_broken_file(tmp_path):
    with pytest.raises(StartupError, match=r"no config\.json"):
        load_config(tmp_path)
    (tmp_path / "adapter_config.json").touch()
    with pytest.raises(StartupError, match="is an adapter"):
        load_config(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(StartupError, match="cannot read"):
        load_config(tmp_path)


def test_the_kv_fields_of_experts_and_multipliers_never_change(tmp_path):
    settings = {**SHAPE, "model_type": "granitemoe", "residual_multiplier": 0.22, "logits_scaling": 6}
    fields = kv_fields(config_of(tmp_path, settings))
    assert {name: value for name, value in fields.items() if "." in name} == {
        "ModelConfig.residual_scale": "0.22",
        "ExpertsConfig.num_experts": "8",
        "ExpertsConfig.top_k": "2",
        "ExpertsConfig.inner_size": "512",
        "ExpertsConfig.activation": "silu",
        "ExpertsConfig.renormalize": "1",
    }


def test_a_new_field_enters_the_keys_unless_it_is_at_its_default(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class AttentionConfig(attention.AttentionConfig):
        registers: int = 0

    def with_registers(registers):
        layers = [
            dataclasses.replace(layer, mixer=AttentionConfig(**vars(layer.mixer), registers=registers))
            for layer in old.layers
        ]
        return kv_fields(dataclasses.replace(old, layers=tuple(layers)))

    old = config_of(tmp_path, LLAMA)
    assert with_registers(0) == kv_fields(old)
    assert with_registers(4) == kv_fields(old) | {"AttentionConfig.registers": "4"}
