"""How tokens spread over a layer's experts. The kernels add to the counts on the device, and a step never reads them.

A layer's counts are one float64 vector: the steps that it ran, the distinct experts that those would have touched under
uniform routing, and then for each of the rank's routed experts its tokens and the steps that touched it.
"""

import torch
from torch import Tensor

from kvrelay.shared.kernels.routing import RouterArgs

STEPS, TOUCHED_IF_UNIFORM, BY_EXPERT = range(3)  # These are places in the vector.


def new_usage(num_experts: int, device: torch.device) -> Tensor:
    return torch.zeros(BY_EXPERT + 2 * num_experts, dtype=torch.float64, device=device)


def by_expert(usage: Tensor) -> tuple[Tensor, Tensor]:
    """Views of each expert's tokens, and of the steps that touched it."""
    return usage[BY_EXPERT::2], usage[BY_EXPERT + 1 :: 2]


def count_step(router: RouterArgs, expert_ids: Tensor, real_tokens: int) -> None:
    """What the Triton kernels must add."""
    assert router.usage is not None
    if not real_tokens:
        return
    routed = expert_ids[:, : router.top_k]
    counts = routed[routed >= 0].bincount(minlength=router.num_own)
    tokens, steps = by_expert(router.usage)
    tokens += counts
    steps += counts > 0
    router.usage[STEPS] += 1
    router.usage[TOUCHED_IF_UNIFORM] += router.num_own * (1 - (1 - router.top_k / router.num_experts) ** real_tokens)
