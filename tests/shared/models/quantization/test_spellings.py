"""What `quantization_config` says, how it enters the page keys, and the memory that it implies."""

import json
import re
from pathlib import Path

import pytest

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.footprint import weight_bytes
from kvrelay.shared.models.kv_fields import kv_fields

SHAPES = Path(__file__).parents[4] / "benchmarks/shapes"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "channel"}


def compressed(weights, inputs=None, **settings):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **settings}


@pytest.fixture
def config_with(tmp_path):
    def make(quantization, flag=None, shape="llama-3.1-8b"):
        settings = json.loads((SHAPES / shape / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(settings | {"quantization_config": quantization}))
        return load_config(tmp_path, flag)

    return make


@pytest.mark.parametrize(
    ("entry", "skipped", "kept"),
    [
        ("model.layers.1.mlp", "layers.1.mlp.up_proj", "layers.11.mlp.up_proj"),
        ("model.layers.1", "layers.1.mlp.up_proj", "layers.10.mlp.up_proj"),
        ("model.layers.1.*", "layers.1.mlp.up_proj", "layers.10.mlp.up_proj"),
        ("mlp.gate", "layers.0.mlp.gate", "layers.0.mlp.gate_proj"),
        ("gate", "layers.0.block_sparse_moe.gate", "layers.0.mlp.shared_expert_gate"),
        ("model.layers.*.self_attn", "layers.3.self_attn.o_proj", "layers.3.mlp.up_proj"),
        ("model.language_model.layers.0.mlp.up_proj", "layers.0.mlp.up_proj", "layers.0.mlp.gate_proj"),
        ("language_model.model.layers.0.mlp.up_proj", "layers.0.mlp.up_proj", "layers.0.mlp.gate_proj"),
        ("re:.*mlp.gate$", "layers.0.mlp.gate", "layers.0.mlp.gate_proj"),
        ("re:model.layers.[0-2].mlp", "layers.2.mlp.up_proj", "layers.3.mlp.up_proj"),
        ("mtp.layers.0.mlp.up_proj", None, "layers.0.mlp.up_proj"),
        ("vision_tower.encoder.layers.0.mlp", None, "layers.0.mlp.up_proj"),
    ],
)
def test_a_skip_list_names_whole_parts(config_with, entry, skipped, kept):
    quantization = config_with(FP8 | {"modules_to_not_convert": [entry]}).quantization
    assert quantization.format_of(kept) and not (skipped and quantization.format_of(skipped))


def test_compressed_tensors_skips_a_module_and_not_its_children(config_with):
    ignore = ["model.language_model.layers.0.linear_attn", "model.language_model.layers.0.linear_attn.in_proj_a"]
    quantization = config_with(compressed(INT4, ignore=ignore)).quantization
    assert quantization.format_of("layers.0.linear_attn.in_proj_qkv")
    assert not quantization.format_of("layers.0.linear_attn.in_proj_a")


def test_a_long_skip_list_is_compiled_once(config_with, monkeypatch):
    quantization = config_with(FP8 | {"ignored_layers": [f"layers.{n}.mlp.gate" for n in range(600)]}).quantization
    assert quantization.format_of("layers.0.mlp.up_proj")
    with monkeypatch.context() as patch:
        patch.delattr(re, "compile")
        patch.delattr(re, "match")
        last = quantization.format_of("layers.599.mlp.gate")
    assert last is None


def test_modules_may_differ_in_format(config_with):
    modules = "layers.0.self_attn.q_proj", "layers.0.mlp.down_proj", "layers.0.mlp.up_proj"

    def formats(settings):
        return [str(config_with(settings).quantization.format_of(module)) for module in modules]

    dynamic = {"lm_head": {}, "-:.*attn.*": {}, r"+:.*\.down_proj": {"group_size": 32}}
    assert formats(GPTQ | {"dynamic": dynamic}) == [
        "None",
        "int4 in groups of 32 (gptq)",
        "int4 in groups of 128 (gptq)",
    ]
    some = GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.up_proj"]]}
    assert [name != "None" for name in formats(some)] == [True, False, True]
    mixed = compressed(INT4, format="mixed-precision")
    mixed["config_groups"]["group_0"]["format"] = "pack-quantized"
    mixed["config_groups"]["group_1"] = {"targets": ["re:.*down_proj"], "weights": FLOAT8, "format": "float-quantized"}
    assert [name[:4] for name in formats(mixed)] == ["int4", "fp8 ", "int4"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quantized with bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "an unnamed method"),
        (GPTQ | {"bits": 8}, "gptq in 8 bits"),
        (GPTQ | {"dynamic": {".*down_proj": {"bits": 3}}}, "gptq in 3 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"lm_head": True}, "lm_head True"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"sym": "false"}, "sym is 'false'"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not a regular expression"),
        ({"quant_method": "gptq"}, "lacks the setting 'bits'"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        (FP8 | {"weight_block_size": [1, 32]}, r"weight_block_size \[1, 32\]"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"ignored_layers": "lm_head"}, "ignored_layers is 'lm_head', not a list"),
        (FP8 | {"ignored_layers": [3]}, "names the module 3"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt's NVFP4"),
        (compressed(INT4 | {"num_bits": 8}), "in int8 weights"),
        (compressed(INT4 | {"type": "float"}), "in float4 weights"),
        (compressed(INT4, FLOAT8), "int4 weights and float8 activations"),
        (compressed(INT4, format="marlin-24"), "format 'marlin-24'"),
        (compressed(FLOAT8 | {"strategy": "group", "group_size": 32}), "strategy 'group'"),
        (compressed(FLOAT8 | {"strategy": "block", "block_structure": [64, 64]}), "block_structure"),
        (compressed(FLOAT8, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(INT4, transform_config={"config_groups": {"v": {}}}), "transform_config"),
        ("fp8", "not an object"),
        ({"quantization": "FP8"}, "quantization is 'FP8', not an object"),
        (GPTQ | {"dynamic": True}, "dynamic is True, not an object"),
    ],
)
def test_other_formats_are_refused_by_name(config_with, settings, reason):
    with pytest.raises(StartupError, match=reason):
        config_with(settings)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("quantize_config.json", {"group_size": 128}, "lacks the setting 'bits'"),
        ("quantize_config.json", {"bits": "4"}, "has a malformed setting: bits is '4'"),
        ("hf_quant_config.json", {"quantization": {}}, "lacks the setting 'quant_algo'"),
    ],
)
def test_a_fault_in_a_tools_own_file_names_that_file(config_with, tmp_path, name, content, reason):
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(StartupError, match=f"{name} {reason}"):
        config_with(None)


