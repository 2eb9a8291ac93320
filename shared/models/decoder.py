"""The layer loop, which runs the blocks of every family."""

import hashlib
import struct
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.shared.cache.groups import SharedCache
from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import Batch, LayerKv
from kvrelay.shared.kernels.choice import kernels_for
from kvrelay.shared.kernels.protocol import Kernels
from kvrelay.shared.kernels.step_input import StepInput
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.layers.block import Block
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.model import Model
from kvrelay.shared.models.weights.checkpoint import Checkpoint, DummyCheckpoint
from kvrelay.shared.models.weights.loader import WeightLoader


class Decoder(Model):
    """Owns one rank's weights, as layers of blocks. Only the thread that runs the steps may use it."""

    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        """Its tensors are empty until `load`."""
        super().__init__(config, weights.mesh, weights.kernels, weights.device, weights.dtype)
        self.embedding = weights.whole("embed_tokens.weight", config.vocab_size, config.hidden_size)
        self.layers = [layer.build(weights, index, config.residual_scale) for index, layer in enumerate(config.layers)]
        caching = [index for index, layer in enumerate(config.layers) if not isinstance(layer.mixer.cache, SharedCache)]
        self._last_to_cache = self.layers[caching[-1]]
        self._final_norm = weights.norm("norm", config.hidden_size)
        self._head = self._build_head(weights) if self.mesh.rank == 0 else None
        self._embedding_scale = weights.rounded(config.embedding_scale)
        self.expert_usage = weights.usage_by_layer  # Any thread may read these counts.
        self._loads: list[Callable[[Checkpoint], None]] = weights.loads
        self._linears = weights.linears

    def load(self, checkpoint: Checkpoint) -> None:
        """Fills all weights in place."""
        for load in self._loads:
            load(checkpoint)
        checkpoint.check_all_read()
        self._packed_head = None if self._head is None else self.kernels.pack_head(self._head)

    def forward(self, batch: Batch) -> Tensor:
        batch.shared.clear()
        residual, update = self.kernels.embed(self.embedding, self._embedding_scale, batch), None
        for layer in self.layers:
            wanted = batch.outputs if layer is self._last_to_cache else None
            mixed = layer.mix(residual, update, batch, wanted)
            if wanted is not None:  # All KV is written now, so only the wanted tokens go on.
                residual, batch = residual.index_select(0, wanted), batch.outputs_only()
                if not len(wanted):
                    return residual
            update = layer.finish(residual, mixed, batch)
        return self.kernels.add_norm(residual, update, self._final_norm, self.config.norm_eps)

    @property
    def can_generate(self) -> bool:
        return self._head is not None

    def step_inputs(self, kv: dict[int, LayerKv], max_rows: int) -> dict[Hashable, StepInput]:
        inputs: dict[Hashable, StepInput] = {}
        for index, layer_kv in kv.items():
            inputs |= self.layers[index].mixer.step_inputs(layer_kv, max_rows)
        return inputs

    def blocks(self) -> Iterator[tuple[int, Block]]:
        """Yields each block with the index of its layer."""
        for index, layer in enumerate(self.layers):
            yield index, layer.mixer
            yield index, layer.feed_forward

    def scratch_bytes(self, num_tokens: int) -> int:
        blocks = max(layer.scratch_bytes(num_tokens) for layer in self.layers)
        unpacking = max(linear.scratch_bytes(num_tokens) for linear in self._linears)
        return blocks + unpacking + 4 * num_tokens * self.config.hidden_size * self.dtype.itemsize

    def kv_scales_digest(self) -> bytes:
        scales = [scale for layer in self.layers for scale in layer.mixer.kv_scales]
        return b"" if set(scales) == {1.0} else hashlib.sha256(struct.pack(f"<{len(scales)}f", *scales)).digest()

    def _project_to_vocabulary(self, hidden: Tensor) -> Tensor:
        assert self._packed_head is not None
        return self.kernels.logits(hidden, self._packed_head)

    def _build_head(self, weights: WeightLoader) -> Tensor | None:
        is_tied = self.config.tied_embeddings
        if not weights.has("lm_head.weight"):
            return self.embedding if is_tied else None
        if is_tied and weights.checkpoint.are_equal("lm_head.weight", "embed_tokens.weight", self.embedding.shape):
            return self.embedding
        return weights.whole("lm_head.weight", *self.embedding.shape)


def load_decoder(
    folder: Path,
    config: ModelConfig,
    *,
    device: torch.device,
    dtype: torch.dtype,
    dummy: bool = False,
    mesh: Mesh = Mesh(),
    kernels: Kernels | None = None,
    expert_parallel: bool = False,
    takes_adapters: bool = False,
) -> Decoder:
    """Builds this rank's shard of a model, and loads it. `kernels` are by default those for the device."""
    config.check_ranks(mesh.size)
    if dummy:
        checkpoint: Checkpoint = DummyCheckpoint(device, dtype, config.norm_offset, has_head=not config.tied_embeddings)
    else:
        checkpoint = Checkpoint(Path(folder), config.tensor_names)
    weights = WeightLoader(
        checkpoint=checkpoint,
        kernels=kernels or kernels_for(device),
        mesh=mesh,
        device=device,
        dtype=dtype,
        hidden_size=config.hidden_size,
        norm_eps=config.norm_eps,
        norm_offset=config.norm_offset,
        quantization=config.quantization,
        keeps_experts_whole=expert_parallel,
        takes_adapters=takes_adapters,
    )
    try:
        decoder = Decoder(config, weights)
        if isinstance(checkpoint, DummyCheckpoint) and decoder.expert_usage:
            checkpoint.spread_routing()
        decoder.load(checkpoint)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"the model's weights do not fit in the free memory of {device}") from error
    finally:
        checkpoint.close()
    return decoder
