import numpy as np
import pytest

from kvrelay.shared.engine.execution.graphs import GraphShapes
from kvrelay.shared.kernels.batch import PrefixSharing
from kvrelay.shared.kernels.spans import Prefixes, Spans
from kvrelay.shared.kernels.step_input import NOTHING, HostStep, StepShape
from kvrelay.shared.kernels.tiles import GRAPH_SPANS, MAX_WAVES, TileShape, TilesInput, count_split, cut, cut_both

SINGLE = TileShape(
    tokens=1, rows=16, keys=64, enough=66, max_splits=32, min_split_keys=64, warps=4, stages=3, tma=False
)
SPAN = SINGLE._replace(tokens=18, rows=128, enough=17, max_splits=16, min_split_keys=256)
PERSISTENT = SPAN._replace(tokens=32, enough=MAX_WAVES * 16, lanes=16)
WIDE, NARROW = 4096, 1024  # hidden sizes


def random_spans(rng, longest):
    counts = rng.integers(1, longest + 1, int(2 ** rng.uniform(0, 8)))
    starts = (2 ** rng.uniform(0, 17, len(counts))).astype(np.int64) - 1
    return Spans(np.arange(len(counts)), starts, counts, counts.cumsum() - counts)


@pytest.mark.parametrize(("shape", "longest"), [(SINGLE, 1), (SPAN, 50), (PERSISTENT, 50)])
def test_every_token_is_in_one_tile_whose_splits_lie_together(shape, longest):
    rng = np.random.default_rng(0)
    for _ in range(100):
        spans = random_spans(rng, longest)
        tiles, covered = cut(spans, shape), []
        for index, (row, start, count, offset, split, splits, _) in enumerate(tiles.tolist()):
            if shape.lanes and not count:  # Its lane has ended.
                assert not tiles[index :: shape.lanes].any()
                continue
            assert 0 < count <= shape.tokens
            assert start - spans.starts[row] == offset - spans.offsets[row] <= spans.counts[row] - count
            assert tiles[index - split : index - split + splits, 4].tolist() == list(range(splits))
            assert (splits > 1) == (index < count_split(tiles))
            covered += range(offset, offset + count) if split == 0 else []
        assert sorted(covered) == list(range(spans.counts.sum()))
        assert count_split(tiles) <= shape.enough


@pytest.mark.parametrize(
    ("num_tiles", "splits"), [(1, [16]), (8, [2] * 8), (9, [4] * 5 + [3] * 4), (16, [1] * 16), (20, [4] * 4 + [1] * 16)]
)
def test_a_persistent_kernels_last_wave_is_filled_with_splits(num_tiles, splits):
    tiles = cut(Spans(*np.array([[0], [16000], [32 * num_tiles], [0]])), PERSISTENT)
    assert tiles[(tiles[:, 2] > 0) & (tiles[:, 4] == 0), 5].tolist() == splits


