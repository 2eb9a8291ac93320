"""The records that blocks hand to kernels, Triton's and the reference alike. Blocks import these without torch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

PADDING_ROW = -1
"""The row of a token that only fills a CUDA graph's batch. It writes no KV, and its hidden state is garbage."""

EXPANDED_KEYS = 8192
"""Latent attention expands so many keys of all heads at a time, or in a longer context all keys of fewer heads."""

NO_STATE = -1
"""Stands for a state of zeros where one is read, and for none where one is written."""

BIDIRECTIONAL_RUNS = "bidirectional runs"
"""The key of the step input for attention within images; see `bidirectional`."""

FEATURES = "features"
"""The key of the step input that binds `models.features.Features`, in the steps that have some."""

STATE_STEPS = "state steps"
"""The key of the step input that all recurrent layers share; see `state_steps`."""


class Activation(StrEnum):
    SILU = "silu"
    GELU_TANH = "gelu_tanh"


class LayerKv:
    """One layer's view of the pool. It may use only the slabs that its page table names."""

    def __init__(self, slabs: Tensor, page_table: Tensor, layer: int) -> None:
        self.slabs = slabs  # [slabs, KV heads, layers, K and V or one latent, page size, head size]
        self.page_table = page_table  # int32 [rows, pages of the longest sequence]
        self.layer = layer  # This is its index among the layers of a slab.
        _, self.num_heads, self.num_layers, _, self.page_size, self.head_dim = slabs.shape
        self.is_fp8 = slabs.element_size() == 1


class LayerState:
    """One recurrent layer's view of the pool. A state has a cell for each head and layer, and is spread over slabs."""

    def __init__(self, cells: Tensor, table: Tensor, cell_numbers: Tensor) -> None:
        self.cells = cells  # float32 [slabs, cells in a slab, cell size]. Mind its first stride.
        self.table = table  # int32 [slabs, slabs of a state]. The row of a state's first slab lists all its slabs.
        self.cell_numbers = cell_numbers  # int32 [heads]: where this layer's cells are among those of a state.

    def locate(self, state: int) -> tuple[Tensor, Tensor]:
        """The index into `cells` of each head of that state."""
        per_slab = self.cells.shape[1]
        return self.table[state, self.cell_numbers // per_slab], self.cell_numbers % per_slab


class PrefixSharing(NamedTuple):
    """When it pays for attention to read a prefix once for all the streams that share it."""

    min_length: int  # A shorter prefix is never shared.
    max_groups: int
    min_saved_per_group: int = 0  # Each group must save reading the KV of so many tokens.
    # A step's groups must together save so many tokens, and so many more for each of its streams.
    min_saved_tokens: int = 0
    min_saved_per_stream: int = 0


class Bound(NamedTuple):
    """One step input, on the device."""

    all_tokens: Any
    outputs: Any  # This covers only the tokens whose hidden states are wanted.


@dataclass(slots=True, kw_only=True)
class Batch:
    """One step's inputs, on the device. Indices are int32."""

    token_ids: Tensor  # [tokens]. A negative id stands for `last_tokens[row]`.
    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]
    outputs: Tensor | None  # Which tokens' hidden states are wanted; None for all.
    last_tokens: Tensor  # [rows]
    kv: dict[int, LayerKv]  # By layer, for those of attention.
    states: dict[int, LayerState] = field(default_factory=dict)  # By layer, for the recurrent ones.
    inputs: dict[Hashable, Bound]  # What each step input has bound, unless the step has no use for it.
    shared: dict[Hashable, Any] = field(default_factory=dict)  # What one layer has worked out for later ones.
    has_outputs_only: bool = False  # The activations have been narrowed to `outputs`.
    before_layer: Callable[[], None] | None = None  # On the CPU, this adjusts the number of threads in mid-step.

    def outputs_only(self) -> Batch:
        return dataclasses.replace(self, has_outputs_only=True)

    def input(self, key: Hashable) -> Any:
        """A step input for the tokens that the activations now have, or None."""
        if (bound := self.inputs.get(key)) is None:
            return None
        return bound.outputs if self.has_outputs_only else bound.all_tokens


class Update(NamedTuple):
    """What a block adds to the residual: the sum of `parts`, normed if `norm` is given, times `scale`."""

    parts: Tensor
    norm: Tensor | None = None
    scale: float = 1.0
    total_scale: Tensor | None = None  # One float32, which then multiplies the whole residual.


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionArgs:
    """The constants of one layer's attention."""

    scale: float
    window: int = 0  # How many tokens a query sees, itself included; 0 for all.
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    norm_eps: float = 0.0
    norms_values: bool = False  # V is normed too, without a weight.
    has_kv: bool = True  # Otherwise the projection's result is only Q, and nothing is written.
    has_gates: bool = False  # In the projection's result, each head of Q is followed by a gate of the same size.
    sinks: Tensor | None = None  # float32 [heads]: a score that joins each softmax, and that has no value.
    score_cap: float = 0.0  # Scaled scores are soft-capped at this, unless it is 0.
    fp8_scales: tuple[float, float] = (1.0, 1.0)

    def kv_scales(self, kv: LayerKv) -> tuple[float, float]:
        """The pool holds K and V divided by these."""
        return self.fp8_scales if kv.is_fp8 else (1.0, 1.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentArgs:
    """The constants of one layer's latent attention. A page holds a token's latent, then its one rotated key."""

    scale: float
    up: Tensor  # [heads, key_dim + a value's size, latent size]: what makes each head's K and V from the latent.
    key_dim: int  # The dimensions of a head's Q and K that are not rotated. They come first.
    interleaved: bool  # In the projections' results, the members of a rotated pair are neighbours.
    query_norm: Tensor | None  # None if the queries have no latent of their own.
    latent_norm: Tensor
    norm_eps: float
    fp8_scale: float = 1.0

    def kv_scale(self, kv: LayerKv) -> float:
        """The pool holds its values divided by this."""
        return self.fp8_scale if kv.is_fp8 else 1.0


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaArgs:
    """The constants of one gated delta net, for each of this rank's value heads. Weights are float32.

    A head's cell holds its matrix, [key_dim, value_dim], and then its convolution's last inputs, [taps - 1, channels],
    oldest first. The channels are those of its q, k and v. Value heads that share a key head each have their own copy
    of its inputs, so that a head reads and writes nothing but its own cell.
    """

    key_dim: int
    value_dim: int
    columns: Tensor  # int32 [heads, 6]: where its q, k, v and z begin in `qkvz`, and where its b and a are in `ba`.
    conv: Tensor  # [heads, taps, channels]. The last tap weighs the token's own input.
    decay_rate: Tensor  # [heads]: -exp(A_log).
    dt_bias: Tensor  # [heads]
    norm: Tensor  # [value_dim]
    norm_eps: float
