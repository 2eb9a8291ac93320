import numpy as np
import pytest
import torch

from kvrelay.shared.kernels import sampling
from tests.support.sampling import check_against_twin, kernel_case


def test_the_tail_of_a_large_vocabulary_gets_its_share():
    # One token has half the mass; 150,000 share the rest, and win only with noise near 12.
    vocab, count = 150_001, 500
    logits = np.zeros(vocab, np.float32)
    logits[0] = np.log(vocab - 1)
    ids = np.arange(vocab, dtype=np.uint32)
    keys = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64).tolist()
    winners = np.array([(logits + sampling.gumbel_noise(key, ids)).argmax() for key in keys])
    tail = winners[winners > 0]
    assert abs(len(tail) - count / 2) < 4 * np.sqrt(count / 4)
    assert len(set(tail)) >= len(tail) - 3
    assert np.histogram(tail, bins=4, range=(0, vocab))[0].min() > len(tail) / 7


def test_noise_is_bounded_even_where_the_hash_is_extreme():
    zero = np.zeros(1, np.uint32)
    all_ones = -pow(sampling.HASH_MULTIPLIERS[2], -1, 2**32) % 2**32
    all_ones ^= (all_ones >> 15) ^ (all_ones >> 30)
    highest, lowest = sampling.gumbel_noise(0, zero)[0], sampling.gumbel_noise(all_ones << 32, zero)[0]
    assert highest > 22 and lowest < -2.8
    assert highest - lowest < sampling.NOISE_RANGE


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes masked lanes too
@pytest.mark.parametrize(("vocab", "dtype"), [(1100, torch.bfloat16), (77, torch.float32)])
def test_kernels_match_the_twin(vocab, dtype, monkeypatch):
    if not pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("Triton's interpreter is off")
    from kvrelay.shared.kernels import sampling_triton

    for name, size in {"BLOCK": 512, "FILTER_LANES": 512, "SCRATCH_ROWS": 16}.items():
        monkeypatch.setattr(sampling_triton, name, size)
    check_against_twin(sampling_triton.draw_tokens, *kernel_case(vocab, dtype, 24))
