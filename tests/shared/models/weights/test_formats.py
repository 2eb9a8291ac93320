"""Quantized checkpoints against transformers on the weights that they stand for."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.cpu import kernels as cpu_kernels
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.decoder import load_decoder
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.weights import checkpoint, linear
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from kvrelay.shared.models.weights.fp8_linear import Fp8Linear
from kvrelay.shared.models.weights.int4_linear import Int4Linear
from tests.support.adapters import RECIPES, Peft, adapted_stepper
from tests.support.models import tiny_model
from tests.support.quantized_models import SPELLINGS, WIDE, pack_awq, pack_gptq, quantized_model
from tests.support.steps import load
from tests.support.whole_model import TOKENS, assert_matches, on_ranks, outputs

CPU = torch.device("cpu")
BIASED = WIDE | {"attention_bias": True, "mlp_bias": True}
DOWN = "model.layers.0.mlp.down_proj"


def down(decoder):
    return decoder.layers[0].feed_forward.linears["down"]


def edited(tmp_path, spelling, tensors=dict, **settings):
    """`tensors` gives those to replace, or None for those to drop. `settings` go into quantization_config."""
    folder = shutil.copytree(quantized_model(spelling, **WIDE).folder, tmp_path / "model")
    old = load_file(folder / "model.safetensors")
    save_file({name: each for name, each in (old | tensors(old)).items() if each is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("pack", "stride", "digest"), [(pack_gptq, 5, "965cbb2ee3a9b751"), (pack_awq, 1, "ab84ea5c059b2a59")]
)
def test_the_packers_of_these_tests_write_what_the_real_tools_do(pack, stride, digest):
    """The digests come from `QuantLinear.pack` in AutoGPTQ 0.7.1 and `WQLinear_GEMM.from_linear` in AutoAWQ 0.2.9."""
    index = torch.arange(64 * 96).view(64, 96)
    codes, scales, zeros = index * index // 7 % 16, (1 + index[:, :3] % 5).half() / 64, 1 + index[:, :3] * 7 // 3 % 15
    tensors = pack(codes.int(), scales, zeros.int(), torch.arange(96) * stride % 96 // 32)
    content = b"".join(tensors[name].contiguous().numpy().tobytes() for name in sorted(tensors))
    assert hashlib.sha256(content).hexdigest()[:16] == digest


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_matches_transformers_on_any_number_of_ranks(spelling, monkeypatch):
    """Two ranks cut blocks, three cut groups at odd places, and twelve share KV heads and have less than a group."""
    monkeypatch.setattr(linear, "_CHUNK_WEIGHTS", 1)
    model = quantized_model(spelling, **BIASED)
    whole = load(model.folder)
    assert isinstance(down(whole), Fp8Linear | Int4Linear)
    torch.testing.assert_close(
        down(whole).dequantized(), load_file(model.dequantized / "model.safetensors")[f"{DOWN}.weight"]
    )
    assert_matches(outputs(whole), model.dequantized)
    for size in (2, 3, 12):
        assert_matches(on_ranks([load(model.folder, mesh=Mesh(rank, size)) for rank in range(size)]), model.dequantized)


@pytest.mark.parametrize(
    ("family", "spelling", "overrides"),
    [
        ("deepseek_v3", "fp8-block", {"first_k_dense_replace": 2}),
        ("deepseek_v3", "gptq-act-order", {"first_k_dense_replace": 2}),
        ("qwen3_5", "fp8-block", {}),
        ("qwen3_5", "awq", {}),
        ("qwen3_5_moe", "fp8-block", {}),
        ("qwen3_next", "fp8-block", {}),
        ("gemma4", "compressed-fp8-channel", {}),
    ],
)
def test_other_blocks_take_quantized_projections(family, spelling, overrides):
    model = quantized_model(spelling, family, **overrides)
    assert_matches(outputs(load(model.folder)), model.dequantized)
    assert_matches(on_ranks([load(model.folder, mesh=Mesh(rank, 2)) for rank in range(2)]), model.dequantized)


def test_a_shard_may_begin_inside_a_word():
    for spelling in ("awq", "gptq", "compressed-int4-channel"):
        model = quantized_model(spelling, intermediate_size=104)
        assert_matches(on_ranks([load(model.folder, mesh=Mesh(rank, 3)) for rank in range(3)]), model.dequantized)


def test_quantizing_at_load_is_rounding_by_channel_whatever_the_ranks():
    folder, expected = tiny_model(**BIASED), quantized_model("compressed-fp8-channel", **BIASED).dequantized
    config = load_config(folder, "fp8")
    for size in (1, 2):
        ranks = [load_decoder(folder, config, device=CPU, dtype=torch.float32, mesh=Mesh(n, size)) for n in range(size)]
        assert_matches(on_ranks(ranks), expected)


@pytest.mark.parametrize("spelling", ["fp8-block", "fp8-tensor", "compressed-fp8-channel", "modelopt-block"])
def test_activations_are_rounded_only_with_fp8_units_and_if_the_checkpoint_says_so(spelling, monkeypatch):
    folder = quantized_model(spelling, **WIDE).folder
    unrounded = outputs(load(folder))
    monkeypatch.setattr(cpu_kernels, "has_fp8_units", lambda device: True)
    change = (outputs(load(folder)) - unrounded).abs().mean()
    assert change == 0 if spelling == "modelopt-block" else 0.01 < change < 0.6


def test_fused_segments_take_the_largest_static_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "has_fp8_units", lambda device: True)
    larger = {"model.layers.0.self_attn.k_proj.activation_scale": torch.tensor(0.25)}
    assert (
        load(edited(tmp_path, "fp8-tensor", lambda old: larger)).layers[0].mixer.linears["qkv"].matrix.input_scale
        == 0.25
    )


@pytest.mark.parametrize("spelling", ["fp8-skipping", "gptq-act-order"])
def test_adapters_apply_to_quantized_projections(spelling, tmp_path):
    model = quantized_model(spelling, **WIDE)
    peft = Peft(model.dequantized, tmp_path, {"everywhere": RECIPES["everywhere"]})
    found = adapted_stepper(load(model.folder), [peft.folders["everywhere"]]).step([(0, TOKENS, len(TOKENS))])
    torch.testing.assert_close(found, peft.logprobs("everywhere", TOKENS), atol=5e-4, rtol=0)


@pytest.mark.parametrize("spelling", ["fp8-block", "fp8-tensor", "gptq", "gptq-act-order", "awq"])
def test_dummy_weights_are_the_float_ones_quantized(spelling, tmp_path):
    shutil.copy(quantized_model(spelling, **WIDE).folder / "config.json", tmp_path)
    whole, half = (down(load(tmp_path, dummy=True, mesh=mesh)).dequantized() for mesh in (Mesh(), Mesh(1, 2)))
    floats = down(load(tiny_model(**WIDE), dummy=True)).dequantized()
    assert torch.equal(half, whole[:, 128:])
    assert 0.01 < (whole - floats).norm() / floats.norm() < 0.12


@pytest.mark.parametrize("spelling", ["fp8-block", "gptq-act-order"])
def test_other_weights_load_into_the_same_tensors(spelling):
    decoder, other = load(quantized_model(spelling).folder), quantized_model(spelling, seed=1)
    address = down(decoder).matrix[0].data_ptr()
    decoder.load(Checkpoint(other.folder))
    assert down(decoder).matrix[0].data_ptr() == address
    assert_matches(outputs(decoder), other.dequantized)


def test_what_tools_leave_unsaid_is_accepted(tmp_path):
    """A module in floats that no skip list names, and a bias of zeros that the model does not have."""
    model = quantized_model("gptq", **WIDE)
    floats = {f"{DOWN}.weight": load_file(model.dequantized / "model.safetensors")[f"{DOWN}.weight"]}
    changes = {f"{DOWN}.{name}": None for name in ("qweight", "qzeros", "scales", "g_idx")} | floats
    changes["model.layers.0.mlp.up_proj.bias"] = torch.zeros(256)
    assert_matches(outputs(load(edited(tmp_path, "gptq", lambda old: changes))), model.dequantized)


@pytest.mark.parametrize(
    ("spelling", "suffix", "change", "reason"),
    [
        ("fp8-block", "weight", lambda old: old.float(), "does not explain.*down_proj.weight_scale_inv"),
        ("fp8-block", "weight", lambda old: old.float().to(torch.float8_e5m2), "down_proj.weight is stored as F8_E5M2"),
        ("fp8-block", "weight_scale_inv", lambda old: None, "lacks the tensor layers.0.mlp.down_proj.weight_scale"),
        ("fp8-block", "weight_scale_inv", lambda old: old.T.contiguous(), r"shape \[2, 3\].*implies \[3, 2\]"),
        (
            "fp8-block",
            "weight_scale_inv",
            lambda old: old * torch.nan,
            "weight_scale_inv has scales that are not finite",
        ),
        ("fp8-tensor", "weight_scale_inv", lambda old: old.repeat(256), r"weight_scale_inv has shape \[256\]"),
        ("fp8-tensor", "activation_scale", lambda old: None, "lacks the tensor.*down_proj.input_scale"),
        ("fp8-tensor", "activation_scale", lambda old: old * 0, "activation_scale is not one positive number"),
        ("gptq", "qweight", lambda old: old.T.contiguous(), r"qweight has shape \[384, 32\]"),
        ("gptq", "qweight", lambda old: old.long(), "qweight is stored as I64"),
        ("gptq", "qzeros", lambda old: old + 1, "qzeros has zero points other than 8"),
        ("gptq", "g_idx", lambda old: old.flip(0), "g_idx reorders the inputs"),
        ("gptq", "scales", lambda old: old * torch.inf, "scales has scales that are not finite"),
        ("gptq", "bias", lambda old: torch.ones(384), "does not explain.*down_proj.bias"),
        ("gptq-act-order", "g_idx", lambda old: old * 2, "g_idx does not divide the inputs"),
        ("gptq-act-order", "g_idx", lambda old: None, "lacks the tensor.*g_idx"),
        ("awq", "qzeros", lambda old: None, "lacks the tensor.*qzeros"),
        ("compressed-int4", "weight_shape", lambda old: old - 1, r"weight_shape is \[383, 255\]"),
        ("compressed-int4", "weight_global_scale", lambda old: torch.ones(1), "does not explain.*weight_global_scale"),
    ],
)
def test_a_tensor_that_does_not_fit_its_description_is_refused(tmp_path, spelling, suffix, change, reason):
    name = f"{DOWN}.{suffix}"
    with pytest.raises(StartupError, match=reason):
        load(edited(tmp_path, spelling, lambda old: {name: change(old.get(name))}))


@pytest.mark.parametrize(
    ("spelling", "settings", "reason"),
    [
        ("gptq", {"quant_method": "awq"}, "qweight has shape"),
        ("awq", {"quant_method": "gptq"}, "qweight has shape"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "zero points other than 8"),
        ("awq", {"group_size": 64}, "scales has shape"),
        ("awq", {"modules_to_not_convert": ["o_proj"]}, "lacks the tensor.*o_proj.weight; it has.*qweight"),
        ("fp8-block", {"weight_block_size": None}, "weight_scale_inv has shape"),
        ("fp8-block", {"ignored_layers": ["o_proj"]}, "o_proj.weight is stored as F8_E4M3"),
    ],
)
def test_a_description_that_does_not_fit_its_tensors_is_refused(tmp_path, spelling, settings, reason):
    with pytest.raises(StartupError, match=reason):
        load(edited(tmp_path, spelling, **settings))


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="it reads Linux's account of the process")
def test_pages_that_were_read_do_not_stay_resident(tmp_path, monkeypatch):
    megabyte = 1 << 20
    monkeypatch.setattr(checkpoint, "_RESIDENT_BYTES", megabyte)
    save_file({str(n): torch.full((megabyte,), float(n)) for n in range(16)}, tmp_path / "model.safetensors")
    source = Checkpoint(tmp_path)
    first = source.read("1", (megabyte,))
    assert [source.read(str(n), (megabyte,)).min() for n in range(16)] == list(range(16))
    mapping = Path("/proc/self/smaps").read_text().partition(str(tmp_path / "model.safetensors"))[2]
    assert int(re.search(r"Rss:\s*(\d+) kB", mapping)[1]) * 1024 <= 12 * megabyte  # The file has 64.
    assert first.max() == 1
