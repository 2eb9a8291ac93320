"""Qwen3.5 and Qwen3-Next, in the forms in which they are published."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config import load_config
from tests.support.models import reference_logprobs, reference_model, tiny_model
from tests.support.steps import Stepper, load, random_tokens, worst_error

TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "num_position_embeddings": 16}


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_folder_with_a_vision_tower_and_a_draft_layer_is_its_text_model(tmp_path, family):
    text = reference_model(tiny_model(family))
    config = AutoConfig.for_model(
        family, text_config=text.config.to_dict(), vision_config=TOWER | {"out_hidden_size": 96}
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {"mtp.fc.weight": torch.zeros(96, 192)}
    assert {"model.language_model.layers.0.linear_attn.A_log", "model.visual.pos_embed.weight"} <= set(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    sequences = random_tokens([40])
    references = [reference_logprobs(tiny_model(family), tokens) for tokens in sequences]
    assert worst_error(Stepper(load(tmp_path)).ragged(sequences), references) < 5e-4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"attn_output_gate": False}, "attn_output_gate"),
        ({"linear_num_value_heads": 7}, "7 value heads cannot share 6"),
        ({"layer_types": ["linear_attention"]}, "layer_types names 1 layers of 4"),
        ({"layer_types": ["mamba"] * 4}, "layers of type 'mamba'"),
        ({"layer_types": ["linear_attention"] * 4}, "without any layer of attention"),
        ({"linear_key_head_dim": 128, "linear_value_head_dim": 128}, "use --page-size 128 or more"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, change, words):
    settings = json.loads((tiny_model("qwen3_5") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | change))
    with pytest.raises(StartupError, match=words):
        load_config(tmp_path).cache_layout("float32", 16)
