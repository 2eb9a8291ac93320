"""Says which of a collection of real configs kvrelay accepts, and why it refuses the others. It needs no weights.

python -m benchmarks.census FOLDER...

Every JSON file that names a `model_type` counts as a checkpoint's config.json. If it is called NAME_config.json, then
NAME_hf_quant_config.json is its sidecar.
"""

import argparse
import json
import logging
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.choice import kernels_for
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.files import read_json
from kvrelay.shared.models.long_tail.config import LongTailConfig
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.weights.checkpoint import DummyCheckpoint
from kvrelay.shared.models.weights.loader import WeightLoader
from kvrelay.shared.worker.long_tail import load_checked

CPU = torch.device("cpu")
_SIDECAR = "hf_quant_config.json"
_SMALL_SIZES = {"vocab_size": 256, "intermediate_size": 32, "moe_intermediate_size": 32}


def find_configs(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*.json")) if _names_model_type(path)]


def refusal_of(path: Path) -> str | None:
    """Why a checkpoint with this config would be refused, or None if it would be served."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(path, folder / "config.json")
        sidecar = path.with_name(path.name.removesuffix("config.json") + _SIDECAR)
        if sidecar.is_file():
            shutil.copy(sidecar, folder / _SIDECAR)
        try:
            config = load_config(folder)
            if isinstance(config, LongTailConfig):
                _check_narrow_copy(folder, config)
            else:
                _build_without_memory(config)
        except StartupError as error:
            return " ".join(str(error).replace(f"{folder}/", "").split())
    return None


def _names_model_type(path: Path) -> bool:
    try:
        return "model_type" in read_json(path)
    except StartupError:
        return False


def _build_without_memory(config: ModelConfig) -> None:
    """Builds every layer at its real size, and in its quantized format, on torch's meta device."""
    weights = WeightLoader(
        checkpoint=DummyCheckpoint(CPU, torch.bfloat16, config.norm_offset, has_head=not config.tied_embeddings),
        kernels=kernels_for(CPU),
        mesh=Mesh(),
        device=torch.device("meta"),
        dtype=torch.bfloat16,
        hidden_size=config.hidden_size,
        norm_eps=config.norm_eps,
        norm_offset=config.norm_offset,
        quantization=config.quantization,
    )
    Decoder(config, weights)


def _check_narrow_copy(folder: Path, config: LongTailConfig) -> None:
    """Runs a worker's checks at start, on dummy weights with one KV head. The layers and the head size are real."""
    num_heads = config.num_heads // config.num_kv_heads
    sizes = _SMALL_SIZES | {
        "num_attention_heads": num_heads,
        "num_key_value_heads": 1,
        "hidden_size": num_heads * config.head_dim,
    }
    parsed = config.for_transformers()
    own_sizes = {parsed.attribute_map.get(name, name): size for name, size in sizes.items() if hasattr(parsed, name)}
    settings = read_json(folder / "config.json") | own_sizes | {"pad_token_id": 0}
    (folder / "config.json").write_text(json.dumps(settings))
    narrow = load_config(folder)
    assert isinstance(narrow, LongTailConfig)
    load_checked(None, narrow, CPU, torch.float32, Mesh())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    folders = parser.parse_args().folders
    if missing := [folder for folder in folders if not folder.is_dir()]:
        parser.error(f"{missing[0]} is not a folder")
    logging.disable(logging.WARNING)
    transformers.logging.set_verbosity_error()

    paths = [path for folder in folders for path in find_configs(folder)]
    num_accepted = 0
    for path in paths:
        if reason := refusal_of(path):
            print(f"refused   {path}: {reason}", flush=True)
        else:
            print(f"accepted  {path}", flush=True)
            num_accepted += 1
    print(f"{num_accepted} of {len(paths)} accepted")


if __name__ == "__main__":
    main()