def test_the_description_of_onnx_exports_is_not_that_of_the_weights(config_with, tmp_path):
    (tmp_path / "quantize_config.json").write_text(json.dumps({"per_channel": True, "per_model_config": {}}))
    assert not config_with(None).quantization.formats


def test_the_flag_leaves_fp8_alone_and_refuses_int4(config_with):
    assert config_with(FP8, "fp8") == config_with(FP8)
    with pytest.raises(StartupError, match="for float checkpoints, and this one is int4"):
        config_with(GPTQ, "fp8")


def test_the_key_fields_never_change(config_with):
    def fields(settings, flag=None, has_fp8_units=True):
        return config_with(settings, flag).quantization.key_fields(has_fp8_units=has_fp8_units)

    assert fields(None) == fields({"quant_method": "compressed-tensors", "kv_cache_scheme": FLOAT8}) == {}
    assert fields(None, "fp8") == {"quantization.0": " fp8 by channel at load, rounding dynamic"}
    assert fields(None, "fp8", has_fp8_units=False) == {"quantization.0": " fp8 by channel at load, rounding none"}
    assert fields(FP8 | {"activation_scheme": "static", "ignored_layers": ["re:x"]}) == {
        "quantization.0": "x float",
        "quantization.1": " fp8 by block, rounding static",
    }
    assert fields(GPTQ | {"desc_act": True}) == {"quantization.0": " int4 in groups of 128 (gptq, act-order)"}
    assert fields(GPTQ | {"sym": False}) == {"quantization.0": " int4 in groups of 128 (gptq, asymmetric)"}


def test_a_front_door_need_not_know_the_format(config_with):
    assert kv_fields(config_with(GPTQ)) == kv_fields(config_with(None, "fp8")) == kv_fields(config_with(None))


@pytest.mark.parametrize(
    ("shape", "settings", "flag", "ranks", "gigabytes"),
    [
        ("llama-3.1-8b", None, None, 1, 16.06),
        ("llama-3.1-8b", None, "fp8", 1, 9.08),
        ("llama-3.1-8b", GPTQ, None, 1, 5.81),
        ("llama-3.1-8b", GPTQ, None, 2, 3.96),
        ("llama-3.1-8b", FP8 | {"ignored_layers": ["mlp"]}, None, 1, 14.72),
        ("qwen3-30b-a3b", FP8, None, 1, 31.15),
        ("gemma-4-26b-a4b", None, "fp8", 1, 25.98),
        ("gpt-oss-20b", {"quant_method": "mxfp4"}, None, 1, 13.74),
    ],
)
def test_the_launcher_knows_the_packed_size(config_with, shape, settings, flag, ranks, gigabytes):
    assert weight_bytes(config_with(settings, flag, shape), 2, ranks) / 1e9 == pytest.approx(gigabytes, abs=0.02)
