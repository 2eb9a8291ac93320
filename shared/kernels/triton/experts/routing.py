# mypy: allow-untyped-defs
"""Triton kernels that compute a router's logits and choose each token's experts, as `reference.experts` does."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.shared.kernels.reference import experts as reference
from kvrelay.shared.kernels.routing import RouterArgs, Scoring
from kvrelay.shared.kernels.triton.launch import await_inputs, gpu_traits, launch

NO_EXPERT = tl.constexpr(reference.NO_EXPERT)
_NO_KEY = tl.constexpr(1 - 2**31)  # It is below the sort key of any float.
_LEAST_TOTAL = tl.constexpr(reference.LEAST_TOTAL)


class LogitTiling(NamedTuple):
    outputs: int
    tokens: int
    inputs: int  # Each part of the logits covers so many.
    warps: int


LOGIT_TILINGS = {16: LogitTiling(16, 16, 512, warps=4), 256: LogitTiling(64, 32, 256, warps=4)}
"""By the most tokens that they are for. cuBLAS computes the logits of larger steps."""


@triton.jit(do_not_specialize=["tokens"])
def _logits(
    out, x, weight, bias, tokens,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """The weight is cut so fine that a program holds all of its piece before the tokens are ready.

    A float32 weight is taken as the sum of two numbers of the activations' type, which tensor cores multiply exactly.
    """
    part = tl.program_id(0)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    m = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    k = part * BLOCK_K + tl.arange(0, BLOCK_K)
    piece = tl.load(weight + n * INPUTS + k[None, :], (n < OUTPUTS) & (k[None, :] < INPUTS), other=0.0)
    leading = piece.to(x.dtype.element_ty)
    result = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if bias is not None:
        result += tl.load(bias + n, (n < OUTPUTS) & (part == 0), other=0.0)
    await_inputs(CHAINED)
    xs = tl.load(x + m * INPUTS + k[:, None], (m < tokens) & (k[:, None] < INPUTS), other=0.0)
    result = tl.dot(leading, xs, result)
    if piece.dtype == tl.float32:
        result = tl.dot((piece - leading).to(xs.dtype), xs, result)
    tl.store(out + (part * tokens + m) * OUTPUTS + n, result, (m < tokens) & (n < OUTPUTS))


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (tokens, inputs), outputs = x.shape, len(weight)
    tiling = next((tiling for most, tiling in LOGIT_TILINGS.items() if 0 < tokens <= most), None)
    if tiling is None or x.dtype == torch.float32 or not gpu_traits(x.device).hopper:
        return reference.router_logits(x, weight, bias)
    out = x.new_empty(triton.cdiv(inputs, tiling.inputs), tokens, outputs, dtype=torch.float32)
    launch(
        _logits, (len(out), triton.cdiv(outputs, tiling.outputs), triton.cdiv(tokens, tiling.tokens)),
        out, x, weight, bias, tokens, outputs, inputs, tiling.outputs, tiling.tokens, tiling.inputs,
        num_warps=tiling.warps,
    )  # fmt: skip
    return out


class Choice(NamedTuple):
    """All that `choose` needs, as one argument of a kernel. Most of it is `RouterArgs`."""

    logit_parts: Tensor
    choice_bias: Tensor | None
    expert_scales: Tensor | None
    scale: float
    PARTS: Any
    WIDTH: Any
    EXPERTS: Any
    TOP_K: Any
    RENORMALIZE: Any
    SIGMOID: Any
    GROUPS: Any
    KEPT: Any
    RANKED_BY: Any
    GATES_SHARED: Any
    FIRST_OWN: Any
    NUM_OWN: Any
    BLOCK_EXPERTS: Any


def choice_for(logit_parts: Tensor, router: RouterArgs) -> Choice:
    groups, kept, ranked_by = router.groups or (1, 1, 1)
    return Choice(
        logit_parts=logit_parts,
        choice_bias=router.choice_bias,
        expert_scales=router.expert_scales,
        scale=router.scale,
        PARTS=tl.constexpr(len(logit_parts)),
        WIDTH=tl.constexpr(logit_parts.shape[2]),
        EXPERTS=tl.constexpr(router.num_experts),
        TOP_K=tl.constexpr(router.top_k),
        RENORMALIZE=tl.constexpr(router.renormalize),
        SIGMOID=tl.constexpr(router.scoring is Scoring.SIGMOID),
        GROUPS=tl.constexpr(groups),
        KEPT=tl.constexpr(kept),
        RANKED_BY=tl.constexpr(ranked_by),
        GATES_SHARED=tl.constexpr(router.gates_shared),
        FIRST_OWN=tl.constexpr(router.part.start if router.part else 0),
        NUM_OWN=tl.constexpr(router.num_own),
        BLOCK_EXPERTS=tl.constexpr(triton.next_power_of_2(router.num_experts)),
    )


@triton.jit
def _sort_keys(merits):
    """Integers in the order of these floats, with NaN on top. A maximum of floats might equal none of them."""
    bits = tl.where(merits == merits, merits, float("inf")).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _first_best(keys, indices):
    return tl.min(tl.where(keys == tl.max(keys), indices, keys.shape[0]))


@triton.jit
def _in_best_groups(merits, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr, RANKED_BY: tl.constexpr):
    """Says of each expert whether its group is among the best."""
    experts = tl.arange(0, merits.shape[0])
    groups = experts // (EXPERTS // GROUPS)
    group_merits = tl.zeros_like(merits)  # Each expert holds that of its group.
    for group in tl.static_range(GROUPS):
        keys, total = tl.where(groups == group, _sort_keys(merits), _NO_KEY), 0.0
        for _ in tl.static_range(RANKED_BY):
            is_best = experts == _first_best(keys, experts)
            total += tl.sum(tl.where(is_best, merits, 0.0))
            keys = tl.where(is_best, _NO_KEY, keys)
        group_merits = tl.where(groups == group, total, group_merits)
    keys = tl.where(experts < EXPERTS, _sort_keys(group_merits), _NO_KEY)
    for _ in tl.static_range(KEPT):
        keys = tl.where(groups == _first_best(keys, groups), _NO_KEY, keys)
    return keys == _NO_KEY


@triton.jit
def _sum_logits(choice, token, tokens, columns, mask, CACHE: tl.constexpr):
    at = choice.logit_parts + token * choice.WIDTH + columns
    total = tl.load(at, mask, other=float("-inf"), cache_modifier=CACHE).to(tl.float32)
    for part in tl.static_range(1, choice.PARTS):
        total += tl.load(at + part * tokens * choice.WIDTH, mask, other=0.0, cache_modifier=CACHE).to(tl.float32)
    return total


@triton.jit
def choose(choice, token, tokens, slots, last_slot, EARLY: tl.constexpr = False):
    """One token's experts and weights in these slots. If `last_slot` leaves some out, no weight is right.

    A program that asks EARLY has not awaited its inputs, so its L1 cache may be stale.
    """
    CACHE: tl.constexpr = ".cg" if EARLY else ""
    experts = tl.arange(0, choice.BLOCK_EXPERTS)
    exists = experts < choice.EXPERTS
    logits = _sum_logits(choice, token, tokens, experts, exists, CACHE)
    shared_weight = 1.0
    if choice.GATES_SHARED:
        shared_weight = tl.sigmoid(_sum_logits(choice, token, tokens, choice.EXPERTS + 0 * slots, slots >= 0, CACHE))
    scores = tl.sigmoid(logits) if choice.SIGMOID else _softmax(logits)
    # A softmax keeps the order of its logits, so the choice need not wait for it.
    merits = scores if choice.SIGMOID or choice.RANKED_BY > 1 else logits
    if choice.choice_bias is not None:
        merits = scores + tl.load(choice.choice_bias + experts, exists, other=0.0)
    if choice.GROUPS > 1:
        exists &= _in_best_groups(merits, choice.EXPERTS, choice.GROUPS, choice.KEPT, choice.RANKED_BY)

    keys = tl.where(exists, _sort_keys(merits), _NO_KEY)
    ids = tl.zeros_like(slots)
    for slot in range(tl.minimum(last_slot + 1, choice.TOP_K)):
        best = _first_best(keys, experts)
        ids = tl.where(slots == slot, best, ids)
        keys = tl.where(experts == best, _NO_KEY, keys)

    is_routed = slots < choice.TOP_K
    weights = tl.where(is_routed, tl.gather(scores, ids, 0), 0.0)
    if choice.RENORMALIZE:
        weights /= tl.sum(weights) + _LEAST_TOTAL
    weights *= choice.scale
    if choice.expert_scales is not None:
        weights *= tl.load(choice.expert_scales + ids)
    ids -= choice.FIRST_OWN
    ids = tl.where((ids >= 0) & (ids < choice.NUM_OWN), ids, NO_EXPERT)
    return tl.where(is_routed, ids, choice.NUM_OWN + slots - choice.TOP_K), tl.where(is_routed, weights, shared_weight)


@triton.jit
def _softmax(logits):
    exponentials = tl.exp(logits - tl.max(logits))
    return exponentials / tl.sum(exponentials)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rows"])
def _route(
    expert_ids, weights, choice, rows, tokens, SLOTS: tl.constexpr, BLOCK_SLOTS: tl.constexpr, CHAINED: tl.constexpr
):
    """A program routes one token."""
    token, slots = tl.program_id(0), tl.arange(0, BLOCK_SLOTS)
    if rows is not None:
        is_padding = tl.load(rows + token) < 0
    await_inputs(CHAINED)
    chosen_ids, chosen_weights = choose(choice, token, tokens, slots, SLOTS)
    if rows is not None:
        chosen_ids = tl.where(is_padding, NO_EXPERT, chosen_ids)
    tl.store(expert_ids + slots * tokens + token, chosen_ids, slots < SLOTS)
    tl.store(weights + token * SLOTS + slots, chosen_weights, slots < SLOTS)


def route(logit_parts: Tensor, rows: Tensor | None, router: RouterArgs) -> tuple[Tensor, Tensor]:
    """The ids lie slot by slot in memory, which is how `grouping` reads them."""
    tokens, slots = logit_parts.shape[1], router.num_slots
    expert_ids = logit_parts.new_empty(slots, tokens, dtype=torch.int32).T
    weights = logit_parts.new_empty(tokens, slots, dtype=torch.float32)
    arguments = weights, choice_for(logit_parts, router), rows, tokens, slots, triton.next_power_of_2(slots)
    launch(_route, (tokens,), expert_ids, *arguments, num_warps=1)
    return expert_ids, weights
