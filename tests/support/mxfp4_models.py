"""A tiny gpt-oss with random MXFP4 experts, beside the float model that transformers makes of the same bytes."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import tiny_model
from tests.support.quantized_models import QuantizedModel

_FOLDER = tempfile.TemporaryDirectory(prefix="kvrelay-mxfp4-")
_SKIPPED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


@functools.cache
def mxfp4_model() -> QuantizedModel:
    """Its hidden size is more than one run of 128 inputs. Two ranks can halve its experts, and three cannot."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, root = tiny_model("gpt_oss", hidden_size=160), Path(_FOLDER.name)
    model = QuantizedModel(shutil.copytree(source, root / "packed"), shutil.copytree(source, root / "floats"))
    packed, floats = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    random = functools.partial(torch.randint, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for name in [name for name in packed if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        groups = experts, outputs, inputs // 32
        least = 121 if "gate_up" in name else 116  # The gates are large enough that the limit clamps many.
        blocks, scales = random(0, 256, (*groups, 16)), random(least, least + 5, groups)
        scales[:, 3], scales[:, 5, 0] = 0, 0  # A row of zeros has the least exponent, and so has a group of them.
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    for folder, tensors in zip(model, (packed, floats), strict=True):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": _SKIPPED}
    (model.folder / "config.json").write_text(json.dumps(config))
    return model
