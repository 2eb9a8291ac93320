import numpy as np
import pytest

from kvrelay.shared.engine.execution.graphs import Layouts
from kvrelay.shared.kernels.spans import Spans
from kvrelay.shared.kernels.tiles import TILE_FIELDS, TileShape, count_split, cut

SINGLE = TileShape(
    tokens=1, rows=16, keys=64, enough=66, max_splits=32, min_split_keys=64, warps=4, stages=3, tma=False
)
SPAN = SINGLE._replace(tokens=18, rows=128, enough=17, max_splits=16, min_split_keys=256)


def random_spans(rng, longest):
    counts = rng.integers(1, longest + 1, int(2 ** rng.uniform(0, 8)))
    starts = (2 ** rng.uniform(0, 17, len(counts))).astype(np.int64) - 1
    return Spans(np.arange(len(counts)), starts, counts, counts.cumsum() - counts)


@pytest.mark.parametrize(("shape", "longest"), [(SINGLE, 1), (SPAN, 50)])
def test_every_token_is_in_one_tile_whose_splits_lie_together(shape, longest):
    rng = np.random.default_rng(0)
    for _ in range(100):
        spans = random_spans(rng, longest)
        tiles, covered = cut(spans, shape), []
        for index, (row, start, count, offset, split, splits) in enumerate(tiles.tolist()):
            assert 0 < count <= shape.tokens
            assert start - spans.starts[row] == offset - spans.offsets[row] <= spans.counts[row] - count
            assert tiles[index - split : index - split + splits, 4].tolist() == list(range(splits))
            assert (splits > 1) == (index < count_split(tiles))
            covered += range(offset, offset + count) if split == 0 else []
        assert sorted(covered) == list(range(spans.counts.sum()))
        assert count_split(tiles) <= shape.enough


def test_every_decode_step_fits_a_graph():
    rng, layouts = np.random.default_rng(0), Layouts(SINGLE, SPAN, max_rows=256, max_tokens=256)
    for _ in range(300):
        spans = random_spans(rng, 1)
        layout = layouts.fit(len(spans.rows), 0, 0, decodes_only=True)
        assert len(spans.rows) <= layout.rows < len(spans.rows) + 8
        assert len(cut(spans, SINGLE)) * TILE_FIELDS <= layout.single_tiles


def test_steps_too_large_for_a_graph_get_none():
    layouts = Layouts(SINGLE, SPAN, max_rows=1024, max_tokens=100)
    assert layouts.fit(100, 1, 10, decodes_only=False).rows == 128
    assert layouts.fit(100, 1, 50, decodes_only=False) is None
    assert layouts.fit(513, 0, 0, decodes_only=True) is None


def test_a_large_graph_takes_only_steps_with_a_few_outputs():
    layouts = Layouts(SINGLE, SPAN, max_rows=256, max_tokens=8192)
    assert layouts.fit(2000, 200, 10, decodes_only=False).rows == 2048
    assert layouts.fit(8150, 200, 10, decodes_only=False).rows == 8192
    for tokens, outputs in [(2000, 0), (2000, 2000), (2049, 200), (8192, 1)]:
        assert layouts.fit(tokens, outputs, 10, decodes_only=False) is None
