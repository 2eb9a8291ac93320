"""The layer loop, which runs the blocks of every family."""

import hashlib
import struct
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.shared.cache.groups import SharedCache
from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import FEATURES, Batch, LayerKv
from kvrelay.shared.kernels.choice import kernels_for
from kvrelay.shared.kernels.protocol import Kernels
from kvrelay.shared.kernels.step_input import StepInput
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.layers.block import Block
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.model import Model
from kvrelay.shared.models.tapped_states import TappedStates
from kvrelay.shared.models.taps import Taps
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
        # Once this layer has written its KV, only the wanted tokens go on. With None, all go through all layers.
        self._narrows_at: int | None = caching[-1]
        self._tapped: TappedStates | None = None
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

    def check_weights(self, folder: Path) -> None:
        """Whether the output layer is a tensor of its own was settled when the model was built."""
        with closing(Checkpoint(folder, self.tensor_names)) as checkpoint:
            names, shape = ("lm_head.weight", "embed_tokens.weight"), self.embedding.shape
            if self._head is not self.embedding and self._head is not None:
                checkpoint.read(names[0], shape)
            elif self._head is not None and names[0] in checkpoint and not checkpoint.are_equal(*names, shape):
                raise StartupError("its lm_head.weight is not its embedding, but the loaded model has one for both")

    def reload_weights(self, folder: Path) -> None:
        with closing(Checkpoint(folder, self.tensor_names)) as checkpoint:
            self.load(checkpoint)

    def keep_tokens_for(self, taps: Taps) -> None:
        """Takes all of a step's tokens as deep as the taps. Every rank must, or their all-reduces would not match."""
        if self._narrows_at is not None and taps.reach_past(self._narrows_at):
            self._narrows_at = None

    def tap(self, taps: Taps, max_tokens: int) -> Tensor:
        """A buffer whose first rows each later step fills with its tokens' states. Call it before capturing graphs."""
        self.keep_tokens_for(taps)
        buffer = self.embedding.new_zeros(max_tokens, len(taps) * self.config.hidden_size)
        self._tapped = TappedStates(taps, buffer)
        return buffer

    def forward(self, batch: Batch) -> Tensor:
        batch.shared.clear()
        residual, update = self.kernels.embed(self.embedding, self._embedding_scale, batch), None
        features = batch.input(FEATURES)
        for index, layer in enumerate(self.layers):
            if batch.before_layer:
                batch.before_layer()
            if features:
                features.enter(residual, index)
            wanted = batch.outputs if index == self._narrows_at else None
            mixed = layer.mix(residual, update, batch, wanted)
            if self._tapped:  # Only now does the residual hold the update of the layer before.
                self._tapped.record(index, residual)
            if wanted is not None:
                residual, batch = residual.index_select(0, wanted), batch.outputs_only()
                if not len(wanted):
                    return residual
            update = layer.finish(residual, mixed, batch)
        hidden = self.kernels.add_norm(residual, update, self._final_norm, self.config.norm_eps)
        if self._tapped:
            self._tapped.record(len(self.layers), residual)
            self._tapped.record_final(hidden)
        if self._narrows_at is None and batch.outputs is not None:
            return hidden.index_select(0, batch.outputs)
        return hidden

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
