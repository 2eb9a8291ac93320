"""The gated delta rule, with the convolution before it and the gated norm after it.

A value head's q, k and v are the SiLU of a causal convolution of their inputs, with q and k scaled to unit length:

    S = exp(g) S;  S += k ⊗ β (v − kᵀS);  output = norm(qᵀS / √key_dim) × SiLU(z)

where β = sigmoid(b) and g = decay_rate × softplus(a + dt_bias).
"""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.shared.kernels.batch import NO_STATE, DeltaArgs, LayerState
from kvrelay.shared.kernels.state_steps import StateSteps

L2_EPS = 1e-6


def gated_delta(
    qkvz: Tensor, ba: Tensor, steps: StateSteps, args: DeltaArgs, state: LayerState, dtype: torch.dtype
) -> Tensor:
    qkvz, ba = qkvz.float().sum(0).to(dtype).float(), ba.float().sum(0).to(dtype).float()
    q_at, k_at, v_at, z_at, b_at, a_at = args.columns.long().T
    keys, values = (torch.arange(size, device=qkvz.device) for size in (args.key_dim, args.value_dim))
    inputs = qkvz[:, torch.cat([q_at[:, None] + keys, k_at[:, None] + keys, v_at[:, None] + values], dim=1)]
    beta = ba[:, b_at].sigmoid()
    log_decay = args.decay_rate * functional.softplus(ba[:, a_at] + args.dt_bias)

    mixed = qkvz.new_zeros(len(qkvz), len(args.columns), args.value_dim)
    for source, chunks in _walks(steps):
        matrix, history = _read(state, source, args)
        for first, count, target in chunks:
            tokens = slice(first, first + count)
            convolved, history = _convolve(inputs[tokens].transpose(0, 1), history, args.conv)
            q, k, v = convolved.split([args.key_dim, args.key_dim, args.value_dim], dim=-1)
            output, matrix = _chunk(_unit(q), _unit(k), v, beta[tokens].T, log_decay[tokens].T, matrix)
            mixed[tokens] = output.transpose(0, 1) * args.key_dim**-0.5
            if target != NO_STATE:
                state.cells[state.locate(target)] = torch.cat([matrix.flatten(1), history.flatten(1)], dim=1)

    normed = mixed * torch.rsqrt(mixed.square().mean(-1, keepdim=True) + args.norm_eps) * args.norm
    return (normed * functional.silu(qkvz[:, z_at[:, None] + values])).flatten(1).to(dtype)


def _walks(steps: StateSteps) -> list[tuple[int, list[list[int]]]]:
    """Each span's source, and the first token, number of tokens and target of each of its chunks."""
    chunks = steps.chunks[:, :3].tolist()
    walks = [(source, [[token, 1, target]]) for token, source, target, _ in steps.singles.tolist() if token >= 0]
    return walks + [(source, chunks[at : at + count]) for at, count, source, _ in steps.spans.tolist() if at >= 0]


def _read(state: LayerState, source: int, args: DeltaArgs) -> tuple[Tensor, Tensor]:
    """The matrices, [heads, key size, value size], and the last inputs, [heads, taps - 1, channels]."""
    num_heads, num_taps, num_channels = args.conv.shape
    if source == NO_STATE:
        cells = state.cells.new_zeros(num_heads, state.cells.shape[-1])
    else:
        cells = state.cells[state.locate(source)]
    matrix, history = cells.tensor_split([args.key_dim * args.value_dim], dim=1)
    return matrix.unflatten(1, (args.key_dim, args.value_dim)), history.unflatten(1, (num_taps - 1, num_channels))


def _convolve(inputs: Tensor, history: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Takes [heads, tokens, channels]. Returns the activated result, and the inputs that later tokens will see."""
    count, padded = inputs.shape[1], torch.cat([history, inputs], dim=1)
    taps = [padded[:, tap : tap + count] * weights[:, tap, None] for tap in range(weights.shape[1])]
    return functional.silu(torch.stack(taps).sum(0)), padded[:, count:]


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)


def _chunk(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The recurrence over a chunk, all tokens at once. Tensors are [heads, tokens, …]. Returns qᵀS and the last S.

    Token i adds k[i] ⊗ u[i] to S, and u[i] depends linearly on the earlier u. So one triangular solve gives them all.
    """
    total = log_decay.cumsum(-1)[..., None]
    between = (total - total.mT).tril().exp().tril()  # How much is left at token i of what token j added.
    u = beta[..., None] * (v - total.exp() * (k @ matrix))
    if q.shape[1] > 1:
        u = torch.linalg.solve_triangular(beta[..., None] * between * (k @ k.mT), u, upper=False, unitriangular=True)
    output = total.exp() * (q @ matrix) + (between * (q @ k.mT)) @ u
    return output, torch.baddbmm(total[:, -1:].exp() * matrix, (k * between[:, -1, :, None]).mT, u)
