"""Steps through transformers' model: a batch's tokens go in as one row, and attention sorts out whose they are."""

import re
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import AttentionArgs, Batch, LayerKv
from kvrelay.shared.kernels.protocol import Kernels
from kvrelay.shared.kernels.step_input import StepInput
from kvrelay.shared.models.long_tail.config import LongTailConfig
from kvrelay.shared.models.long_tail.inspection import inspect_attention
from kvrelay.shared.models.long_tail.interface import PAGED, AttentionCall, attending_with
from kvrelay.shared.models.long_tail.loading import load_module
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.model import Model
from kvrelay.shared.models.tensor_names import TensorNames

_QUERIES = "attention"


class LongTailModel(Model):
    """Owns transformers' module, whole on every rank. The ranks share only attention, and so the KV, by heads."""

    config: LongTailConfig
    can_capture = False  # transformers' code may wait for the device.

    def __init__(
        self, config: LongTailConfig, module: Any, attention: list[AttentionArgs], kernels: Kernels, mesh: Mesh
    ) -> None:
        super().__init__(config, mesh, kernels, module.device, module.dtype)
        self._module = module
        self._heads, self._kv_heads = mesh.shard(config.num_heads), mesh.shard(config.num_kv_heads)
        self._set_attention(attention)

    def _set_attention(self, attention: list[AttentionArgs]) -> None:
        self._all_heads_args = attention
        self._args = [
            args if args.sinks is None else replace(args, sinks=args.sinks[self._heads]) for args in attention
        ]

    def alone(self) -> "LongTailModel":
        """The same weights, run without the other ranks."""
        return LongTailModel(self.config, self._module, self._all_heads_args, self.kernels, Mesh())

    def forward(self, batch: Batch) -> Tensor:
        # A negative id stands for the token that its row's last step sampled.
        token_ids = torch.where(batch.token_ids < 0, batch.last_tokens[batch.rows], batch.token_ids)
        layers = iter(range(self.config.num_layers))
        self._module.config._attn_implementation = PAGED
        with attending_with(lambda call: self._attend(call, batch, next(layers))):
            output = self._module.base_model(
                input_ids=token_ids[None].long(), position_ids=batch.positions[None].long(), use_cache=False
            )
        (hidden,) = output[0]  # The last hidden states come first, as a batch of one row.
        return hidden if batch.outputs is None else hidden.index_select(0, batch.outputs)

    def own_logits(self, token_ids: list[int]) -> Tensor:
        """What transformers computes for a prompt with its own attention: [tokens, vocabulary]."""
        self._module.config._attn_implementation = "eager"
        return self._module(input_ids=torch.tensor([token_ids], device=self.device), use_cache=False).logits[0]

    def step_inputs(self, kv: dict[int, LayerKv], max_rows: int) -> dict[Hashable, StepInput]:
        group = self.config.num_heads // self.config.num_kv_heads
        return {_QUERIES: self.kernels.attention_input(group, self.dtype, kv[0], max_rows)}

    @property
    def can_generate(self) -> bool:
        return self.mesh.rank == 0

    def scratch_bytes(self, num_tokens: int) -> int:
        config = self.config
        inner_size = min(config.inner_size, 16 * config.hidden_size)  # A token meets only a few of the experts.
        return num_tokens * (4 * inner_size * self.dtype.itemsize + 16 * config.hidden_size * 4)

    def key_fields(self) -> dict[str, str]:
        """Another release of transformers may keep K and V in another form, which would be misread."""
        return {"transformers": transformers.__version__}

    @property
    def tensor_names(self) -> TensorNames:
        """transformers takes names with or without the base model's prefix, and skips old buffers."""
        prefix = rf"^{re.escape(self._module.base_model_prefix)}\."
        skipped = [*(self._module._keys_to_ignore_on_load_unexpected or ()), r"\.masked_bias$"]
        return TensorNames(renamed=((prefix, ""),), ignored=tuple(rf"(^|\.)({each})" for each in skipped))

    def check_weights(self, folder: Path) -> None:
        """transformers changes torch's global defaults while it loads, so it cannot try the files beside steps."""

    def reload_weights(self, folder: Path) -> None:
        """The checkpoint passes through the host's memory as a whole. The attention's sinks are copies."""
        fresh = load_module(folder, self.config, torch.device("cpu"), self.dtype)
        if len(list(fresh.parameters())) != len(list(self._module.parameters())):
            raise StartupError("it ties other tensors together than the loaded checkpoint does")
        self._module.load_state_dict(fresh.state_dict())
        self._set_attention(inspect_attention(self._module, self.config))

    def _project_to_vocabulary(self, hidden: Tensor) -> Tensor:
        return self._module.get_output_embeddings()(hidden)

    def _attend(self, call: AttentionCall, batch: Batch, layer: int) -> Tensor:
        args, kv = self._args[layer], batch.kv[layer]
        own = [call.q[0, self._heads], call.k[0, self._kv_heads], call.v[0, self._kv_heads]]
        qkv = torch.cat([heads.transpose(0, 1).to(self.dtype) for heads in own], dim=1).flatten(1)
        q = self.kernels.rotate_and_store(qkv[None], None, args, kv, batch, self.dtype)
        attended = self.kernels.attend(q, batch.inputs[_QUERIES].all_tokens, args, kv).view_as(q)
        if self.mesh.size == 1:
            return attended[None]
        all_heads = attended.new_zeros(len(q), self.config.num_heads, self.config.head_dim)
        all_heads[:, self._heads] = attended
        self.mesh.all_reduce(all_heads)
        return all_heads[None]
