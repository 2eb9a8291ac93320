"""The files in a model's folder: which hold its tensors, and how its JSON is read."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kvrelay.shared.errors import StartupError

_INDEX = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's safetensors files, in a fixed order."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if files := [folder / name for name in indexed_names(folder)]:
        if missing := [file.name for file in files if not file.is_file()]:
            raise StartupError(f"{folder} lacks weight files that {_INDEX} lists: {', '.join(missing)}")
        return files
    if files := sorted(folder.glob("model*.safetensors")):
        return files
    if any(file.suffix in (".bin", ".pt", ".pth", ".ckpt") for file in folder.iterdir()):
        raise StartupError(f"{folder} has only pickle-format weights, which can run code; convert them to safetensors")
    raise StartupError(f"{folder} has no model.safetensors; other formats (pickle, GGUF) are not supported")


def locate_tensors(folder: Path, contents: Mapping[Path, Iterable[str]]) -> dict[str, Path]:
    """The file to read each tensor from, given the names in each file. Where several have one, the index decides."""
    holders: dict[str, list[Path]] = {}
    for path, names in contents.items():
        for name in names:
            holders.setdefault(name, []).append(path)
    # The index of a large model has megabytes, and few checkpoints hold a tensor twice.
    weight_map = _weight_map(folder) if any(len(paths) > 1 for paths in holders.values()) else {}
    locations = {}
    for name, paths in holders.items():
        locations[name] = paths[0] if len(paths) == 1 else folder / weight_map.get(name, "")
        if locations[name] not in paths:
            raise StartupError(f"{name} is in both {paths[0]} and {paths[1].name}, and no {_INDEX} says which to read")
    return locations


def indexed_names(folder: Path) -> list[str]:
    """The files that the checkpoint's index lists, whether or not the folder has them."""
    return sorted(set(_weight_map(folder).values()))


def _weight_map(folder: Path) -> dict[str, str]:
    """The name of each tensor's file, if there is an index. A model.safetensors goes before any index."""
    if (folder / "model.safetensors").is_file() or not (folder / _INDEX).is_file():
        return {}
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise StartupError(f"{folder / _INDEX} has no weight_map")
    return {tensor: str(file) for tensor, file in weight_map.items()}


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files, which must hold an object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content
