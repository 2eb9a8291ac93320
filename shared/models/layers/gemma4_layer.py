"""Gemma 4's layer: that of Gemma 3, with experts beside the MLP or an embedding of its own, and a scale at its end."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvrelay.shared.kernels.batch import FEATURES, Activation, Update
from kvrelay.shared.models.layers.block import BlockConfig
from kvrelay.shared.models.layers.experts import ExpertsConfig
from kvrelay.shared.models.layers.layer import Layer, LayerConfig
from kvrelay.shared.models.projection import Projection, Split

if TYPE_CHECKING:
    from torch import Tensor

    from kvrelay.shared.kernels.batch import Batch
    from kvrelay.shared.models.weights.checkpoint import Checkpoint
    from kvrelay.shared.models.weights.loader import WeightLoader

_EMBEDDINGS = "per-layer embeddings"  # This is their key in `Batch.shared`.


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingConfig:
    """Each token has an embedding for each layer. After the MLP, the layer gates it by the residual and adds it."""

    vocab_size: int
    num_layers: int
    size: int
    activation: Activation
    pad_token_id: int = 0  # A token whose embedding is given, as an image's is, takes this one's for the layers.


@dataclass(frozen=True, kw_only=True)
class Gemma4LayerConfig(LayerConfig):
    experts: ExpertsConfig | None = None
    embedding: LayerEmbeddingConfig | None = None

    @property
    def blocks(self) -> tuple[BlockConfig, ...]:
        return (*super().blocks, self.experts) if self.experts else super().blocks

    def num_parameters(self, hidden_size: int, tp_size: int) -> int:
        embedded = self.embedding.size * (self.embedding.vocab_size + 3 * hidden_size) if self.embedding else 0
        return super().num_parameters(hidden_size, tp_size) + embedded

    def build(self, weights: WeightLoader, index: int, residual_scale: float) -> Layer:
        return Gemma4Layer(self, weights, index, residual_scale)


class Gemma4Layer(Layer):
    """The first layer also owns the table of all layers' embeddings, and looks them up for the others."""

    def __init__(
        self, config: Gemma4LayerConfig, model_weights: WeightLoader, index: int, residual_scale: float
    ) -> None:
        super().__init__(config, model_weights, index, residual_scale)
        weights, embedding = model_weights.within(f"layers.{index}"), config.embedding
        self._routed = _RoutedBranch(config.experts, weights) if config.experts else None
        self._table = _EmbeddingTable(embedding, model_weights) if embedding and index == 0 else None
        self._embedding = _EmbeddingGate(embedding, weights, index) if embedding else None
        self._scale = weights.in_float32().whole("layer_scalar", 1)

    def mix(self, residual: Tensor, update: Update | None, batch: Batch, wanted: Tensor | None) -> Tensor:
        if self._table is not None:
            batch.shared[_EMBEDDINGS] = self._table.look_up(residual, batch)
        return super().mix(residual, update, batch, wanted)

    def scratch_bytes(self, num_tokens: int) -> int:
        routed = self._routed.scratch_bytes(num_tokens) if self._routed else 0
        table = self._table.scratch_bytes(num_tokens) if self._table else 0
        return super().scratch_bytes(num_tokens) + routed + table

    def _feed(self, residual: Tensor, x: Tensor, batch: Batch) -> Update:
        update = super()._feed(residual, x, batch)
        if self._routed is not None:
            update = self._add_experts(self._routed, residual, update, batch)
        if self._embedding is not None:
            self._add_norm(residual, update, self._input_norms[1])  # Only the sum is needed here.
            update = self._embedding.update(residual, batch)
        return update._replace(total_scale=self._scale)

    def _add_experts(self, routed: _RoutedBranch, residual: Tensor, dense: Update, batch: Batch) -> Update:
        """The MLP's result and the experts' are each normed, and then their sum is."""
        router_input = self._add_norm(residual, None, routed.router_norm)
        parts = routed.experts.forward(self._add_norm(residual, None, routed.input_norm), batch, router_input)
        total = residual.new_zeros(residual.shape)
        assert dense.norm is not None
        self._add_norm(total, dense._replace(norm=routed.dense_norm), dense.norm)  # Only the sum is needed here.
        return Update(self._add_norm(total, self._update(parts, routed.output_norm), dense.norm)[None])


