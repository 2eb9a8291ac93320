"""Where adapters meet the model: a wrapper around each `Linear` that they may change."""

from collections.abc import Callable

from torch import Tensor

from kvrelay.shared.kernels.batch import Activation, Batch
from kvrelay.shared.lora.weights import ShardLayout
from kvrelay.shared.models.decoder import Decoder
from kvrelay.shared.models.weights.linear import Linear

INPUT_KEY = "adapters"
"""The step input that says which tokens use which slot. A step in which no token has an adapter lacks it."""

AddAdapters = Callable[..., Tensor]
"""The `add_adapters` of kernels.reference.lora, or that of kernels.triton.lora with the slots' tensors bound."""


class AdaptedLinear(Linear):
    """Adds each token's adapter to the result of the base projection. The adapters' weights are the slots'."""

    def __init__(self, base: Linear, add: AddAdapters, first_locator: int, widths: list[int]) -> None:
        super().__init__(base.kernels)
        self._base, self._add, self._first_locator, self._widths = base, add, first_locator, widths

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        parts = self._base(x, batch)
        if (tokens := batch.input(INPUT_KEY)) is None:
            return parts
        return self._add(parts, x, tokens, self._first_locator, self._widths)

    def gated(self, x: Tensor, activation: Activation, batch: Batch) -> Tensor:
        if batch.input(INPUT_KEY) is None:  # The base may fuse the matmul and the gate.
            return self._base.gated(x, activation, batch)
        return super().gated(x, activation, batch)

    def dequantized(self) -> Tensor:
        return self._base.dequantized()


def wrap_linears(decoder: Decoder, layout: ShardLayout, add: AddAdapters) -> None:
    unwrapped = dict(layout.projections)
    for layer, block in decoder.blocks():
        for name, base in block.linears.items():
            if adapted := unwrapped.pop((layer, name), None):
                block.linears[name] = AdaptedLinear(base, add, *adapted)
    assert not unwrapped, "the decoder must be loaded with `takes_adapters`"
