"""Builds transformers' own class for a model, and fills it from the files that name its pages."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.files import locate_tensors, weight_files
from kvrelay.shared.models.long_tail.config import LongTailConfig
from kvrelay.shared.models.weights.checkpoint import DummyCheckpoint

# What `from_pretrained` may report. Each means that the result would be some other model.
_FAULTS = {
    "missing_keys": "lacks tensors",
    "unexpected_keys": "has tensors that its config does not explain",
    "mismatched_keys": "has tensors of other shapes than its config implies",
}


def load_module(folder: Path, config: LongTailConfig, device: torch.device, dtype: torch.dtype) -> Any:
    """transformers is given the tensors and not the folder, in which it might find an adapter, a pickle or code."""
    contents: dict[Path, dict[str, torch.Tensor]] = {}
    for path in weight_files(folder):
        try:
            contents[path] = load_file(path)
        except (SafetensorError, OSError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error
    tensors = {name: contents[path][name] for name, path in locate_tensors(folder, contents).items()}
    settings = config.for_transformers()
    transformers.logging.disable_progress_bar()
    module, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)].from_pretrained(
        None,
        config=settings,
        state_dict=tensors,
        dtype=dtype,
        attn_implementation="eager",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    for kind, fault in _FAULTS.items():
        if names := sorted(name if isinstance(name, str) else name[0] for name in report[kind]):
            raise StartupError(f"the checkpoint in {folder} {fault}: {', '.join(names[:3])}")
    for parameter in module.parameters():  # They are views of the files, and would change with them.
        parameter.data = parameter.data.to(device, copy=True)
    return module.to(device).requires_grad_(False).eval()


def dummy_module(config: LongTailConfig, device: torch.device, dtype: torch.dtype) -> Any:
    with device:
        settings = config.for_transformers()
        module = transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype, attn_implementation="eager")
    checkpoint = DummyCheckpoint(device, dtype, norm_offset=0.0, has_head=True)
    for name, parameter in module.requires_grad_(False).named_parameters():
        if parameter.ndim > 1:  # Norms and biases start as constants.
            parameter.copy_(checkpoint.read(name, tuple(parameter.shape)))
    return module.eval()
