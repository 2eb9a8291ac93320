"""A matmul that hides the format of its weights."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation, Batch
from kvrelay.shared.kernels.protocol import Kernels
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.projection import Projection, Split
from kvrelay.shared.models.weights.checkpoint import Checkpoint


class Linear(ABC):
    """One rank's shard of a projection."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    @abstractmethod
    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """The result as parts: [parts, tokens, outputs]."""

    def gated(self, x: Tensor, activation: Activation, batch: Batch) -> Tensor:
        """The activation of the result's first half, times its second half."""
        return self.kernels.gate(self(x, batch), activation, x.dtype)


class DenseLinear(Linear):
    """Owns the shard's weight and bias, unquantized and in the model's dtype."""

    def __init__(
        self,
        projection: Projection,
        prefix: str,
        mesh: Mesh,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(kernels)
        self._projection, self._prefix, self._mesh = projection, prefix, mesh
        self._inputs = (mesh if projection.split is Split.INPUTS else Mesh()).shard(projection.inputs)
        self._output_mesh = mesh if projection.split is Split.OUTPUTS else Mesh()
        self._widths = [self._output_mesh.shard_size(width) for width in projection.segments.values()]
        self.weight = torch.empty(sum(self._widths), self._inputs.stop - self._inputs.start, device=device, dtype=dtype)
        self._bias = self.weight.new_empty(len(self.weight)) if projection.bias else None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.kernels.linear(x, self.weight, self._bias)

    def gated(self, x: Tensor, activation: Activation, batch: Batch) -> Tensor:
        return self.kernels.gated_linear(x, self.weight, self._bias, activation)

    def load(self, checkpoint: Checkpoint) -> None:
        projection, first = self._projection, 0
        # A weight that was packed for the CPU cannot be written to. No graph holds its address.
        weight = torch.empty(self.weight.shape, dtype=self.weight.dtype) if self.weight.is_mkldnn else self.weight
        for (name, outputs), width in zip(projection.segments.items(), self._widths, strict=True):
            name = self._prefix + name
            own, rows = self._output_mesh.shard(outputs), slice(first, first + width)
            weight[rows] = checkpoint.read(f"{name}.weight", (outputs, projection.inputs), (own, self._inputs))
            if self._bias is not None:
                self._bias[rows] = checkpoint.read(f"{name}.bias", (outputs,), (own,))
            first += width
        if self._bias is not None and projection.split is Split.INPUTS and self._mesh.rank > 0:
            self._bias.zero_()  # The all-reduce must add the bias only once.
        self.weight = self.kernels.pack(weight)
