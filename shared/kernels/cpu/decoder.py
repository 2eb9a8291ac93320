"""Norms and gates of few tokens, in NumPy."""

import numpy as np
import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation, Update
from kvrelay.shared.kernels.reference import decoder as reference
from kvrelay.shared.kernels.reference.float16 import Float16Matrix

_MAX_VALUES = 1 << 15  # Above this, torch is faster, since it uses all threads.


def suits_numpy(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.numel() <= _MAX_VALUES


def rms_norm(x: np.ndarray, weight: Tensor, eps: float) -> np.ndarray:
    size = x.shape[-1]
    # A lone vector's sum is a Python float, whose arithmetic needs no dispatch at all.
    squares = float(np.vdot(x, x)) if x.size == size else np.vecdot(x, x)[..., None]
    normed = x * weight.numpy()
    normed *= (squares / size + eps) ** -0.5
    return normed


def add_norm(residual: Tensor, update: Update | None, weight: Tensor, eps: float) -> Tensor:
    if update is None or update.total_scale is not None or not suits_numpy(residual):
        return reference.add_norm(residual, update, weight, eps)
    values, added = residual.numpy(), update.parts.numpy().squeeze(0)
    if update.norm is not None:
        added = rms_norm(added, update.norm, eps)
    values += added if update.scale == 1 else added * update.scale
    return torch.from_numpy(rms_norm(values, weight, eps))


def gate(parts: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    if activation != Activation.SILU or dtype != torch.float32 or not suits_numpy(parts):
        return reference.gate(parts, activation, dtype)
    both = parts.numpy().squeeze(0)
    width = both.shape[1] // 2
    halved = both[:, :width] * 0.5
    # x × sigmoid(x) is x/2 × (1 + tanh(x/2)), in which nothing can overflow.
    result = np.tanh(halved)
    result *= halved
    result += halved
    result *= both[:, width:]
    return torch.from_numpy(result)


def gated_linear(x: Tensor, weight: Tensor | Float16Matrix, bias: Tensor | None, activation: Activation) -> Tensor:
    return gate(reference.linear(x, weight, bias), activation, x.dtype)
