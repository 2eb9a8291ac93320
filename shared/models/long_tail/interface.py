"""Where transformers' models call kvrelay in place of their own attention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

# Under the first name a model makes no masks. Under the second, a layer's mask is the rule that it would be made by.
PAGED, INSPECTED = "kvrelay", "kvrelay_inspected"


class AttentionCall(NamedTuple):
    """What a layer passes. Q, K and V are [1, heads, tokens, head size], and have been rotated."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Any
    options: dict[str, Any]


Attend = Callable[[AttentionCall], Tensor]
"""Returns [1, tokens, heads, head size]."""

_attend: ContextVar[Attend] = ContextVar("attend")


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return _attend.get()(AttentionCall(q, k, v, attention_mask, options)), None


AttentionInterface.register(PAGED, _attention)
AttentionInterface.register(INSPECTED, _attention)
AttentionMaskInterface.register(INSPECTED, lambda *, mask_function, **_: mask_function)
