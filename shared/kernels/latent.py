"""What latent attention hands to its kernels, and how a step's tokens are divided between its two forms.

Most tokens attend *in the latent space*: the weights that would make K are folded into Q, and those that would make V
are applied to the result, so all heads read the same few bytes. That takes two to three times the arithmetic. So a long
span of a prompt attends *expanded*: its keys and values are made again from the pages, used once and dropped.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from kvrelay.shared.kernels.batch import Bound, LayerKv
from kvrelay.shared.kernels.spans import Spans
from kvrelay.shared.kernels.step_input import HostStep, Staged, StepInput, StepShape

if TYPE_CHECKING:
    from torch import Tensor

# A span is expanded if it has so many tokens that making its keys pays, and so many pairs of a query and a key that
# it is worth its own launches, and its step's going without a CUDA graph.
LONG_TOKENS = 256
LONG_PAIRS = 1 << 21


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentArgs:
    """The constants of one layer. A page holds each token's normed latent, then its one rotated key."""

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


class LatentQueries(NamedTuple):
    short: Any  # The `queries` of `attend_latents`, or None if all spans are long.
    long: list[tuple[int, int, int, int]]  # Each is a row, a start, a count and an offset, as in `Spans`.


class _Details(NamedTuple):
    short: Staged
    long: tuple[list, list]  # Those among all tokens, and among the wanted ones.
    has_short: tuple[bool, bool]


class LatentInput(StepInput):
    """Keeps a step's long spans on the host, and has the kernels' own input stage the others."""

    def __init__(self, short: StepInput) -> None:
        self._short = short

    def reserve(self, max_tokens: int) -> int:
        return self._short.reserve(max_tokens)

    def stage(self, step: HostStep, graph: StepShape | None) -> Staged:
        if step.shape.num_tokens < LONG_TOKENS or step.shape.decodes_only:
            return _all_short(self._short.stage(step, graph))
        (spans, long), (wanted, long_wanted) = _divide(step.spans), _divide(step.wanted)
        short = self._short.stage(step._replace(spans=spans, wanted=wanted), graph)
        if not long:
            return _all_short(short)
        has_short = len(spans.rows) > 0, len(wanted.rows) > 0
        return Staged(short.sections, key="long spans", details=_Details(short, (long, long_wanted), has_short))

    def idle(self, shape: StepShape) -> list[Staged]:
        return [_all_short(staged) for staged in self._short.idle(shape)]

    def bind(self, staged: Staged, views: list[Tensor]) -> Bound:
        details: _Details = staged.details
        short = self._short.bind(details.short, views)
        assert short is not None
        columns = zip(short, details.has_short, details.long, strict=True)
        return Bound(*(LatentQueries(queries if has_short else None, long) for queries, has_short, long in columns))


def _all_short(staged: Staged) -> Staged:
    return staged._replace(details=_Details(staged, ([], []), (True, True)))


def _divide(spans: Spans) -> tuple[Spans, list]:
    """The short spans and the long ones."""
    is_long = (spans.counts >= LONG_TOKENS) & (spans.counts * (spans.starts + spans.counts // 2) >= LONG_PAIRS)
    return spans.where(~is_long), list(zip(*(column.tolist() for column in spans.where(is_long)), strict=True))
