"""Finds a model's folder, downloading it from the Hugging Face hub if need be."""

import glob
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kvrelay.shared.errors import StartupError

_INDEX = "model.safetensors.index.json"
_DESCRIPTION_FILES = ["*.json", "*.jinja", "tokenizer*.model", "merges.txt", "vocab.txt"]
# `*.safetensors` would also fetch `consolidated.safetensors`, a second copy of the weights in Mistral's repositories.
# The second pattern finds the layers that follow an embedding model's pooling, such as 2_Dense.
_WEIGHT_FILES = ["model*.safetensors", "[0-9]_*/model.safetensors"]
_OTHER_FORMATS = ["original/*", "onnx/*", "openvino/*", "runs/*"]


def resolve_model(model: str, revision: str | None, *, weights: bool) -> Path:
    """The folder of `model`, a path or a hub id. Weights are downloaded only if `weights` is set."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise StartupError(f"model {model!r} is a file; give the folder that holds config.json and the safetensors")
    if model.startswith((".", "/", "~")):
        raise StartupError(f"model folder {model!r} does not exist")

    # These are imported late, because a model in a folder does not need the hub client.
    from huggingface_hub import errors

    from kvrelay.shared.models import hub
    from kvrelay.shared.models.progress import download_progress

    wanted = _DESCRIPTION_FILES + (_WEIGHT_FILES if weights else [])
    try:
        with download_progress(model):
            folder = hub.download(model, revision, wanted, unwanted=_OTHER_FORMATS)
            # An index may also list files of other names, such as layers-0.safetensors and mtp.safetensors.
            if weights and (missing := [name for name in _indexed_names(folder) if not (folder / name).is_file()]):
                wanted += [glob.escape(name) for name in missing if name.endswith(".safetensors")]
                folder = hub.download(model, revision, wanted, unwanted=_OTHER_FORMATS)
            return folder
    except StartupError:
        raise
    except errors.GatedRepoError as error:
        raise StartupError(f"model {model!r} is gated: accept its licence on the hub and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"model {model!r} has no revision {revision!r}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"model {model!r} is neither a folder nor a model on the Hugging Face hub (a private one needs HF_TOKEN)"
        ) from error
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        raise StartupError(f"model {model!r} is not a folder, and could not be downloaded: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's safetensors files, in a fixed order."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if files := [folder / name for name in _indexed_names(folder)]:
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


def _indexed_names(folder: Path) -> list[str]:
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
