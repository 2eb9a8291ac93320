import pytest

from benchmarks.cpu import Comparison


@pytest.mark.parametrize(
    ("unit", "ending"),
    [("s", "2.00x as fast; target 1.5x: met"), ("decode tokens/s", "0.50x as fast; target 1.5x: MISSED")],
)
def test_medians_are_compared_the_right_way_round(unit, ending):
    assert str(Comparison("row", unit, [9, 10, 99], "theirs", [1, 20, 21], 1.5)).endswith(ending)
