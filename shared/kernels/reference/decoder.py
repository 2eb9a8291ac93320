"""Embeddings, norms and matmuls in plain torch. Here a matmul's result always has one part."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation, Batch, Update
from kvrelay.shared.kernels.reference.float16 import Float16Matrix, narrowed

# torch's float32 matmuls go to MKL, which on AMD CPUs shuns AVX-512 and leaves thin ones to one thread.
_HAS_ONEDNN = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_ONEDNN_WEIGHTS = 1 << 17  # For fewer weights, its calls cost more than they save.
# In each pair, steps of up to the first number of tokens are padded to a multiple of the second.
_ONEDNN_PADDING = ((2, 1), (16, 4), (64, 16), (math.inf, 32))
_HEAD_BLOCK_ROWS = 8192  # A float16 output layer is kept in blocks of so many rows; see `Float16Matrix`.


def embed(table: Tensor, scale: float, batch: Batch) -> Tensor:
    token_ids = torch.where(batch.token_ids < 0, batch.last_tokens[batch.rows], batch.token_ids)
    return table[token_ids] * scale


def pack(weight: Tensor) -> Tensor | Float16Matrix:
    if isinstance(matrix := narrowed(weight), Float16Matrix):
        return matrix
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16) if _suits_onednn(weight) else weight


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and _HAS_ONEDNN and weight.dtype == torch.float32 and weight.numel() >= _ONEDNN_WEIGHTS


def linear(x: Tensor, weight: Tensor | Float16Matrix, bias: Tensor | None) -> Tensor:
    if isinstance(weight, Float16Matrix):
        return weight.linear(x, bias)[None]
    if _suits_onednn(weight) and len(x):
        # oneDNN compiles and keeps a kernel for each shape, so padding keeps the shapes few.
        padding = -len(x) % next(step for most, step in _ONEDNN_PADDING if len(x) <= most)
        padded = F.pad(x, (0, 0, 0, padding)) if padding else x
        return torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")[None, : len(x)]
    return F.linear(x, weight, bias)[None]


def pack_head(weight: Tensor) -> Tensor | Float16Matrix:
    return narrowed(weight, _HEAD_BLOCK_ROWS)


def logits(hidden: Tensor, head: Tensor | Float16Matrix) -> Tensor:
    return linear(hidden, head, None)[0]


def gate(parts: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    gates, values = sum_parts(parts).to(dtype).chunk(2, -1)
    return (F.silu(gates) if activation == Activation.SILU else F.gelu(gates, approximate="tanh")).mul_(values)


def gated_linear(x: Tensor, weight: Tensor | Float16Matrix, bias: Tensor | None, activation: Activation) -> Tensor:
    return gate(linear(x, weight, bias), activation, x.dtype)


def add_norm(residual: Tensor, update: Update | None, weight: Tensor, eps: float) -> Tensor:
    if update is not None:
        total = sum_parts(update.parts)
        residual.add_(total if update.norm is None else rms_norm(total, update.norm, eps), alpha=update.scale)
        if update.total_scale is not None:
            residual.mul_(update.total_scale)
    return rms_norm(residual, weight, eps)


def sum_parts(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)
