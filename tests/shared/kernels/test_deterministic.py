"""The deterministic Triton kernels in Triton's interpreter, and the cutting of their tiles."""

import random

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from kvrelay.shared.kernels.deterministic.cuda import kernels, tiles
from kvrelay.shared.kernels.spans import Spans
from kvrelay.shared.kernels.step_input import NOTHING, HostStep, StepShape
from tests.support import deterministic_kernels as checks
from tests.support.experts import ODD, Layer
from tests.support.models import reference_logprobs, tiny_model
from tests.support.steps import Stepper, load, random_tokens


def test_matmuls_match_the_reference(interpreted):
    checks.check_matmuls("cpu", torch.float16, token_counts=(1, 130), outputs=144, inputs=72)


@pytest.mark.parametrize(
    "options", [{}, {"window": 150, "sinks": True, "score_cap": 2.0, "page_size": 16}], ids=["plain", "window"]
)
def test_attention_is_right_and_the_same_however_it_is_cut(interpreted, monkeypatch, options):
    # With so few and such short splits, the keys go round them in a short sequence.
    monkeypatch.setattr(tiles, "RUN_KEYS", 64)
    monkeypatch.setattr(tiles, "NUM_SPLITS", 4)
    checks.check_attention("cpu", torch.float16, length=330, num_tokens=20, kv_heads=1, **options)


def test_experts_match_the_reference_also_for_one_token(interpreted):
    layer = Layer("cpu", torch.float16, ODD)
    inputs = layer.inputs(1)
    layer.assert_matches_reference(layer.run(kernels, *inputs), *inputs)


def test_warming_up_covers_more_rows_of_logits_than_there_are_sequences(interpreted, monkeypatch):
    decoder, warmed = load(tiny_model(), dtype=torch.float16, kernels=kernels), set()
    monkeypatch.setattr(decoder, "forward", lambda batch: torch.empty(len(batch.rows), 0))
    monkeypatch.setattr(decoder, "logits", lambda hidden: warmed.add(len(hidden)))
    Stepper(decoder, max_rows=3).forward.warm_up(graphs=False)
    assert warmed == {1, 2, 3, 4, 8, 16, 32, 64, 128, 256}


def test_whole_steps_are_close_to_transformers(interpreted):
    folder, [tokens] = tiny_model(num_attention_heads=2, num_key_value_heads=1), random_tokens([6])
    stepper = Stepper(load(folder, dtype=torch.float16, kernels=kernels))
    found = [stepper.step([span]) for span in ((0, tokens[:2], 0), (0, tokens[2:5], 2), (0, tokens[5:], 1))]
    torch.testing.assert_close(torch.cat(found), reference_logprobs(folder, tokens)[3:], atol=0.05, rtol=0)


@pytest.mark.parametrize("seed", range(30))
def test_tiles_cover_every_token_once_and_fit_their_graph(seed):
    rng, max_rows = random.Random(seed), 40
    shape = tiles.TileShape(16, 64, 64, rng.choice([4, 33, 500]), 4, 3, tma=False, window=rng.choice([0, 700]))
    counts = np.array([rng.choice([1, 1, 17, 300]) for _ in range(rng.randint(1, max_rows))])
    starts = np.array([rng.choice([0, 500, 5000, 90_000]) for _ in counts])
    spans = Spans(np.arange(len(counts)), starts, counts, counts.cumsum() - counts)
    graph = StepShape(int(counts.sum()), len(counts), decodes_only=False)
    tiles_input = tiles.TilesInput(shape, max_rows)
    staged = tiles_input.stage(HostStep(graph, spans, spans, NOTHING, NOTHING), graph)
    [(table, size, _)], [num_split] = staged.sections, staged.details
    assert table.size <= size <= tiles_input.reserve(graph.num_tokens)
    assert (table[num_split:, -1] == 1).all()
    tokens = []
    for index, (row, start, count, offset, program, num_programs) in enumerate(table):
        assert start - starts[row] == offset - spans.offsets[row]
        assert table[index - program + num_programs - 1, 3:5].tolist() == [offset, num_programs - 1]
        if not program:
            tokens += range(offset, offset + count)
    assert sorted(tokens) == list(range(graph.num_tokens))
