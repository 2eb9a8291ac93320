"""A mixture of experts in plain torch. It serves the CPU, and defines what the Triton kernels must compute.

The router sends each token to `num_slots` different experts. One such choice is a "pair" of a token and an expert, and
is numbered by its index in the flattened `expert_ids`: token × num_slots + slot.
"""

import torch
from torch import Tensor

from kvrelay.shared.kernels.expert_formats.dense import DenseMatrices
from kvrelay.shared.kernels.expert_formats.fp8 import Fp8Matrices
from kvrelay.shared.kernels.expert_formats.matrices import ExpertWeights, Matrices
from kvrelay.shared.kernels.expert_usage import count_step
from kvrelay.shared.kernels.reference.decoder import gate, linear
from kvrelay.shared.kernels.reference.quantized import round_to_fp8
from kvrelay.shared.kernels.routing import ExpertGroups, RouterArgs, Scoring

NO_EXPERT = -1  # This stands for a padding token's experts, and for those of another rank.
LEAST_TOTAL = 1e-20  # It is added to the sum that weights are divided by, since sigmoids may all round to 0.
_MAX_PADDING_TOKENS = 32  # `linear` adds up to this many tokens to its input.
_INDEX_BYTES_PER_PAIR = 64
_ROUTER_BYTES_PER_EXPERT = 32  # A token's logits, scores and their ranking take this.
_UNPACKING_BYTES_PER_WEIGHT = 32


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x.to(weight.dtype), weight, bias)


def route(logit_parts: Tensor, rows: Tensor | None, router: RouterArgs) -> tuple[Tensor, Tensor]:
    """Each token's experts (int32) and their weights (float32), both [tokens, slots].

    Of equally good experts, the lowest id comes first. A token whose entry in `rows` is negative is padding. A token
    with a NaN among its logits gets valid experts, and NaN among its weights.
    """
    all_logits = logit_parts.sum(0, dtype=torch.float32)
    logits, tokens = all_logits[:, : router.num_experts], len(all_logits)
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
    if router.part is not None:
        expert_ids -= router.part.start
        expert_ids.masked_fill_((expert_ids < 0) | (expert_ids >= router.num_own), NO_EXPERT)
    if router.num_shared:
        shared_ids = router.num_own + torch.arange(router.num_shared, dtype=torch.int32, device=logits.device)
        shared_weights = (
            all_logits[:, router.num_experts, None].sigmoid() if router.gates_shared else logits.new_ones(1)
        )
        expert_ids = torch.cat((expert_ids, shared_ids.expand(tokens, -1)), 1)
        weights = torch.cat((weights, shared_weights.expand(tokens, router.num_shared)), 1)
    if rows is not None:
        expert_ids.masked_fill_(rows[:, None] < 0, NO_EXPERT)
    return expert_ids, weights


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.argsort(dim=-1, descending=True, stable=True)[:, :count].contiguous()


def _within_best_groups(merits: Tensor, groups: ExpertGroups) -> Tensor:
    by_group = merits.unflatten(1, (groups.number, -1))
    kept = _best(by_group.topk(groups.ranked_by).values.sum(-1), groups.kept)
    is_dropped = merits.new_ones(len(merits), groups.number, dtype=torch.bool).scatter_(1, kept, False)
    return by_group.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)


def run_experts(
    x: Tensor, logit_parts: Tensor, rows: Tensor | None, router: RouterArgs, experts: ExpertWeights
) -> Tensor:
    """The weighted sum of each token's experts, as parts. Padding tokens may get garbage."""
    expert_ids, weights = route(logit_parts, rows, router)
    if router.usage is not None:
        count_step(router, expert_ids, len(x) if rows is None else int((rows >= 0).sum()))
    sorted_ids, pairs = expert_ids.flatten().sort(stable=True)
    in_use, counts = (column.tolist() for column in sorted_ids.unique_consecutive(return_counts=True))
    tokens_by_expert = (pairs // router.num_slots).split(counts)
    weights_by_expert = weights.flatten()[pairs, None].split(counts)

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert, tokens, token_weights in zip(in_use, tokens_by_expert, weights_by_expert, strict=True):
        if expert != NO_EXPERT:
            inner = _gate(project(x.index_select(0, tokens), experts.gate_up, expert), experts)
            total.index_add_(0, tokens, project(inner, experts.down, expert) * token_weights)
    return total[None]


def project(x: Tensor, matrices: Matrices, expert: int) -> Tensor:
    weight, bias = matrices.dequantized(expert), None if matrices.bias is None else matrices.bias[expert]
    if isinstance(matrices, Fp8Matrices) and matrices.rounds_inputs:
        result = round_to_fp8(x, matrices.block_inputs, matrices.input_scale) @ weight.T
        return (result if bias is None else result + bias).to(x.dtype)
    return linear(x, weight.to(x.dtype), bias)[0]


def _gate(gate_up: Tensor, experts: ExpertWeights) -> Tensor:
    if experts.clamp is None:
        return gate(gate_up[None], experts.activation, gate_up.dtype)
    (gates, values), (limit, alpha) = gate_up.chunk(2, -1), experts.clamp
    gates.clamp_(max=limit)
    return (gates * alpha).sigmoid_().mul_(gates).mul_(values.clamp_(-limit, limit).add_(1))


def experts_scratch_bytes(tokens: int, itemsize: int, router: RouterArgs, experts: ExpertWeights) -> int:
    """An upper bound of the memory that `run_experts` allocates, its result included."""
    _, hidden, inner = experts.down.shape
    routing = tokens * (router.num_experts * _ROUTER_BYTES_PER_EXPERT + router.num_slots * _INDEX_BYTES_PER_PAIR)
    # At worst one expert has every token. The total and the weighted result are float32, as is a converted copy.
    activations = (tokens + _MAX_PADDING_TOKENS) * ((2 * hidden + 4 * inner) * itemsize + 3 * hidden * 4)
    is_dense = isinstance(experts.gate_up, DenseMatrices) and isinstance(experts.down, DenseMatrices)
    return routing + activations + (0 if is_dense else 2 * inner * hidden * _UNPACKING_BYTES_PER_WEIGHT)
