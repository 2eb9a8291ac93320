"""How the two matmuls of a step's experts are divided among programs."""

from typing import NamedTuple

from kvrelay.shared.kernels.routing import RouterArgs, Scoring

FEW_TOKENS = 16  # A step of up to this many tokens fits in one tile an expert, so its pairs need no grouping.


class MatmulTiling(NamedTuple):
    """A program multiplies `rows` rows of a matrix by a tile's pairs, and reads `inputs` columns at a time."""

    rows: int
    inputs: int
    warps: int
    stages: int
    registers: int | None = None  # A limit for each thread, which lets one more program share an SM.


class Tiling(NamedTuple):
    gate_up: MatmulTiling
    down: MatmulTiling


class Tilings(NamedTuple):
    # By the pairs that make a tile. That of 1 is for a step of one token, whose tiles have room for FEW_TOKENS.
    by_size: dict[int, Tiling]
    # Up to this size, a tile holds twice an expert's average pairs, so that most experts' weights are read once.
    # Beyond it arithmetic is the limit, and a half-empty tile costs more than a second one.
    roomy_up_to: int = 128


def for_both(rows: int, inputs: int, *, warps: int, stages: int) -> Tiling:
    tiling = MatmulTiling(rows, inputs, warps, stages)
    return Tiling(gate_up=tiling, down=tiling)


def choose_tile_size(gate_up: Tilings, down: Tilings, max_tokens: int, router: RouterArgs) -> int:
    sizes = gate_up.by_size.keys() & down.by_size.keys()
    if max_tokens <= FEW_TOKENS:
        return 1 if max_tokens == 1 and 1 in sizes and _every_kernel_chooses_alike(router) else FEW_TOKENS
    average = max_tokens * router.top_k // router.num_experts
    wanted = max(FEW_TOKENS, average, min(2 * average, gate_up.roomy_up_to))
    return min((size for size in sizes if size >= wanted), default=max(sizes))


def _every_kernel_chooses_alike(router: RouterArgs) -> bool:
    """Kernels may round a softmax's sum differently. That matters only where the choice adds to its scores."""
    adds_to_scores = router.choice_bias is not None or (router.groups is not None and router.groups.ranked_by > 1)
    return router.scoring is Scoring.SIGMOID or not adds_to_scores
