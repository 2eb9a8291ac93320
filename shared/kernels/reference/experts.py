"""A mixture of experts in plain torch. It serves the CPU, and defines what the Triton kernels must compute.

The router sends each token to `top_k` different experts. One such choice is a "pair" of a token and an expert, and is
numbered by its index in the flattened `expert_ids`: token × top_k + rank.
"""

import torch
from torch import Tensor

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.reference.decoder import gated_linear, linear
from kvrelay.shared.kernels.routing import ExpertGroups, RouterArgs, Scoring

NO_EXPERT = -1  # This is the expert id of a padding token.
LEAST_TOTAL = 1e-20  # It is added to the sum that weights are divided by, since sigmoids may all round to 0.
_INDEX_BYTES_PER_PAIR = 64
_TILE_TABLE_BYTES = 1 << 20  # The Triton kernels keep one spare tile for each expert. This is room for 2,000 experts.
_MAX_PADDING_TOKENS = 32  # `linear` adds up to this many tokens to its input.


def route(router_logits: Tensor, rows: Tensor | None, router: RouterArgs) -> tuple[Tensor, Tensor]:
    """Each token's best experts (int32) and their weights (float32), both [tokens, top_k].

    `router_logits` is parts, [parts, tokens, experts]. Of equally good experts, the lowest id comes first. A token
    whose entry in `rows` is negative is padding, and gets NO_EXPERT with weight 0. A token with a NaN among its logits
    gets valid experts, and NaN among its weights.
    """
    logits = router_logits.sum(0, dtype=torch.float32)
    scores = logits.softmax(-1) if router.scoring is Scoring.SOFTMAX else logits.sigmoid()
    merits = scores if router.choice_bias is None else scores + router.choice_bias
    if router.groups is not None:
        merits = _within_best_groups(merits, router.groups)
    chosen = _best(merits, router.top_k)
    expert_ids, weights = chosen.int(), scores.gather(1, chosen)
    if router.renormalize:
        weights /= weights.sum(-1, keepdim=True) + LEAST_TOTAL
    weights *= router.scale
    if router.expert_scales is not None:
        weights *= router.expert_scales[chosen]
    if rows is not None:
        is_padding = rows[:, None] < 0
        expert_ids.masked_fill_(is_padding, NO_EXPERT)
        weights.masked_fill_(is_padding, 0.0)
    return expert_ids, weights


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(dim=-1, descending=True, stable=True)[:, :count].contiguous()


def _within_best_groups(merits: Tensor, groups: ExpertGroups) -> Tensor:
    by_group = merits.unflatten(1, (groups.count, -1))
    kept = _best(by_group.topk(groups.ranked_by).values.sum(-1), groups.kept)
    is_dropped = merits.new_ones(len(merits), groups.count, dtype=torch.bool).scatter_(1, kept, False)
    return by_group.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)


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