@pytest.mark.parametrize(
    "spans",
    [
        [(0, 8192)],
        [(2000, 544)],
        [(13000, 512), (1000, 20)],
        [(31000, 570), (300, 828)],
        [(4500, 32), *[(0, 512)] * 15],
    ],
    ids=str,
)
def test_a_persistent_kernels_lanes_get_about_the_same_work(spans):
    starts, counts = np.array(spans).T
    tiles = cut(Spans(np.arange(len(counts)), starts, counts, counts.cumsum() - counts), PERSISTENT)
    costs = ((tiles[:, 1] + tiles[:, 2]) // tiles[:, 5].clip(1) + 384) * (tiles[:, 2] > 0)
    loads = np.bincount(np.arange(len(tiles)) % PERSISTENT.lanes, costs)
    assert loads.max() < 1.15 * loads.mean()


@pytest.mark.parametrize(("persistent", "max_groups"), [(None, GRAPH_SPANS), (PERSISTENT, 128)])
def test_groups_fit_a_graph_and_leave_each_token_the_rest_of_its_keys(persistent, max_groups):
    rng, shapes = np.random.default_rng(0), GraphShapes(512, 8192, WIDE)
    tiles = TilesInput(SINGLE, SPAN, 512, PrefixSharing(256, max_groups), persistent)
    span = persistent or SPAN
    for _ in range(100):
        counts = rng.integers(2, 2 + 2 ** rng.integers(1, 8), rng.integers(1, max_groups + 1))
        counts = counts[counts.cumsum() < 512]
        prefixes = Prefixes(counts.cumsum() - counts, counts, 64 * rng.integers(4, 300, len(counts)))
        starts = np.append(prefixes.lengths.repeat(counts), 0) + rng.integers(0, 3000, counts.sum() + 1)
        tokens = np.arange(len(starts))
        spans = Spans(tokens, starts, np.ones_like(tokens), tokens)
        singles, groups = (table[table[:, 4] == 0].tolist() for table in cut_both(spans, prefixes, SINGLE, span))
        read = {offset + index: shared for _, _, count, offset, _, _, shared in groups for index in range(count)}
        assert len(read) == counts.sum()
        assert {tile[3]: tile[6] for tile in singles} == read | {len(starts) - 1: 0}
        assert all(0 <= length - read[token] < 128 for token, length in enumerate(prefixes.lengths.repeat(counts)))

        step = HostStep(StepShape(len(tokens), len(tokens), False), spans, spans, NOTHING, NOTHING, prefixes=prefixes)
        graph = shapes.fit(step.shape)
        staged = tiles.stage(step, graph)
        assert staged.key == tiles.idle(graph)[0].key
        assert all(section.values.size <= section.size for section in staged.sections)
        assert staged.details[1][0] == (span if graph.num_tokens > 64 else SPAN)


def host_step(spans):
    decodes_only = (spans.counts == 1).all()
    shape = StepShape(spans.counts.sum(), 0 if decodes_only else len(spans.rows), decodes_only)
    return HostStep(shape, spans, spans, NOTHING, NOTHING)


def fit(shapes, tokens, outputs):
    shape = shapes.fit(StepShape(tokens, outputs, decodes_only=False))
    return shape and shape.num_tokens


def test_every_decode_step_fits_a_graph():
    rng, shapes, tiles = np.random.default_rng(0), GraphShapes(256, 256, WIDE), TilesInput(SINGLE, SPAN, 256)
    for _ in range(300):
        step = host_step(random_spans(rng, 1))
        graph = shapes.fit(step.shape)
        assert step.shape.num_tokens <= graph.num_tokens < step.shape.num_tokens + 8
        staged, [idle] = tiles.stage(step, graph), tiles.idle(graph)
        assert staged.key == idle.key
        assert all(
            own.values.size <= own.size == room.size for own, room in zip(staged.sections, idle.sections, strict=True)
        )


@pytest.mark.parametrize(("num_spans", "fits"), [(10, True), (50, False)])
def test_a_step_with_too_many_spans_has_a_key_of_no_graph(num_spans, fits):
    counts, tiles = np.full(num_spans, 2), TilesInput(SINGLE, SPAN, 1024)
    step = host_step(Spans(np.arange(num_spans), counts * 0, counts, counts.cumsum() - counts))
    graph = StepShape(128, 128, decodes_only=False)
    assert (tiles.stage(step, graph).key == tiles.idle(graph)[0].key) == fits


def test_steps_too_large_for_a_graph_get_none():
    shapes = GraphShapes(max_rows=1024, max_tokens=100, hidden_size=WIDE)
    assert fit(shapes, 100, 1) == 128
    assert shapes.fit(StepShape(513, 0, decodes_only=True)) is None


def test_a_large_graph_takes_only_steps_with_a_few_outputs():
    shapes = GraphShapes(max_rows=256, max_tokens=8192, hidden_size=WIDE)
    assert (fit(shapes, 2000, 200), fit(shapes, 8150, 200)) == (2048, 8192)
    for tokens, outputs in [(2000, 0), (2000, 2000), (2049, 200), (4096, 200), (8192, 1)]:
        assert fit(shapes, tokens, outputs) is None


@pytest.mark.parametrize("max_tokens", [4096, 8192])
def test_a_narrow_model_has_graphs_for_a_prefill_workers_steps(max_tokens):
    shapes = GraphShapes(max_rows=256, max_tokens=max_tokens, hidden_size=NARROW)
    assert [fit(shapes, tokens, 0) for tokens in (960, 2048, 3000, 4096, 8192)] == [1024, 2048, None, 4096, None]
