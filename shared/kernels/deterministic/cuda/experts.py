"""A layer's experts, through the usual kernels but for the shortcut of a lone token.

Those kernels have no split-K, and leave a token's experts as parts in the order of its slots. The shortcut routes
inside the matmuls, where a softmax is summed in another order.
"""

import triton
from torch import Tensor

from kvrelay.shared.kernels.deterministic.cuda.matmul import rounds_alike_in_any_tiling
from kvrelay.shared.kernels.expert_formats.matrices import ExpertWeights
from kvrelay.shared.kernels.routing import RouterArgs
from kvrelay.shared.kernels.triton.experts.dense import HOPPER_TILINGS, PORTABLE_TILINGS
from kvrelay.shared.kernels.triton.experts.layer import make_plan, project
from kvrelay.shared.kernels.triton.experts.tiling import FEW_TOKENS, choose_tile_size


def run_experts(
    x: Tensor, logit_parts: Tensor, rows: Tensor | None, router: RouterArgs, experts: ExpertWeights
) -> Tensor:
    tokens, (_, hidden, inner) = len(x), experts.down.shape
    parts = x.new_empty(router.num_slots, tokens, hidden)
    if not tokens:
        return parts
    # Where a tiling takes all inputs in one turn, the compiler would add a bias first and not last.
    if rounds_alike_in_any_tiling(x.device) and experts.down.bias is None:
        tile_size = choose_tile_size(HOPPER_TILINGS, HOPPER_TILINGS, max(2, triton.next_power_of_2(tokens)), router)
        tiling = HOPPER_TILINGS.by_size[tile_size]
    else:
        tile_size, tiling = FEW_TOKENS, PORTABLE_TILINGS.by_size[FEW_TOKENS]
    plan = make_plan(logit_parts, rows, router, tile_size)
    gated = project(x.new_empty(tokens * router.num_slots, inner), x, plan, router, experts, tiling.gate_up, gated=True)
    return project(parts, gated, plan, router, experts, tiling.down, gated=False)
