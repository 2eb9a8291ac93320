"""Random LoRA adapters in PEFT's format, for a shape that has no weights."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from kvrelay.shared.lora.files import targets
from kvrelay.shared.lora.source import CONFIG_FILE, WEIGHTS_FILE
from kvrelay.shared.models.config import load_config


def write_adapter(model: Path, folder: Path, rank: int, seed: int) -> Path:
    """It covers every projection, and changes each one's outputs by about a fifth of its inputs' size."""
    config, rng = load_config(model), np.random.default_rng(seed)

    def random_matrix(rows: int, columns: int) -> np.ndarray:
        return ((rng.random((rows, columns), np.float32) - 0.5) * (1.5 / columns**0.5)).astype(np.float16)

    tensors = {}
    for (layer, name), target in targets(config).items():
        module = f"base_model.model.model.layers.{layer}.{name}"
        tensors[f"{module}.lora_A.weight"] = random_matrix(rank, target.projection.inputs)
        tensors[f"{module}.lora_B.weight"] = random_matrix(target.outputs, rank)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS_FILE)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / CONFIG_FILE).write_text(json.dumps(settings))
    return folder
