"""Experts in each format and layout, and on any ranks, against transformers on the weights that they stand for."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.cpu import kernels as cpu_kernels
from kvrelay.shared.kernels.expert_formats.dense import DenseMatrices
from kvrelay.shared.kernels.expert_usage import TOUCHED_IF_UNIFORM, by_expert
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.decoder import load_decoder
from kvrelay.shared.models.families import common_experts
from kvrelay.shared.models.layers import expert_layouts
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from tests.support.models import tiny_model
from tests.support.mxfp4_models import mxfp4_model
from tests.support.quantized_models import SPELLINGS, quantized_model
from tests.support.steps import Stepper, load, random_tokens
from tests.support.whole_model import assert_matches, on_ranks, outputs

# Two ranks keep its blocks of 128 whole. Its inputs are a block and a part, and its shared expert is two routed ones.
WIDE = {
    "hidden_size": 160,
    "num_hidden_layers": 1,
    "num_experts": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 512,
}
EXPERT = "model.layers.0.mlp.experts.1"
STACK = "model.layers.0.mlp.experts.down_proj"


def ranks(folder, size, **options):
    return [load(folder, mesh=Mesh(rank, size), **options) for rank in range(size)]


def block(decoder):
    return decoder.layers[0].feed_forward


def matrices(decoder):
    return block(decoder)._experts.down


def edited(tmp_path, source, change):
    """`change` edits the dictionary of tensors."""
    folder, tensors = shutil.copytree(source, tmp_path / "model"), load_file(source / "model.safetensors")
    change(tensors)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


def packed(spelling):
    return mxfp4_model() if spelling == "mxfp4" else quantized_model(spelling, "qwen2_moe", **WIDE)


@pytest.mark.parametrize("spelling", [*SPELLINGS, "mxfp4"])
def test_each_format_matches_transformers_on_any_number_of_ranks(spelling):
    model = packed(spelling)
    whole = load(model.folder)
    assert not isinstance(matrices(whole), DenseMatrices)
    assert_matches(outputs(whole), model.dequantized)
    for size in (2, 3):
        assert_matches(on_ranks(ranks(model.folder, size)), model.dequantized)


@pytest.mark.parametrize(
    ("spelling", "size", "shape"),
    [
        ("fp8-block", 1, (4 + 2, 160, 256)),
        ("fp8-block", 2, (4 + 2, 160, 128)),
        ("fp8-block", 3, (1, 160, 256)),
        ("compressed-fp8-channel", 3, (4 + 2, 160, 85)),
        ("gptq-act-order", 2, (2, 160, 256)),
        ("mxfp4", 2, (6, 160, 32)),
        ("mxfp4", 3, (2, 160, 64)),
    ],
)
def test_experts_stay_whole_only_where_shards_would_cut_a_block(spelling, size, shape):
    assert matrices(load(packed(spelling).folder, mesh=Mesh(0, size))).shape == shape


@pytest.mark.parametrize("family", ["gpt_oss", "qwen2_moe", "deepseek_v3", "granite_moe", "gemma4_moe"])
def test_whole_experts_on_request(family, monkeypatch):
    monkeypatch.setattr(expert_layouts, "_WEIGHTS_PER_PIECE", 1)
    decoders = ranks(tiny_model(family), 2, expert_parallel=True)
    own_experts = [len(by_expert(each.expert_usage[1])[0]) for each in (*decoders, load(tiny_model(family)))]
    assert own_experts[0] + own_experts[1] == own_experts[2]
    assert_matches(on_ranks(decoders), tiny_model(family))


def test_more_ranks_than_whole_experts_are_refused():
    with pytest.raises(StartupError, match="4 experts cannot be divided whole among 6 ranks"):
        load(tiny_model("mixtral"), mesh=Mesh(0, 6), expert_parallel=True)


def test_a_shared_expert_is_an_mlp_where_adapters_may_change_it():
    fused, apart = (load(tiny_model("qwen2_moe"), takes_adapters=each) for each in (False, True))
    assert (matrices(fused).shape.experts, matrices(apart).shape.experts) == (6 + 2, 6)
    assert_matches(outputs(apart), tiny_model("qwen2_moe"))


def test_a_shared_expert_may_stay_floats_and_a_router_may_be_quantized(tmp_path):
    model, router = packed("compressed-int4"), "model.layers.0.mlp.gate"
    floats = load_file(model.dequantized / "model.safetensors")
    tensors, rounded = SPELLINGS["compressed-int4"].pack(router, floats[f"{router}.weight"])

    def change(old):
        for name in [name for name in old if ".shared_expert." in name or name.startswith(f"{router}.")]:
            del old[name]
        old |= {name: each for name, each in floats.items() if ".shared_expert." in name}
        old |= {f"{router}.{suffix}": each for suffix, each in tensors.items()}

    decoder = load(edited(tmp_path / "packed", model.folder, change))
    expected = edited(tmp_path / "floats", model.dequantized, lambda old: old.update({f"{router}.weight": rounded}))
    assert_matches(outputs(decoder), expected)


def test_one_projection_of_a_shared_expert_may_stay_floats(tmp_path):
    model = packed("compressed-int4")
    up = "model.layers.0.mlp.shared_expert.up_proj"

    def change(tensors):
        for suffix in ("packed", "scale", "shape"):
            del tensors[f"{up}.weight_{suffix}"]
        tensors[f"{up}.weight"] = load_file(model.dequantized / "model.safetensors")[f"{up}.weight"]

    assert_matches(outputs(load(edited(tmp_path, model.folder, change))), model.dequantized)


def test_shards_may_cut_the_rows_of_blocks_if_the_down_projections_are_floats(tmp_path):
    model = packed("fp8-block")
    floats = load_file(model.dequantized / "model.safetensors")

    def change(tensors):
        for name in [name for name in floats if name.endswith(".down_proj.weight")]:
            tensors[name] = floats[name]
            del tensors[f"{name}_scale_inv"]

    assert_matches(on_ranks(ranks(edited(tmp_path, model.folder, change), 3)), model.dequantized)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_fp8_blocks(tmp_path, monkeypatch, is_transposed):
    """transformers saves a model that it has quantized so. Qwen3-VL-MoE has the values and the scales transposed."""
    layout = expert_layouts.TRANSFORMERS_LAYOUT._replace(is_transposed=is_transposed)
    monkeypatch.setattr(common_experts, "TRANSFORMERS_LAYOUT", layout)

    def stack(tensors):
        for suffix in ("", "_scale_inv"):
            gates, ups, downs = (
                torch.stack([tensors.pop(f"{EXPERT[:-1]}{n}.{name}_proj.weight{suffix}") for n in range(4)])
                for name in ("gate", "up", "down")
            )
            for name, stacked in ((f"{EXPERT[:-1]}gate_up_proj", torch.cat((gates, ups), 1)), (STACK, downs)):
                tensors[name + suffix] = stacked.mT if is_transposed else stacked

    model = packed("fp8-block")
    folder = edited(tmp_path, model.folder, stack)
    assert_matches(on_ranks(ranks(folder, 2)), model.dequantized)
    whole, half = (matrices(load(folder, dummy=True, mesh=mesh)).dequantized(1) for mesh in (Mesh(), Mesh(1, 2)))
    assert torch.equal(half, whole[:, 128:])


def test_quantizing_at_load():
    def quantized(folder, size):
        config, cpu = load_config(folder, "fp8"), torch.device("cpu")
        return [load_decoder(folder, config, device=cpu, dtype=torch.float32, mesh=Mesh(n, size)) for n in range(size)]

    assert_matches(
        on_ranks(quantized(tiny_model("qwen2_moe", **WIDE), 2)), packed("compressed-fp8-channel").dequantized
    )
    # gpt-oss's floats are transposed and interleaved.
    floats, (whole,) = load(tiny_model("gpt_oss")), quantized(tiny_model("gpt_oss"), 1)
    found, expected = (block(each)._experts.gate_up.dequantized(2) for each in (whole, floats))
    assert 0.01 < (found - expected).norm() / expected.norm() < 0.04
    torch.testing.assert_close(on_ranks(quantized(tiny_model("gpt_oss"), 2)), outputs(whole), atol=5e-4, rtol=0)


def test_all_experts_take_the_largest_static_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "has_fp8_units", lambda device: True)
    larger, source = {f"{EXPERT}.down_proj.activation_scale": torch.tensor(0.25)}, packed("fp8-tensor").folder
    decoder = load(edited(tmp_path, source, lambda tensors: tensors.update(larger)))
    assert matrices(decoder).rounds_inputs and matrices(decoder).input_scale == 0.25
    decoder.load(Checkpoint(source))
    assert matrices(decoder).input_scale.item() == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("spelling", "name", "change", "reason"),
    [
        ("mxfp4", f"{STACK}_scales", lambda old: old.fill_(255), "down_proj_scales has scales that are not finite"),
        ("mxfp4", f"{STACK}_blocks", lambda old: old.flatten(2), r"down_proj_blocks has shape \[6, 160, 32\]"),
        ("mxfp4", f"{STACK}_blocks", lambda old: old.view(torch.int8), "down_proj_blocks is stored as I8"),
        ("fp8-block", f"{EXPERT}.up_proj.weight", lambda old: old.float(), r"1.up_proj.weight is stored as F32"),
        ("gptq-act-order", f"{EXPERT}.up_proj.g_idx", lambda old: old.flip(0), "1.up_proj orders its inputs otherwise"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(tmp_path, spelling, name, change, reason):
    folder = edited(tmp_path, packed(spelling).folder, lambda tensors: tensors.update({name: change(tensors[name])}))
    with pytest.raises(StartupError, match=reason):
        load(folder)


def test_an_expert_that_no_rank_has_is_refused(tmp_path):
    extra = {"model.layers.0.mlp.experts.6.up_proj.weight": torch.ones(40, 96)}
    with pytest.raises(StartupError, match=r"does not explain: layers.0.mlp.experts.6.up_proj"):
        load(
            edited(tmp_path, tiny_model("qwen2_moe"), lambda old: old.update(extra)),
            mesh=Mesh(0, 2),
            expert_parallel=True,
        )


def test_gpt_oss_has_the_tensors_of_its_published_index():
    layer = {name for name in load_file(mxfp4_model().folder / "model.safetensors") if ".layers.1.mlp." in name}
    experts = [f"experts.{name}_proj_{part}" for name in ("gate_up", "down") for part in ("bias", "blocks", "scales")]
    assert layer == {f"model.layers.1.mlp.{name}" for name in ("router.weight", "router.bias", *experts)}


@pytest.mark.parametrize("spelling", ["fp8-block", "awq", "gptq-act-order", "mxfp4"])
def test_dummy_experts_are_packed_and_the_same_on_any_ranks(tmp_path, spelling):
    shutil.copy(packed(spelling).folder / "config.json", tmp_path)
    whole = load(tmp_path, dummy=True)
    assert not isinstance(matrices(whole), DenseMatrices)
    assert matrices(whole).dequantized(1).std().item() == pytest.approx(0.02, rel=0.1)
    last = matrices(load(tmp_path, dummy=True, mesh=Mesh(1, 2), expert_parallel=True))
    assert torch.equal(last.dequantized(0), matrices(whole).dequantized(last.shape.experts))


@pytest.mark.parametrize(
    ("family", "spelling", "target"),
    [("gemma4_moe", "compressed-int4", "Linear"), ("qwen2_moe", "compressed-fp8-channel", r"re:.*experts\.\d+\.")],
)
def test_dummy_experts_take_a_layout_that_has_their_format(tmp_path, family, spelling, target):
    config = json.loads((tiny_model(family) / "config.json").read_text())
    config["quantization_config"] = copy.deepcopy(SPELLINGS[spelling].config)
    config["quantization_config"]["config_groups"]["group_0"]["targets"] = [target]
    (tmp_path / "config.json").write_text(json.dumps(config))
    layer = load(tmp_path, dummy=True).layers[0]
    experts = layer._routed.experts if family == "gemma4_moe" else layer.feed_forward
    assert not isinstance(experts._experts.down, DenseMatrices)


def test_dummy_weights_route_almost_uniformly(tmp_path):
    config = json.loads((tiny_model("gpt_oss") / "config.json").read_text())
    config |= {"num_hidden_layers": 12, "layer_types": None, "num_local_experts": 32, "intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    decoder = load(tmp_path, dummy=True)
    Stepper(decoder).step([(0, random_tokens([24])[0], 24)])
    usage = sum(decoder.expert_usage.values())
    assert by_expert(usage)[1].sum() / usage[TOUCHED_IF_UNIFORM] > 0.9
