"""The fused gate and up projection against float64, for the interpreter and for a GPU."""

import torch

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.reference import decoder as reference


def check_gated_matmul(device, dtype, tokens, outputs, inputs, activation=Activation.SILU):
    from kvrelay.shared.kernels.triton.gated_matmul import gated_matmul

    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(tokens, inputs, generator=generator, device=device).to(dtype)
    weight = (torch.randn(2 * outputs, inputs, generator=generator, device=device) / inputs**0.5).to(dtype)
    expected = reference.gated_linear(x.double(), weight.double(), None, activation)
    found = gated_matmul(x, weight, activation).double()
    torch.testing.assert_close(found, expected, rtol=torch.finfo(dtype).eps, atol=1e-4)
