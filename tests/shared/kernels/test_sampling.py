import numpy as np
import pytest
import torch

from kvrelay.shared.kernels.reference import sampling
from tests.support.sampling import check_against_twin, kernel_case


def test_the_tail_of_a_large_vocabulary_gets_its_share():
    # One token has half the mass; 150,000 share the rest, and win only with noise near 12.
    vocab, count = 150_001, 500
    logits = np.zeros(vocab, np.float32)
    logits[0] = np.log(vocab - 1)
    ids = np.arange(vocab, dtype=np.uint32)
    keys = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64).tolist()
    winners = np.array([(logits + sampling.gumbel_noise(sampling.random_bits(key, ids))).argmax() for key in keys])
    tail = winners[winners > 0]
    assert abs(len(tail) - count / 2) < 4 * np.sqrt(count / 4)
    assert len(set(tail)) >= len(tail) - 3
    assert np.histogram(tail, bins=4, range=(0, vocab))[0].min() > len(tail) / 7


def test_noise_is_finite_for_any_bits():
    noise = sampling.gumbel_noise(np.array([0, 2**26, 2**32 - 1], np.uint32))
    assert noise.tolist() == pytest.approx([22.87, 4.15, -2.81], abs=0.01)


def test_the_twin_skips_no_token_that_could_win():
    logits = np.zeros(20_000, np.float32)
    logits[0] = 8
    records = np.zeros(100, sampling.SAMPLING_RECORD)
    records["key"] = np.random.default_rng(0).integers(2**64, size=len(records), dtype=np.uint64)
    records["temperature"] = records["top_p"] = records["repetition_penalty"] = 1
    ids = np.arange(len(logits), dtype=np.uint32)
    noise = np.stack([sampling.gumbel_noise(sampling.random_bits(key, ids)) for key in records["key"].tolist()])
    tokens = sampling.sample_tokens(
        torch.from_numpy(logits).expand(len(records), -1), records, {}, torch.empty(0), torch.empty(0)
    )
    assert tokens.tolist() == (logits + noise).argmax(1).tolist()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes masked lanes too
@pytest.mark.parametrize(("vocab", "dtype"), [(1100, torch.bfloat16), (77, torch.float32)])
def test_kernels_match_the_twin(vocab, dtype, monkeypatch, interpreted):
    from kvrelay.shared.kernels.triton import sampling as triton_sampling

    for name, size in {"BLOCK": 512, "FILTER_LANES": 512, "SCRATCH_ROWS": 16}.items():
        monkeypatch.setattr(triton_sampling, name, size)
    check_against_twin(triton_sampling.sample_tokens, *kernel_case(vocab, dtype, 24))
