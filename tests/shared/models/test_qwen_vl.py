"""Text through Qwen's vision-language checkpoints, whose towers are ignored."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.steps import Stepper, load, random_tokens, worst_error

TEXT = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


def as_published(folder, model_type):
    """Qwen2.5-VL's settings are flat and call its RoPE `mrope`. Qwen3-VL-MoE's experts have their inputs first."""
    if model_type == "qwen2_5_vl":
        rope = {"rope_theta": 1e4, "rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]}}
        flat = {name: value for name, value in TEXT.items() if name != "rope_parameters"}
        (folder / "config.json").write_text(json.dumps({"model_type": model_type, **flat, **rope}))
    if model_type == "qwen3_vl_moe":
        tensors = load_file(folder / "model.safetensors")
        for name, tensor in tensors.items():
            if ".experts." in name and (tensor.shape[1] == 64) == name.endswith("down_proj"):
                tensors[name] = tensor.mT.contiguous()
        save_file(tensors, folder / "published.safetensors")
        (folder / "published.safetensors").replace(folder / "model.safetensors")


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_text_equals_transformers(tmp_path, model_type):
    torch.manual_seed(0)
    text = TEXT | (EXPERTS if model_type.endswith("moe") else {})
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=VISION | {"embed_dim": 16})
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).requires_grad_(False).eval()
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.05))
    model.save_pretrained(tmp_path)
    as_published(tmp_path, model_type)
    sequences = random_tokens([40, 9])
    expected = [model(torch.tensor([tokens])).logits[0].log_softmax(-1) for tokens in sequences]
    assert worst_error(Stepper(load(tmp_path)).ragged(sequences), expected) < 1e-4
