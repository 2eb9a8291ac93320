import pytest
import torch

from kvrelay.shared.engine.execution.sampling_graphs import MAX_SEQUENCES, SamplingGraphs
from kvrelay.shared.errors import Code
from kvrelay.shared.request import SamplingParams
from tests.support.models import tiny_model
from tests.support.sampling import Seq, bound_sampler
from tests.support.steps import load

pytestmark = pytest.mark.gpu

OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.9},
    {"temperature": 2, "top_k": 3},
    {"temperature": 2, "top_p": 0.3, "min_p": 0.1},
]


def set_up(family, dtype):
    decoder = load(tiny_model(family), "cuda", dtype)
    seqs = [Seq(SamplingParams(seed=row, **OPTIONS[row % len(OPTIONS)])) for row in range(MAX_SEQUENCES)]
    sampler, last_tokens = bound_sampler(seqs, decoder.config.vocab_size, "cuda")
    hidden = torch.randn(MAX_SEQUENCES, decoder.config.hidden_size, device="cuda", dtype=dtype)
    return decoder, seqs, sampler, last_tokens, hidden


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("granite", torch.float32)])
def test_a_graph_samples_what_the_sampler_does(family, dtype):
    decoder, seqs, sampler, last_tokens, hidden = set_up(family, dtype)
    graphs = SamplingGraphs(decoder, last_tokens)
    for count in [*range(1, MAX_SEQUENCES + 1), 3, 1]:
        some = seqs[::-1][:count]
        hidden.normal_()
        expected = sampler.sample(decoder.logits(hidden[:count]), some).result()
        token_ids = [sample.token_ids[0] for sample in expected]
        last_tokens.fill_(-7)
        pending = graphs.sample(hidden[:count], sampler.records_if_sufficient(some))
        assert pending.result() == expected
        assert pending.on_device.tolist() == token_ids
        assert last_tokens.tolist()[::-1] == token_ids + [-7] * (MAX_SEQUENCES - count)
        for seq, token_id in zip(some, token_ids, strict=True):
            seq.token_ids.append(token_id)


def test_broken_logits_fail_only_their_own_sequence():
    decoder, seqs, sampler, last_tokens, hidden = set_up("llama", torch.bfloat16)
    hidden[1] = torch.nan
    samples = SamplingGraphs(decoder, last_tokens).sample(hidden[:3], sampler.records_if_sufficient(seqs[:3])).result()
    assert [sample.error and sample.error.code for sample in samples] == [None, Code.INTERNAL, None]
