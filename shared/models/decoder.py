"""The one decoder that serves every family."""

import hashlib
import struct
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.kernels.batch import AddAdapters, Attention, Batch
from kvrelay.shared.kernels.reference import decoder as reference
from kvrelay.shared.models.config import ModelConfig


@dataclass(frozen=True)
class Shard:
    """One rank's place in a tensor-parallel worker."""

    rank: int = 0
    size: int = 1

    def part(self, width: int) -> slice:
        return slice(width * self.rank // self.size, width * (self.rank + 1) // self.size)


class Projection(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class Layer:
    index: int
    attention_norm: Tensor
    qkv: Projection
    q_norm: Tensor | None
    k_norm: Tensor | None
    out: Projection
    attention_output_norm: Tensor | None
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection
    mlp_output_norm: Tensor | None
    kv_scales: tuple[float, float]  # for an fp8 pool


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        shard: Shard,
        *,
        embedding: Tensor,
        layers: list[Layer],
        final_norm: Tensor,
        head: Tensor | None,
    ) -> None:
        self.config, self.shard = config, shard
        self.embedding, self.layers, self.final_norm, self.head = embedding, layers, final_norm, head
        self.device, self.dtype = embedding.device, embedding.dtype
        self.ops = _operations(self.device)
        self._embedding_scale = torch.tensor(config.embedding_scale, dtype=self.dtype).item()  # rounded, as in training
        self._frequencies = {rope: rope.frequencies(config.head_dim).to(self.device) for rope in set(config.ropes)}
        self._attentions = [
            Attention(at.index, config.attention_scale, window, at.q_norm, at.k_norm, config.norm_eps, at.kv_scales)
            for at, window in zip(layers, config.windows, strict=True)
        ]

    def forward(self, batch: Batch) -> Tensor:
        """Writes the batch's KV, and returns the final hidden states of `batch.outputs`."""
        ops, config, eps = self.ops, self.config, self.config.norm_eps
        residual = ops.embed(self.embedding, self._embedding_scale, batch)
        rotations = {rope: ops.rotations(batch.positions, of, rope.amplitude) for rope, of in self._frequencies.items()}
        update = update_norm = None  # a block's output joins the residual in the kernel that norms it for the next
        adapters = batch.adapters
        for layer, attention, rope in zip(self.layers, self._attentions, config.ropes, strict=True):
            x = ops.add_norm(residual, update, update_norm, layer.attention_norm, eps)
            x = self._project(layer, "qkv", x, adapters)
            q = ops.rotate_and_store(x, rotations[rope], attention, batch, self.dtype)
            if layer is not self.layers[-1] or batch.outputs is None:
                x = ops.attend(q, batch.queries, attention, batch)
            elif len(batch.outputs):  # all KV is written now, so only the wanted tokens go on
                x = ops.attend(q, batch.output_queries, attention, batch).index_select(0, batch.outputs)
                residual, adapters = residual.index_select(0, batch.outputs), batch.output_adapters
            else:
                return residual[:0]
            update = self._sum_ranks(self._project(layer, "out", x, adapters))
            x = ops.add_norm(residual, update, layer.attention_output_norm, layer.mlp_norm, eps)
            x = self._project(layer, "gate_up", x, adapters)
            update, update_norm = self._sum_ranks(self._project(layer, "down", x, adapters)), layer.mlp_output_norm
        return ops.add_norm(residual, update, update_norm, self.final_norm, eps)

    @property
    def can_generate(self) -> bool:
        """False for a base model that ships without its output layer, and on ranks other than 0."""
        return self.head is not None

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], in the model's dtype. Rank 0 holds the whole output layer, and needs no other rank."""
        if self.head is None:
            raise RequestError(
                Code.FAILED_PRECONDITION, "this model has no output layer: it can embed but not generate"
            )
        logits = reference.linear(hidden, self.head, None)[0]
        cap = self.config.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def kv_scales_digest(self) -> bytes:
        """Names the checkpoint's scales for an fp8 pool. Empty if it has none."""
        scales = [scale for layer in self.layers for scale in layer.kv_scales]
        return b"" if set(scales) == {1.0} else hashlib.sha256(struct.pack(f"<{len(scales)}f", *scales)).digest()

    def _project(self, layer: Layer, name: str, x: Tensor, adapters: AddAdapters | None) -> Tensor:
        """All four projections pass through here. The result is in parts (see `twins`), except that of the gate."""
        weight, bias = getattr(layer, name)
        if adapters:
            parts = adapters(self.ops.linear(x, weight, bias), x, layer.index, name)
            return self.ops.gate(parts, self.config.activation, x.dtype) if name == "gate_up" else parts
        if name == "gate_up":  # `ops.gate(ops.linear(...))`, in one kernel where that pays
            return self.ops.gated_linear(x, weight, bias, self.config.activation)
        return self.ops.linear(x, weight, bias)

    def _sum_ranks(self, parts: Tensor) -> Tensor:
        if self.shard.size > 1:
            parts = parts.sum(0, keepdim=True).to(self.dtype)  # ranks may have split the product differently
            torch.distributed.all_reduce(parts)
        return parts


def _operations(device: torch.device) -> ModuleType:
    if device.type != "cuda":
        return reference
    from kvrelay.shared.kernels.triton import decoder as cuda  # imports Triton, which only CUDA installations have

    return cuda
