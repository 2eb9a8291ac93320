"""Builds transformers' own class for an encoder, and fills it from the checkpoint's safetensors."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from kvrelay.shared.encoders.description import Description
from kvrelay.shared.encoders.head import fill_with_dummy_weights, read_tensors
from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.reference import decoder as matmuls
from kvrelay.shared.kernels.reference.float16 import narrowed
from kvrelay.shared.models.encoder_types import ENCODER_DECODERS
from kvrelay.shared.models.files import locate_tensors, read_json, weight_files
from kvrelay.shared.models.long_tail.config import WITHHELD_SETTINGS

# torch's own matmul leaves AMD's AVX-512 unused. Where there is no AVX-512, it beats oneDNN on an encoder's batches.
_USES_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512"


class _PackedLinear(nn.Module):
    """A linear layer on the CPU that uses the decoders' matmul."""

    weight = None  # T5 looks for one, to learn its dtype.

    def __init__(self, packed: Any, bias: Tensor | None) -> None:
        super().__init__()
        self._packed, self._bias = packed, bias

    def forward(self, x: Tensor) -> Tensor:
        rows = matmuls.linear(x.reshape(-1, x.shape[-1]), self._packed, self._bias)
        return rows.view(*x.shape[:-1], -1)


def load_module(
    folder: Path, description: Description, device: torch.device, dtype: torch.dtype, *, is_dummy: bool
) -> Any:
    """transformers is given the tensors and not the folder, in which it might find an adapter, a pickle or code."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # It would list the tensors of a masked language model's unused head.
    config = _read_config(folder)
    model_class = _model_class(config, description)
    if is_dummy:
        module = model_class._from_config(config, dtype=dtype)
        fill_with_dummy_weights(module)
    else:
        module = _load_weights(model_class, config, folder, dtype, needs_pooler=description.has_classifier)
    for parameter in module.parameters():  # They are views of the files, and would change with them.
        parameter.data = parameter.data.to(device, copy=True)
    module.to(device).requires_grad_(False).eval()
    if device.type == "cpu":
        _pack_linears(module)
    return module


def copy_sharing_weights(module: nn.Module) -> nn.Module:
    """For a second thread: some modules change as they run, as those with dynamic RoPE do."""
    packed = [each for each in module.modules() if isinstance(each, _PackedLinear)]
    return copy.deepcopy(module, {id(each): each for each in (*module.parameters(), *packed)})


def _read_config(folder: Path) -> Any:
    settings = {key: value for key, value in read_json(folder / "config.json").items() if key not in WITHHELD_SETTINGS}
    model_type = settings.pop("model_type", None)
    if model_type not in transformers.CONFIG_MAPPING:
        raise StartupError(f"transformers {transformers.__version__} does not know the model type {model_type!r}")
    if settings.get("quantization_config"):
        raise StartupError("quantized encoders are not supported")
    try:
        return transformers.CONFIG_MAPPING[model_type](**settings | {"use_cache": False})
    except Exception as error:  # Its checks raise errors of several libraries.
        raise StartupError(f"transformers refuses {folder / 'config.json'}: {error}") from None


def _model_class(config: Any, description: Description) -> Any:
    if description.has_classifier:
        classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    elif config.model_type in ENCODER_DECODERS:
        classes = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    else:
        classes = transformers.MODEL_MAPPING
    if type(config) not in classes:
        raise StartupError(f"transformers has no class that runs this {config.model_type} model")
    return classes[type(config)]


def _load_weights(model_class: Any, config: Any, folder: Path, dtype: torch.dtype, *, needs_pooler: bool) -> Any:
    contents = {path: read_tensors(path) for path in weight_files(folder)}
    tensors = {name: contents[path][name] for name, path in locate_tensors(folder, contents).items()}
    module, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True
    )
    missing = sorted(name for name in report["missing_keys"] if needs_pooler or not name.startswith("pooler."))
    if missing:
        raise StartupError(f"the checkpoint in {folder} lacks tensors: {', '.join(missing[:3])}")
    if mismatched := sorted(name for name, *_ in report["mismatched_keys"]):
        names = ", ".join(mismatched[:3])
        raise StartupError(f"the checkpoint in {folder} has tensors of other shapes than its config implies: {names}")
    return module


def _pack_linears(module: nn.Module) -> None:
    pack = matmuls.pack if _USES_ONEDNN else narrowed
    for name, child in module.named_children():
        if type(child) is not nn.Linear:
            _pack_linears(child)
        elif (packed := pack(child.weight)) is not child.weight:
            setattr(module, name, _PackedLinear(packed, child.bias))
