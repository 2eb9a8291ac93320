"""Runs a model once to see what each layer asks of attention, and refuses what the kernels do not compute."""

from typing import Any

import torch
from torch import Tensor

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import AttentionArgs
from kvrelay.shared.models.long_tail.config import LongTailConfig, refusal
from kvrelay.shared.models.long_tail.interface import INSPECTED, AttentionCall, attending_with

_NUM_TOKENS = 3
_TENSOR_OPTIONS = {"s_aux", "position_ids", "cache_position"}  # Any other tensor would be a bias, or a choice of keys.


def inspect_attention(module: Any, config: LongTailConfig) -> list[AttentionArgs]:
    """The constants of each layer's attention, with the sinks of all heads."""
    calls: list[AttentionCall] = []

    def record(call: AttentionCall) -> Tensor:
        calls.append(call)
        return call.q.new_zeros(1, call.q.shape[2], call.q.shape[1], call.v.shape[3])

    module.config._attn_implementation = INSPECTED
    try:
        with attending_with(record):
            module.base_model(
                input_ids=torch.zeros(1, _NUM_TOKENS, dtype=torch.long, device=module.device), use_cache=False
            )
    except Exception as error:  # It is transformers' code, which may fail in any way.
        reason = f"transformers cannot run it through its attention interface ({error!r})"
        raise refusal(config.model_type, reason) from error
    if len(calls) != config.num_layers:
        reason = f"its {config.num_layers} layers call transformers' attention interface {len(calls)} times"
        raise refusal(config.model_type, reason)
    return [_read_call(call, config, layer) for layer, call in enumerate(calls)]


def _read_call(call: AttentionCall, config: LongTailConfig, layer: int) -> AttentionArgs:
    def misfit(what: str) -> StartupError:
        return refusal(config.model_type, f"the attention of its layer {layer} {what}")

    found = [list(vectors.shape[1:]) for vectors in (call.q, call.k, call.v)]
    heads = config.num_heads, config.num_kv_heads, config.num_kv_heads
    if found != (implied := [[count, _NUM_TOKENS, config.head_dim] for count in heads]):
        raise misfit(f"takes Q, K and V of shapes {found}, where its config implies {implied}")
    for name, value in call.options.items():
        if isinstance(value, Tensor) and name not in _TENSOR_OPTIONS:
            raise misfit(f"takes a {name}, which the kernels do not compute")
    window = config.windows[layer]
    if not _sees_only_its_window(call.mask, window, config.max_position):
        raise misfit("has a mask that is not " + (f"a sliding window of {window} tokens" if window else "causal"))
    sinks = call.options.get("s_aux")
    return AttentionArgs(
        scale=float(call.options.get("scaling") or config.head_dim**-0.5),
        window=window,
        sinks=None if sinks is None else sinks.detach().float().flatten(),
        score_cap=float(call.options.get("softcap") or 0),
    )


def _sees_only_its_window(mask_rule: Any, window: int, context: int) -> bool:
    """Asks the rule about the whole context, which no short prompt would show."""
    if not callable(mask_rule):
        return False
    keys, queries = torch.arange(context), torch.tensor([0, context // 3, context - 1])[:, None]
    expected = (keys <= queries) & (keys > queries - (window or context))
    try:
        return torch.equal(mask_rule(torch.tensor(0), torch.tensor(0), queries, keys).cpu(), expected)
    except (IndexError, RuntimeError):  # It depends on the prompt's own tokens.
        return False
