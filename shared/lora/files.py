"""Reads a PEFT adapter, checks it against the model, and names it by its content. Front doors use it too: no torch."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvrelay.shared.cache.keys import digest_fields
from kvrelay.shared.errors import RequestError, invalid
from kvrelay.shared.lora.peft_config import PeftConfig, read_config
from kvrelay.shared.lora.settings import MAX_RANK
from kvrelay.shared.lora.source import CONFIG_FILE, WEIGHTS_FILE
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.projection import Split

_MAX_BYTES = 4 << 30
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>(?:model\.|language_model\.)*layers\.(?P<layer>\d{1,4})\.(?P<target>\w+\.\w+))"
    r"\.lora_(?P<side>[AB])(?:\.default)?\.weight",
    re.ASCII,
)
_VISION = re.compile(r"\b(vision_tower|multi_modal_projector)\.")  # text never passes through these


class Target(NamedTuple):
    """A segment of a projection, which an adapter may change."""

    projection: str  # Its block's name for the whole.
    split: Split
    inputs: int
    outputs: int


def targets(config: ModelConfig) -> dict[str, Target]:
    """Those that all layers have alike, by their names within a layer, in the order of the projections' segments."""
    first, *others = (layer.projections(config.hidden_size) for layer in config.layers)
    return {
        segment: Target(name, projection.split, projection.inputs, outputs)
        for name, projection in first.items()
        if all(layer.get(name) == projection for layer in others)
        for segment, outputs in projection.segments.items()
    }


class Stored(NamedTuple):
    dtype: str
    shape: list[int]
    data: memoryview


class Update(NamedTuple):
    """Adds `scale * b @ a` to a projection's weight."""

    a: Stored  # [rank, inputs]
    b: Stored  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class AdapterFiles:
    id: str
    rank: int  # the highest
    updates: dict[tuple[int, str], Update]  # by layer and target


def read_adapter(folder: Path, config: ModelConfig) -> AdapterFiles:
    try:
        _check_files(folder)
        peft = read_config(folder / CONFIG_FILE)
        updates = _pair_up(_read_tensors(folder / WEIGHTS_FILE), peft, config)
    except (OSError, RequestError) as error:
        raise invalid(f"cannot use the adapter in {str(folder)!r}: {error}", "lora_path") from None
    # Page keys hold the id, so a change to how it is made loses every adapter's cached pages.
    fields = {
        f"{layer}.{target}": f"{scale.hex()} {_describe(a)} {_describe(b)}"
        for (layer, target), (a, b, scale) in updates.items()
    }
    return AdapterFiles(digest_fields(fields).hex(), max(a.shape[0] for a, _, _ in updates.values()), updates)


def _describe(tensor: Stored) -> str:
    return f"{tensor.dtype} {sha256(tensor.data).hexdigest()}"


def _check_files(folder: Path) -> None:
    if not (folder / CONFIG_FILE).is_file():
        raise invalid(f"it has no {CONFIG_FILE}")
    if not (folder / WEIGHTS_FILE).is_file():
        raise invalid(f"it has no {WEIGHTS_FILE}; pickle-format weights (.bin) can run code, and are never read")
    if (folder / WEIGHTS_FILE).stat().st_size > _MAX_BYTES:
        raise invalid(f"{WEIGHTS_FILE} is larger than {_MAX_BYTES >> 30} GiB")


def _read_tensors(path: Path) -> dict[str, Stored]:
    """The bytes that are hashed must be those that are used, even while a trainer overwrites the file. So it is not
    mapped, as the safetensors library would; and that library's parser of bytes copies them all under the GIL."""
    content = np.fromfile(path, np.uint8).data
    start = 8 + int.from_bytes(content[:8], "little")
    try:
        if start > len(content):
            raise ValueError("it ends inside its header")
        tensors = {}
        for name, entry in json.loads(bytes(content[8:start])).items():
            if name != "__metadata__":
                first, end = entry["data_offsets"]
                shape = [int(size) for size in entry["shape"]]
                tensors[name] = Stored(str(entry["dtype"]), shape, content[start:][first:end])
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise invalid(f"{path.name} is not a whole safetensors file: {error}") from None
    return tensors


def _pair_up(tensors: dict[str, Stored], peft: PeftConfig, config: ModelConfig) -> dict[tuple[int, str], Update]:
    known = targets(config)
    sides: defaultdict[tuple[int, str], dict[str, Stored]] = defaultdict(dict)
    scales = {}
    for name, tensor in tensors.items():
        if _VISION.search(name):
            continue
        match = _TENSOR.fullmatch(name)
        if not match or match["target"] not in known or int(match["layer"]) >= config.num_layers:
            raise invalid(
                f"the tensor {name[:200]!r} matches no module that can be adapted: those are "
                f"{', '.join(target.partition('.')[2] for target in known)} in layers 0 to {config.num_layers - 1}"
            )
        key, target, rank = (int(match["layer"]), match["target"]), known[match["target"]], peft.rank(match["module"])
        if not 0 < rank <= MAX_RANK:
            raise invalid(f"the rank must be from 1 to {MAX_RANK}, not {rank}")
        _check_tensor(name, tensor, [rank, target.inputs] if match["side"] == "A" else [target.outputs, rank])
        if sides[key].setdefault(match["side"], tensor) is not tensor:
            raise invalid(f"{name} is there twice, under different names")
        scales[key] = peft.scale(match["module"])
    if not sides:
        raise invalid("it has no tensor that matches a module of the language model")
    for (layer, target_name), pair in sides.items():
        if len(pair) < 2:
            raise invalid(f"{target_name} of layer {layer} needs both lora_A and lora_B")
    return {key: Update(pair["A"], pair["B"], scales[key]) for key, pair in sides.items()}


def _check_tensor(name: str, tensor: Stored, shape: list[int]) -> None:
    if tensor.dtype not in _ITEM_BYTES:
        raise invalid(f"{name} is stored as {tensor.dtype[:20]!r}; only {', '.join(_ITEM_BYTES)} are supported")
    if tensor.shape != shape:
        raise invalid(f"{name} has shape {tensor.shape[:4]}, but the served model and {CONFIG_FILE} imply {shape}")
    if len(tensor.data) != math.prod(shape) * _ITEM_BYTES[tensor.dtype]:
        raise invalid(f"{WEIGHTS_FILE} is cut short or damaged at {name}")
