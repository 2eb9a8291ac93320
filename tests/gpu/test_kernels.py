"""Each compiled kernel against the reference."""

import pytest
import torch

pytest.importorskip("triton")

from tests.support import kernels
from tests.support.copies import check_pages_of_several_slabs, check_snapshots

pytestmark = pytest.mark.gpu
all_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@all_dtypes
def test_elementwise(dtype):
    kernels.check_embed_and_rotations("cuda", dtype)
    for parts, normed in [(0, False), (1, False), (4, True)]:
        kernels.check_add_norm("cuda", dtype, parts, normed)
    kernels.check_rotate_and_store("cuda", dtype, dtype, 80, True)
    kernels.check_rotate_and_store("cuda", dtype, kernels.FP8, 128, False)
    kernels.check_rotate_and_store("cuda", dtype, dtype, 256, True, pairs=32, gated=True)


@pytest.mark.parametrize("tokens", [1, 17, 64, 100, 129, 200, 257])
def test_projections(tokens):
    for outputs, inputs in [(6144, 4096), (4096, 14336), (28672, 4096), (1024, 3072), (6144, 1024), (960, 576)]:
        kernels.check_projections("cuda", torch.bfloat16, tokens, outputs, inputs, "silu", False)
    kernels.check_projections("cuda", torch.float16, tokens, 4608, 3584, "gelu_tanh", True)


@pytest.mark.parametrize("case", kernels.ATTENTION_CASES)
def test_attention(case):
    options = {"head_dim": 128, **kernels.ATTENTION_CASES[case]}
    kernels.check_attention("cuda", torch.bfloat16, [*kernels.RAGGED, (1000, 1500)], **options)
    num_split = kernels.check_attention("cuda", torch.bfloat16, [(9000, 1), (5, 1), (8192, 64)], **options)
    assert max(num_split) == 0 if 0 < options.get("window", 0) <= 128 else min(num_split) > 1


@pytest.mark.parametrize("case", kernels.SHARING_CASES)
def test_attention_with_shared_prefixes(case):
    options = {"head_dim": 128, **kernels.ATTENTION_CASES[case]}
    kernels.check_attention("cuda", torch.bfloat16, kernels.GROUPED, groups=kernels.GROUPS, **options)
    spans = [(4096 + index, 1) for index in range(70)] + [(256, 1)] * 80 + [(900, 700)]
    groups = [(0, 70, 4096), *((first, 2, 256) for first in range(70, 150, 2))]
    kernels.check_attention("cuda", torch.bfloat16, spans, groups=groups, **options)


@all_dtypes
def test_attention_dtypes(dtype):
    kernels.check_attention("cuda", dtype, [*kernels.RAGGED, (3000, 1), (3000, 9)], head_dim=64, group=3)


def test_pages_beyond_32_bit_offsets():
    kernels.check_attention("cuda", torch.bfloat16, kernels.RAGGED, head_dim=128, spare_pages=2**31 // 2**16 + 1)
    kernels.check_rotate_and_store("cuda", torch.bfloat16, torch.bfloat16, 128, False, spare_pages=2**31 // 24576 + 1)


def test_the_pinned_ring_keeps_what_the_device_has_yet_to_read():
    from kvrelay.shared.kernels import pinned_copy

    ring, targets = pinned_copy.Ring(half_words=64), []
    torch.cuda._sleep(200_000_000)
    for number, size in enumerate([30] * 10 + [200] + [30] * 10):
        targets.append(torch.empty(size, dtype=torch.int32, device="cuda"))
        pinned_copy.send(ring.take(size).fill_(number), targets[-1])
    assert [set(target.tolist()) for target in targets] == [{number} for number in range(21)]


def test_pages_of_several_slabs():
    check_pages_of_several_slabs("cuda")
    check_snapshots("cuda")
