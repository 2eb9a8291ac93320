from dataclasses import replace

import pytest
import torch

from kvrelay.shared.engine.sampling.sampler import memory_bytes
from kvrelay.shared.request import SamplingParams
from tests.support.sampling import Seq, bigram_model, bound_sampler, check_against_twin, generate, kernel_case

pytestmark = pytest.mark.gpu

VOCAB = 151_936
EVERYTHING = SamplingParams(
    max_tokens=40,
    temperature=0.8,
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    frequency_penalty=0.3,
    repetition_penalty=1.2,
    logit_bias={3: 2.0},
    min_tokens=20,
    stop_token_ids=frozenset({3}),
    logprobs=5,
)


@pytest.mark.parametrize(("vocab", "dtype"), [(VOCAB, torch.bfloat16), (533, torch.float32)])
def test_kernels_match_the_twin(vocab, dtype):
    from kvrelay.shared.kernels.triton import sampling as triton_sampling

    check_against_twin(triton_sampling.sample_tokens, *kernel_case(vocab, dtype, 150), device="cuda")


def test_a_sequence_with_drafts_gets_the_cpus_output():
    model = bigram_model(533)
    output, logprobs, steps = generate(model, Seq(EVERYTHING))
    on_gpu = generate(model.cuda(), Seq(EVERYTHING), lambda seq: [*output[len(seq.token_ids) - 3 :][:2], 9])
    assert on_gpu[0] == output
    assert [each.logprob for each in on_gpu[1]] == pytest.approx([each.logprob for each in logprobs], abs=1e-4)
    assert on_gpu[2] < steps


def test_sampling_neither_compiles_nor_syncs_and_keeps_to_its_memory(monkeypatch):
    import triton

    seqs = [Seq(replace(EVERYTHING, seed=i) if i % 2 else SamplingParams(temperature=0.6)) for i in range(257)]
    sampler, last_tokens = bound_sampler(seqs, VOCAB, "cuda")
    sampler.warm_up(torch.bfloat16)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: pytest.fail(f"compiles {call['repr']}"))
    logits = torch.randn(len(seqs), VOCAB, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for count in (1, 2, 16, 129, 257):
        torch.cuda.set_sync_debug_mode("error")
        try:
            pending = sampler.sample(logits[:count], seqs[:count])
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert [sample.token_ids[0] for sample in pending.result()] == last_tokens[:count].tolist()
    assert torch.cuda.max_memory_allocated() - before <= memory_bytes(VOCAB, len(seqs))
