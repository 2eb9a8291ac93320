import numpy as np

from kvrelay.shared.packed_logprobs import PackedLogprobs
from kvrelay.shared.request import Output, TokenLogprob, TokenSources
from kvrelay.shared.rpc.outputs import OutputReader, outputs_to_wire


def test_long_prompt_logprobs_travel_in_small_pieces_and_arrive_with_their_output():
    rng, shape = np.random.default_rng(0), (131_071, 21)
    scores = PackedLogprobs(rng.integers(150_000, size=shape, dtype=np.int32), -rng.random(shape, np.float32))
    first = Output([7], prompt_logprobs=scores, sources=TokenSources(computed=131_072))
    messages = list(outputs_to_wire([(1, Output([5])), (2, first), (2, Output([8]))]))
    assert max(message.ByteSize() for message in messages) < 1 << 20
    reader = OutputReader()
    outputs = [pair for message in messages for pair in reader.read(message)]
    assert [(handle, output.token_ids) for handle, output in outputs] == [(1, [5]), (2, [7]), (2, [8])]
    assert outputs[0][1].prompt_logprobs is outputs[2][1].prompt_logprobs is None
    arrived = outputs[1][1].prompt_logprobs
    assert np.array_equal(arrived.token_ids, scores.token_ids) and np.array_equal(arrived.logprobs, scores.logprobs)


def test_packed_logprobs_read_as_a_list_would():
    token_ids = np.arange(1200, dtype=np.int32).reshape(600, 2)
    scores = PackedLogprobs(token_ids, -token_ids.astype(np.float32))
    expected = [TokenLogprob(first, -first, [(first + 1, -first - 1)]) for first in range(0, 1200, 2)]
    assert list(scores) == expected
    assert (len(scores), scores[-1], list(scores[250:260])) == (600, expected[-1], expected[250:260])
