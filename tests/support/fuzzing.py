"""Settings and strategies for property tests.

They are seeded and quick by default. FUZZ_SCALE=N tries N times as many examples, and FUZZ_SEED=N other ones.
"""

import os

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st

_SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
_SEED = int(os.environ.get("FUZZ_SEED", "0"))

TEXTS = st.one_of(st.text(max_size=12), st.text('ab"\\,:[]{}\n\0é🌍', max_size=12))
EDGE_INTEGERS = st.sampled_from([-1, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, 2**64 - 1, -(2**63)])


def fuzz(num_examples):
    """Goes above `@given`."""
    chosen = settings(
        max_examples=num_examples * _SCALE, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    return lambda test: seed(_SEED)(chosen(test))


def json_values(*more_leaves):
    numbers = st.one_of(st.integers(-5, 600), EDGE_INTEGERS, st.floats(allow_nan=False, allow_infinity=False))
    leaves = st.one_of(st.none(), st.booleans(), numbers, TEXTS, *more_leaves)
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4), max_leaves=8
    )


def pieced_text(*pieces, max_pieces=25):
    """Text made mostly of the pieces that mean something to a parser, which random characters would seldom spell."""
    piece = st.one_of(*[st.sampled_from(pieces)] * 2, st.sampled_from(pieces).map(lambda text: text[:-1]), TEXTS)
    return st.lists(st.sampled_from(pieces) | piece, max_size=max_pieces).map("".join)