class _RoutedBranch:
    """Owns the experts, and the norms that a layer has only if it has experts."""

    def __init__(self, config: ExpertsConfig, weights: WeightLoader) -> None:
        size = self._hidden_size = weights.hidden_size
        self.experts = config.build(weights)
        self.input_norm = weights.norm("pre_feedforward_layernorm_2", size)
        self.output_norm = weights.norm("post_feedforward_layernorm_2", size)
        self.dense_norm = weights.norm("post_feedforward_layernorm_1", size)
        self.router_norm = weights.in_float32().whole("router.scale", size)
        weights.on_load(self._scale_router_norm)

    def scratch_bytes(self, num_tokens: int) -> int:
        return self.experts.scratch_bytes(num_tokens) + 4 * num_tokens * self.input_norm.nbytes

    def _scale_router_norm(self, checkpoint: Checkpoint) -> None:
        self.router_norm.mul_(self._hidden_size**-0.5)


class _EmbeddingTable:
    """Owns what makes all layers' embeddings of a token. Every rank has the whole of it."""

    def __init__(self, config: LayerEmbeddingConfig, weights: WeightLoader) -> None:
        self._kernels, self._size, width = weights.kernels, config.size, config.num_layers * config.size
        self._table = weights.whole("embed_tokens_per_layer.weight", config.vocab_size, width)
        self._pad_token_id = config.pad_token_id
        self._table_scale = weights.rounded(config.size**0.5)
        self._projection = weights.linear(
            Projection(weights.hidden_size, {"per_layer_model_projection": width}, Split.NONE)
        )
        self._norm = weights.norm("per_layer_projection_norm", config.size)
        # The projection is divided by the root of the hidden size and then normed, which only changes the epsilon.
        self._eps = weights.norm_eps * weights.hidden_size

    def look_up(self, embedded: Tensor, batch: Batch) -> Tensor:
        """[tokens, layers, size]: the table's rows, mixed with a projection of the tokens' ordinary embeddings."""
        projected = self._projection(embedded, batch).sum(0).to(embedded.dtype).view(-1, self._size)
        normed = self._kernels.add_norm(projected, None, self._norm, self._eps).view(len(embedded), -1)
        if features := batch.input(FEATURES):
            token_ids = batch.token_ids.index_fill(0, features.indices.long(), self._pad_token_id)
            batch = dataclasses.replace(batch, token_ids=token_ids)
        mixed = self._kernels.embed(self._table, self._table_scale, batch).add_(normed).mul_(2**-0.5)
        return mixed.unflatten(1, (-1, self._size))

    def scratch_bytes(self, num_tokens: int) -> int:
        return 4 * num_tokens * self._table[0].nbytes


class _EmbeddingGate:
    """Owns what adds one layer's embedding to the residual. Every rank has all of it, and needs no all-reduce."""

    def __init__(self, config: LayerEmbeddingConfig, weights: WeightLoader, layer: int) -> None:
        self._kernels, self._config, self._layer, hidden = weights.kernels, config, layer, weights.hidden_size
        self._gate = weights.linear(Projection(hidden, {"per_layer_input_gate": config.size}, Split.NONE))
        self._out = weights.linear(Projection(config.size, {"per_layer_projection": hidden}, Split.NONE))
        self._norm = weights.norm("post_per_layer_input_norm", hidden)

    def update(self, residual: Tensor, batch: Batch) -> Update:
        embeddings, size = batch.shared[_EMBEDDINGS][:, self._layer], self._config.size
        halves = residual.new_empty(1, len(residual), 2 * size)
        halves[..., :size] = self._gate(residual, batch).sum(0)
        halves[..., size:] = embeddings[batch.outputs] if batch.has_outputs_only else embeddings
        gated = self._kernels.gate(halves, self._config.activation, residual.dtype)
        return Update(self._out(gated, batch), self._norm)
