"""How a step's tokens are divided between the two forms of latent attention.

Most tokens attend *in the latent space*: the weights that would make K are folded into Q, and those that would make V
are applied to the result, so all heads read the same few bytes. That takes two to three times the arithmetic. So a long
span of a prompt attends *expanded*: its keys and values are made again from the pages, used once and dropped.
"""

from typing import Any, NamedTuple

from torch import Tensor

from kvrelay.shared.kernels.batch import Bound
from kvrelay.shared.kernels.spans import Spans
from kvrelay.shared.kernels.step_input import HostStep, Staged, StepInput, StepShape

# A span is expanded if it has so many tokens that making its keys pays, and so many pairs of a query and a key that
# it is worth its own launches, and its step's going without a CUDA graph.
LONG_TOKENS = 256
LONG_PAIRS = 1 << 21


class Span(NamedTuple):
    """One of `Spans`."""

    row: int
    start: int
    count: int  # type: ignore[assignment]
    offset: int


class LatentQueries(NamedTuple):
    short: Any  # What the kernels have staged for the other spans, or None if all are long.
    long: list[Span]


class _Details(NamedTuple):
    short: Staged
    long: tuple[list[Span], list[Span]]  # Those among all tokens, and among the wanted ones.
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


def _divide(spans: Spans) -> tuple[Spans, list[Span]]:
    """The short spans and the long ones."""
    is_long = (spans.counts >= LONG_TOKENS) & (spans.counts * (spans.starts + spans.counts // 2) >= LONG_PAIRS)
    return spans.where(~is_long), list(map(Span, *(column.tolist() for column in spans.where(is_long))))
