"""The quantized matmuls: the reference, and Triton's in the interpreter."""

import pytest
import torch

from kvrelay.shared.kernels.packed import Fp8Matrix
from kvrelay.shared.kernels.reference import quantized as reference
from tests.support.quantized_kernels import Case, check_fp8, check_int4

FP8_CASES = [
    (Case(1, 128, 1024, biased=True), {}),
    (Case(19, 200, 200, gated=True, biased=True), {"static": True}),
    (Case(3, 256, 512, group=128, gated=True), {"scale_rows": 128}),
    (Case(3, 72, 192, group=64), {}),
    (Case(5, 64, 200, group=128, biased=True), {"rounds": False}),
    (Case(140, 64, 256, gated=True), {"rounds": False}),
    (Case(520, 272, 256, gated=True, biased=True), {}),
    (Case(520, 144, 200, biased=True), {}),
    (Case(520, 256, 256, group=128, gated=True, biased=True), {"scale_rows": 128}),
    (Case(2, 64, 48, group=16), {}),
    (Case(300, 128, 200, group=128), {"rounds": False, "scale_rows": 128}),
    (Case(300, 40, 72, gated=True), {"rounds": False}),
]
INT4_CASES = [
    (Case(1, 128, 1024, group=128, biased=True), {}),
    (Case(19, 200, 160, group=32, gated=True, biased=True), {}),
    (Case(140, 72, 200), {}),
    (Case(3, 64, 512, group=256, gated=True), {}),
    (Case(3, 64, 288, group=96), {}),
    (Case(3, 72, 96, group=32, gated=True), {"shuffled": True}),
    (Case(3, 72, 48, group=16), {}),
    (Case(1100, 40, 256, group=128, biased=True), {}),
]


@pytest.fixture
def triton_kernels(request):
    if torch.cuda.is_available():
        pytest.skip("tests/gpu checks the compiled kernels, and a process cannot have both kinds")
    request.getfixturevalue("interpreted")
    from kvrelay.shared.kernels.triton import kernels

    return kernels


@pytest.mark.parametrize(("case", "options"), FP8_CASES, ids=str)
def test_fp8(triton_kernels, case, options):
    check_fp8(reference, "cpu", torch.float32, case, **options)
    check_fp8(triton_kernels, "cpu", torch.float16, case, **options)


@pytest.mark.parametrize(("case", "options"), INT4_CASES, ids=str)
def test_int4(triton_kernels, case, options):
    check_int4(reference, "cpu", torch.float32, case, **options)
    check_int4(triton_kernels, "cpu", torch.float16, case, **options)


def test_int4_as_older_cards_order_its_inputs(triton_kernels, monkeypatch):
    from kvrelay.shared.kernels.triton import int4

    traits = int4.gpu_traits(torch.device("cpu"))._replace(hopper=False, shared_bytes=99 << 10)
    monkeypatch.setattr(int4, "gpu_traits", lambda device: traits)
    check_int4(triton_kernels, "cpu", torch.float16, Case(70, 64, 256, group=64))


def test_no_tuned_tiling_loses_a_stage_on_an_h100(triton_kernels):
    from kvrelay.shared.kernels.triton import fp8, int4

    gpu = int4.gpu_traits(torch.device("cpu"))._replace(num_sms=132)
    for gated, rows in enumerate((4096, 28672)):
        for tokens, tuned in int4._TILINGS.items():
            assert int4._tiling(tokens, rows, 4096, gated, gpu).stages == tuned[gated].stages
        for tokens, tuned in fp8._TILINGS.items():
            assert fp8._tiling(tokens, rows, 4096, gated, 0, 1, gpu).stages == tuned[gated].stages


def test_every_fp8_number_is_read_as_torch_reads_it():
    bits = torch.tensor([[code for code in range(256) if code & 0x7F != 0x7F]], dtype=torch.uint8)
    matrix = Fp8Matrix(bits, torch.ones(1, 1), bits.numel(), 1, rounds_inputs=False, input_scale=None)
    assert torch.equal(reference.dequantize_fp8(matrix, bits.numel()), bits.view(torch.float8_e4m3fn).float())
