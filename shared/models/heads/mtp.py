"""The MTP head of DeepSeek V3, GLM and Qwen: a layer whose input is projected from an embedding and a state.

The state is the result of a final norm: the target's at first, and the head's own for further drafts.
"""

import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import Batch
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.heads.head import Head
from kvrelay.shared.models.heads.mtp_config import MtpConfig
from kvrelay.shared.models.projection import Projection, Split
from kvrelay.shared.models.weights.loader import WeightLoader


class MtpHead(Head):
    """It shares the target's embedding and output layer."""

    def __init__(self, config: MtpConfig, weights: WeightLoader, target: Decoder) -> None:
        super().__init__(config, weights, target)
        modules, size = config.modules, weights.hidden_size
        (layer,) = config.model.layers
        self._embedding = target.embedding
        self._embedding_norm = weights.norm(modules.embedding_norm, size)
        self._hidden_norm = weights.norm(modules.hidden_norm, size)
        self._projection = weights.linear(Projection(2 * size, {modules.projection: size}, Split.NONE))
        parent = weights.within(modules.layer_parent) if modules.layer_parent else weights
        self._layers = {modules.layer_number: layer.build(parent, modules.layer_number, config.model.residual_scale)}
        self._final_norm = weights.norm(modules.final_norm, size)

    def _enter(self, embedded: Tensor, states: Tensor, batch: Batch) -> Tensor:
        both = torch.cat([self._norm(embedded, self._embedding_norm), self._norm(states, self._hidden_norm)], 1)
        return self._project(self._projection, both, batch)
