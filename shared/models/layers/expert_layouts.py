"""The ways in which checkpoints name a layer's router and experts. Names are relative to the layer."""

from typing import NamedTuple


class SeparateExperts(NamedTuple):
    """The modules of a checkpoint that has tensors for each expert. `{}` stands for the expert's number."""

    router: str
    gate: str
    up: str
    down: str


class StackedExperts(NamedTuple):
    """A router's module, and the tensors that hold [experts, gate and up, hidden] and [experts, hidden, inner]."""

    router: str
    gate_up: str
    down: str


Layout = SeparateExperts | StackedExperts

TRANSFORMERS_LAYOUT = StackedExperts("mlp.gate", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
"""How transformers holds most families in memory, and saves them if told not to use their original format."""

PER_EXPERT_LAYOUT = SeparateExperts(
    router="mlp.gate", gate="mlp.experts.{}.gate_proj", up="mlp.experts.{}.up_proj", down="mlp.experts.{}.down_proj"
)
"""How Qwen, DeepSeek and GLM publish theirs."""

MIXTRAL_LAYOUT = SeparateExperts(
    router="block_sparse_moe.gate",
    gate="block_sparse_moe.experts.{}.w1",
    up="block_sparse_moe.experts.{}.w3",
    down="block_sparse_moe.experts.{}.w2",
)
