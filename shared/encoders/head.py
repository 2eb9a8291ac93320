"""The layers after pooling: sentence-transformers' Dense, LayerNorm and Normalize, or a decoder's classifier."""

from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from kvrelay.shared.encoders.description import Description
from kvrelay.shared.encoders.modules import Dense, LayerNorm
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.encoder_types import DECODER_CLASSIFIER_WEIGHT
from kvrelay.shared.models.files import weight_files
from kvrelay.shared.models.weights.checkpoint import Checkpoint, DummyCheckpoint


class _Dense(nn.Module):
    """Its attributes have the names of the tensors in its file, as `_LayerNorm`'s has."""

    def __init__(self, config: Dense) -> None:
        super().__init__()
        self.linear = nn.Linear(config.in_features, config.out_features, bias=config.has_bias)
        self.activation: nn.Module = getattr(nn, config.activation)()
        self.residual: nn.Module | None = None
        if config.has_residual:
            keeps_width = config.in_features == config.out_features
            self.residual = nn.Identity() if keeps_width else nn.Linear(config.in_features, config.out_features, False)

    def forward(self, x: Tensor) -> Tensor:
        result = self.activation(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class _LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


def load_head(folder: Path, description: Description, *, is_dummy: bool) -> nn.Sequential:
    """Maps [inputs, pooled width] to [inputs, dimensions], in float32 on the CPU. Most models' has no layer."""
    head = nn.Sequential()
    width = description.hidden_size * len(description.pooling)
    if description.has_classifier and not description.is_encoder:
        head.append(nn.Linear(width, 1, bias=False))
        if not is_dummy:
            weight = Checkpoint(folder).read(DECODER_CLASSIFIER_WEIGHT, (1, width))
            head[-1].load_state_dict({"weight": weight})
    for layer in description.layers:
        if isinstance(layer, Dense):
            if layer.in_features != width:
                raise StartupError(f"the module {layer.path} takes {layer.in_features} features, and would get {width}")
            head.append(_Dense(layer))
            width = layer.out_features
        else:
            head.append(_LayerNorm(width) if isinstance(layer, LayerNorm) else _Normalize())
        if isinstance(layer, Dense | LayerNorm) and not is_dummy:
            _fill(head[-1], folder / layer.path)
    if is_dummy:
        fill_with_dummy_weights(head)
    return head.requires_grad_(False).eval()


def head_digest(head: nn.Module) -> bytes:
    digest = sha256()
    for weight in head.parameters():
        digest.update(weight.cpu().numpy().tobytes())
    return digest.digest()


def fill_with_dummy_weights(module: nn.Module) -> None:
    """Seeded matrices and zero biases. Norms keep the constants that they start with."""
    checkpoint = DummyCheckpoint(torch.device("cpu"), torch.float32, norm_offset=0.0, has_head=False)
    for name, parameter in module.requires_grad_(False).named_parameters():
        if parameter.ndim > 1:
            parameter.copy_(checkpoint.read(name, tuple(parameter.shape)))
        elif name.endswith("bias"):
            parameter.zero_()


def read_tensors(path: Path) -> Mapping[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _fill(module: nn.Module, folder: Path) -> None:
    path = weight_files(folder)[0]
    try:
        module.load_state_dict(read_tensors(path))
    except RuntimeError as error:
        raise StartupError(f"{path} does not fit its config.json: {' '.join(str(error).split())}") from None
