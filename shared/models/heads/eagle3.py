"""The EAGLE-3 head: `fc` mixes hidden states of several depths into a state, and a Llama layer carries that on."""

import torch
from torch import Tensor

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import Batch, Update
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.heads.eagle3_config import Eagle3Config
from kvrelay.shared.models.heads.head import Head
from kvrelay.shared.models.layers.layer import Layer
from kvrelay.shared.models.projection import Projection, Split
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from kvrelay.shared.models.weights.loader import WeightLoader

_JOINED = "embeddings beside states"  # This is the key of the first attention's input in `Batch.shared`.
_ROWS_COMPARED = 4096  # Embeddings are compared so many rows at a time.
_FLOAT16_STEP = 2**-24  # A copy in float16 has rounded the smallest weights to multiples of this.


class Eagle3Head(Head):
    """It shares the target's embedding and output layer, unless its checkpoint has others."""

    def __init__(self, config: Eagle3Config, weights: WeightLoader, target: Decoder) -> None:
        super().__init__(config, weights, target)
        size, num_taps = weights.hidden_size, len(config.taps)
        self._embedding = _choose_embedding(weights, target.embedding)
        self._joint_norm = weights.norm("input_norm", config.tapped_width) if config.norms_taps_together else None
        tap_norms = [f"fc_norm.{tap}" for tap in range(num_taps)] if config.norms_each_tap else []
        self._tap_norms = [weights.norm(name, config.target_hidden_size) for name in tap_norms]
        self._fc = weights.linear(Projection(config.tapped_width, {"fc": size}, Split.NONE))
        self._first_layer = _FirstLayer(config, weights)
        self._layers = {0: self._first_layer}
        for index, layer in enumerate(config.model.layers[1:], 1):
            self._layers[index] = layer.build(weights, index, residual_scale=1.0)
        self._final_norm, self._norms_state = weights.norm("norm", size), config.norms_state
        has_targets_shape = (config.draft_vocab_size, size) == target.embedding.shape
        shares_output_layer = has_targets_shape and not weights.has("lm_head.weight")
        self._output = None if shares_output_layer else _OutputLayer(config, weights)

    def combine(self, tapped: Tensor, batch: Batch) -> Tensor:
        if self._joint_norm is not None:
            tapped = self._norm(tapped, self._joint_norm)
        if self._tap_norms:
            taps = zip(tapped.chunk(len(self._tap_norms), 1), self._tap_norms, strict=True)
            tapped = torch.cat([self._norm(tap.contiguous(), weight) for tap, weight in taps], 1)
        return self._project(self._fc, tapped, batch)

    def full_logits(self, hidden: Tensor) -> Tensor:
        return self._output.logits(hidden) if self._output else super().full_logits(hidden)

    def _enter(self, embedded: Tensor, states: Tensor, batch: Batch) -> Tensor:
        return self._first_layer.enter(embedded, states, batch)


class _FirstLayer(Layer):
    """x += attention([input_layernorm(embedding), hidden_norm(x)]), and then the MLP as in any layer."""

    def __init__(self, config: Eagle3Config, weights: WeightLoader) -> None:
        super().__init__(config.model.layers[0], weights, index=0, residual_scale=1.0)
        self._hidden_norm = weights.norm("layers.0.hidden_norm", weights.hidden_size)
        self._norms_residual = config.norms_residual

    def enter(self, embedded: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """Prepares attention's input, and returns x."""
        embedded = self._add_norm(embedded, None, self._input_norms[0])
        normed = self._add_norm(states, None, self._hidden_norm)
        batch.shared[_JOINED] = torch.cat([embedded, normed], 1)
        return normed if self._norms_residual else states * 1  # `clone` may queue behind pages, on a copy engine.

    def mix(self, residual: Tensor, update: Update | None, batch: Batch, wanted: Tensor | None) -> Tensor:
        return self.mixer.mix(batch.shared[_JOINED], batch, wanted)


class _OutputLayer:
    """Owns the output layer of the tokens that the head can draft, and their ids in the target's vocabulary."""

    def __init__(self, config: Eagle3Config, weights: WeightLoader) -> None:
        self._kernels, self._vocab_size = weights.kernels, config.model.vocab_size
        self._weight = weights.whole("lm_head.weight", config.draft_vocab_size, weights.hidden_size)
        self._token_ids = weights.empty(config.draft_vocab_size, dtype=torch.int64)
        weights.on_load(self._load)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = hidden.new_full((len(hidden), self._vocab_size), -torch.inf)
        return logits.index_copy_(1, self._token_ids, self._kernels.logits(hidden, self._packed))

    def _load(self, checkpoint: Checkpoint) -> None:
        self._packed = self._kernels.pack_head(self._weight)
        token_ids = torch.arange(len(self._token_ids))  # `d2t` holds what to add to each row's number.
        if "d2t" in checkpoint or (len(token_ids) < self._vocab_size and not checkpoint.is_dummy):
            token_ids += checkpoint.read("d2t", token_ids.shape, dtypes=("I64", "I32"))
        if token_ids.min() < 0 or token_ids.max() >= self._vocab_size or len(token_ids.unique()) < len(token_ids):
            raise StartupError(f"the EAGLE-3 head's d2t does not lead to different tokens below {self._vocab_size}")
        self._token_ids.copy_(token_ids)


def _choose_embedding(weights: WeightLoader, target_embedding: Tensor) -> Tensor:
    """Many heads carry a copy of their target's embedding, which is not worth its memory."""
    name, shape = "embed_tokens.weight", (len(target_embedding), weights.hidden_size)
    if shape != target_embedding.shape:
        return weights.whole(name, *shape)
    if not weights.has(name):
        return target_embedding
    for first in range(0, len(target_embedding), _ROWS_COMPARED):
        rows = slice(first, first + _ROWS_COMPARED)
        own = weights.checkpoint.read(name, shape, (rows,)).to(target_embedding)
        if not torch.allclose(own, target_embedding[rows], rtol=0, atol=_FLOAT16_STEP):
            return weights.whole(name, *shape)
    return target_embedding
