"""A mixture of experts in plain torch. It serves the CPU, and defines what the Triton kernels must compute.

The router sends each token to `top_k` different experts. One such choice is a "pair" of a token and an expert, and is
numbered by its index in the flattened `expert_ids`: token × top_k + rank.
"""

import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.reference.decoder import gated_linear, linear

NO_EXPERT = -1  # This is the expert id of a padding token.
_INDEX_BYTES_PER_PAIR = 64
_TILE_TABLE_BYTES = 1 << 20  # The Triton kernels keep one spare tile for each expert. This is room for 2,000 experts.
_MAX_PADDING_TOKENS = 32  # `linear` adds up to this many tokens to its input.


def route(router_logits: Tensor, rows: Tensor | None, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's likeliest experts (int32) and their weights (float32), both [tokens, top_k].

    `router_logits` is parts, [parts, tokens, experts]. Of equally likely experts, the lowest id comes first. A token
    whose entry in `rows` is negative is padding, and gets NO_EXPERT with weight 0. A token with a NaN among its logits
    gets valid experts with NaN weights.
    """
    probabilities = router_logits.sum(0, dtype=torch.float32).softmax(-1)
    ranked, ranked_ids = probabilities.sort(dim=-1, descending=True, stable=True)
    expert_ids, weights = ranked_ids[:, :top_k].int(), ranked[:, :top_k].contiguous()
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    if rows is not None:
        is_padding = rows[:, None] < 0
        expert_ids.masked_fill_(is_padding, NO_EXPERT)
        weights.masked_fill_(is_padding, 0.0)
    return expert_ids, weights


def run_experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: Activation
) -> Tensor:
    """The weighted sum of each token's experts, as parts: [parts, tokens, hidden]. Padding tokens may get garbage.

    `expert_ids` and `weights` are as `route` returns them. `gate_up` is [experts, 2 × inner, hidden] with the gate's
    rows first, and `down` is [experts, hidden, inner]. Only the experts in use are read.
    """
    top_k = expert_ids.shape[1]
    sorted_ids, pairs = expert_ids.flatten().sort(stable=True)
    experts, counts = (column.tolist() for column in sorted_ids.unique_consecutive(return_counts=True))
    tokens_by_expert = (pairs // top_k).split(counts)
    weights_by_expert = weights.flatten()[pairs, None].split(counts)

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert, tokens, token_weights in zip(experts, tokens_by_expert, weights_by_expert, strict=True):
        if expert != NO_EXPERT:
            inner = gated_linear(x.index_select(0, tokens), gate_up[expert], None, activation)
            total.index_add_(0, tokens, linear(inner, down[expert], None)[0] * token_weights)
    return total[None]


def scratch_bytes(tokens: int, top_k: int, hidden: int, inner: int, itemsize: int) -> int:
    """An upper bound of the memory that `run_experts` allocates, here or in Triton, its result included."""
    pairs = tokens * top_k
    triton_bytes = pairs * (inner + hidden) * itemsize + _TILE_TABLE_BYTES
    # At worst one expert has every token. The total and the weighted result are float32, as is a converted copy.
    reference_bytes = (tokens + _MAX_PADDING_TOKENS) * ((2 * hidden + 4 * inner) * itemsize + 3 * hidden * 4)
    return max(triton_bytes, reference_bytes) + pairs * _INDEX_BYTES_PER_PAIR
