"""Gemma 4 as it is published. `test_forward` has its ordinary steps."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.layers.gemma4_attention import SharedKvAttention
from tests.support.models import reference_logprobs, tiny_model
from tests.support.steps import Stepper, load, random_tokens, worst_error


def published(folder, target, **changes):
    """The model inside one that has towers, with its full layers' heads given as `global_…`."""
    text = json.loads((folder / "config.json").read_text())
    text.pop("per_layer_config", None)
    text |= {"global_head_dim": 32, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision", **changes}
    (target / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    tensors = load_file(folder / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
    unused = ["vision_tower.std_scale", "audio_tower.output_proj.bias", "embed_vision.embedding_projection.weight"]
    if text["num_kv_shared_layers"]:
        unused += [f"language_model.layers.4.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
    save_file(tensors | {f"model.{name}": torch.ones(2) for name in unused}, target / "model.safetensors")
    return target


@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe"])
def test_a_published_folder_gives_the_same_logprobs(family, tmp_path):
    folder, sequences = tiny_model(family), random_tokens([70])
    results = Stepper(load(published(folder, tmp_path))).ragged(sequences)
    assert worst_error(results, [reference_logprobs(folder, sequences[0])]) < 5e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "bidirectional"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ({"per_layer_config": {"01": {"intermediate_size": 8}}}, "per_layer_config that changes intermediate_size"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
    ],
)
def test_what_no_block_computes_is_refused(changes, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        load_config(published(tiny_model("gemma4"), tmp_path, **changes))


def test_layers_that_share_kv_have_no_pages_and_run_only_for_wanted_tokens(monkeypatch):
    stepper, mix, seen = Stepper(load(tiny_model("gemma4"))), SharedKvAttention.mix, []
    monkeypatch.setattr(SharedKvAttention, "mix", lambda self, x, *rest: seen.append(len(x)) or mix(self, x, *rest))
    stepper.step([(0, list(range(40)), 1)])
    assert seen == [1, 1]
    assert sorted(layer for group in stepper.layout.groups for layer in group.layers) == [0, 1, 2]
