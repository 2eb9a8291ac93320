import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from kvrelay.shared.errors import RequestError, StartupError
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from tests.support.models import reference_model, tiny_model
from tests.support.steps import load
from tests.support.whole_model import TOKENS, assert_matches, on_ranks, outputs


def edited(tmp_path, edit):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_checkpoint_in_several_files(tmp_path):
    reference_model(tiny_model()).save_pretrained(tmp_path, max_shard_size="300KB")
    assert_matches(outputs(load(tmp_path)), tiny_model())
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(StartupError, match=r"lacks weight files.*model-00002"):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": null}')
    with pytest.raises(StartupError, match="has no weight_map"):
        load(tmp_path)


@pytest.mark.parametrize("stale_file", ["model-0.safetensors", "model-2.safetensors"])
def test_the_index_decides_between_two_copies_of_a_tensor(tmp_path, stale_file):
    shutil.copy(tiny_model() / "config.json", tmp_path)
    tensors, norm = load_file(tiny_model() / "model.safetensors"), "model.norm.weight"
    save_file({norm: tensors[norm]}, tmp_path / "model-1.safetensors")
    save_file(tensors | {norm: -tensors[norm]}, tmp_path / stale_file)
    with pytest.raises(StartupError, match=r"model.norm.weight is in both .*model-1.safetensors"):
        load(tmp_path)
    weight_map = dict.fromkeys(tensors, stale_file) | {norm: "model-1.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_matches(outputs(load(tmp_path)), tiny_model())


def test_base_model_embeds_but_does_not_generate(tmp_path):
    base = reference_model(tiny_model("qwen2")).model
    base.save_pretrained(tmp_path)
    decoder = load(tmp_path)
    hidden = outputs(decoder)
    torch.testing.assert_close(hidden, base(torch.tensor([TOKENS])).last_hidden_state[0], atol=5e-4, rtol=0)
    with pytest.raises(RequestError, match="no output layer"):
        decoder.logits(hidden)


@pytest.mark.parametrize(("model_type", "family"), [("gemma3", "gemma3"), ("mistral3", "mistral")])
def test_text_model_of_a_checkpoint_with_vision(tmp_path, model_type, family):
    text = reference_model(tiny_model(family))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tied = text.config.tie_word_embeddings
    config = AutoConfig.for_model(
        model_type, text_config=text.config.to_dict(), vision_config=vision, tie_word_embeddings=tied
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    assert_matches(outputs(load(tmp_path)), tiny_model(family))


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("model.layers.1.mlp.up_proj.weight", None, "lacks the tensor layers.1.mlp.up_proj.weight"),
        (
            "model.layers.0.mlp.up_proj.weight",
            torch.ones(192, 96, dtype=torch.int8),
            "I8, but config.json implies floats",
        ),
        ("model.layers.0.mlp.up_proj.weight", torch.ones(192, 48), r"shape \[192, 48\]"),
        ("model.layers.0.mlp.up_proj.weight_scale", torch.ones(1), "does not explain.*weight_scale"),
        ("model.layers.0.self_attn.k_scale", torch.ones(6), "per-tensor"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(tmp_path, name, tensor, reason):
    folder = edited(
        tmp_path, lambda old: {key: value for key, value in (old | {name: tensor}).items() if value is not None}
    )
    with pytest.raises(StartupError, match=reason):
        load(folder)


def test_truncated_and_pickled_files_are_refused(tmp_path):
    weights = edited(tmp_path, dict) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(StartupError, match="cannot read"):
        load(weights.parent)
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(StartupError, match="only pickle-format"):
        load(weights.parent)


def test_weights_outlive_their_file(tmp_path):
    weights = edited(tmp_path, dict) / "model.safetensors"
    decoder = load(weights.parent)
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert_matches(outputs(decoder), tiny_model())


def test_dummy_weights_need_only_the_config(tmp_path):
    shutil.copy(tiny_model() / "config.json", tmp_path)
    whole, half = load(tmp_path, dummy=True), load(tmp_path, dummy=True, mesh=Mesh(1, 2))

    def down(decoder, layer):
        return decoder.layers[layer].feed_forward.linears["down"].weight

    weight = down(whole, 0)
    assert weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert not torch.equal(weight, down(whole, 1))
    assert torch.equal(down(half, 0), weight[:, 96:])
    assert outputs(whole).isfinite().all()


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granite_moe"])
def test_experts_load_as_transformers_holds_them_too(family, tmp_path):
    reference_model(tiny_model(family)).save_pretrained(tmp_path, save_original_format=False)
    assert (
        load_file(tmp_path / "model.safetensors").keys() != load_file(tiny_model(family) / "model.safetensors").keys()
    )
    assert_matches(outputs(load(tmp_path)), tiny_model(family))


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_other_weights_load_into_the_same_tensors(family):
    decoder = load(tiny_model(family))
    tensors = decoder.embedding, decoder.layers[1].mixer.linears["qkv"].weight
    decoder.load(Checkpoint(tiny_model(family, seed=1)))
    assert decoder.embedding is tensors[0] and decoder.layers[1].mixer.linears["qkv"].weight is tensors[1]
    assert_matches(outputs(decoder), tiny_model(family, seed=1))


@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("llama", 2),
        ("llama", 3),
        ("qwen3_moe", 3),
        ("granite_moe", 2),
        ("gemma4_moe", 12),
        ("qwen3_5", 3),
        ("qwen3_next", 2),
        ("minimax_m2", 12),
    ],
)
def test_ranks_together_match_transformers(family, size):
    folder = (
        tiny_model(attention_bias=True, mlp_bias=True, intermediate_size=100)
        if family == "llama"
        else tiny_model(family)
    )
    decoders = [load(folder, mesh=Mesh(rank, size)) for rank in range(size)]
    qkv = next(layer.mixer.linears["qkv"] for layer in decoders[1].layers if "qkv" in layer.mixer.linears)
    query_heads = 24 if family in ("qwen3_5", "qwen3_next") else 12  # Their gates are as wide as their queries.
    assert len(qkv.dequantized()) == (query_heads // size + 2 * max(1, 6 // size)) * 16
    assert_matches(on_ranks(decoders), folder)


def test_kv_heads_must_divide_among_ranks():
    with pytest.raises(StartupError, match=r"tp-size 4 .* 6 KV heads"):
        load(tiny_model(), mesh=Mesh(0, 4))
