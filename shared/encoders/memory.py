"""How much of a GPU an encoder takes, estimated without torch, so that a launcher can leave it that much."""

from pathlib import Path

from kvrelay.shared.encoders.description import describe
from kvrelay.shared.models.config_values import ConfigValues, settings_of
from kvrelay.shared.models.files import read_json

CUDA_BATCH_TOKENS = 8192  # The default of --max-batch-tokens.
_CONTEXT_BYTES = 1 << 30  # CUDA's context, the loaded kernels and cuBLAS's workspace.
# transformers has no fused attention for these, so all heads' scores exist at once, in several copies.
_UNFUSED_ATTENTION = {"deberta", "deberta-v2", "megatron-bert", "mpnet", "mt5", "rembert", "roformer", "t5", "umt5"}
_COPIES = 4  # Of the largest activation: the operands of one step, and what the allocator cannot reuse.


def device_bytes(folder: Path, bytes_per_value: int = 2) -> int:
    """For the weights, the largest batch and CUDA itself. It needs only the model's JSON files, and errs high."""
    description, config = describe(folder), read_json(folder / "config.json")
    assert description.context_tokens
    hidden, length = description.hidden_size, description.context_tokens
    with settings_of(folder / "config.json"):
        inner = _first(config, ("intermediate_size", "hidden_dim", "d_ff", "n_inner"), default=4 * hidden)
        num_layers = _first(config, ("num_hidden_layers", "n_layers", "num_layers", "n_layer"), default=12)
        num_heads = _first(config, ("num_attention_heads", "n_heads", "num_heads", "n_head"), default=12)
    # Every MLP counts as gated, with three matrices.
    num_weights = (description.vocab_size + length) * hidden + num_layers * hidden * (4 * hidden + 3 * inner)
    scores = length * (num_heads if config.get("model_type") in _UNFUSED_ATTENTION else 1)
    activations = max(CUDA_BATCH_TOKENS, length) * _COPIES * (inner + 2 * hidden + scores)
    return (num_weights + activations) * bytes_per_value + _CONTEXT_BYTES


def _first(config: ConfigValues, names: tuple[str, ...], default: int) -> int:
    return int(next((config[name] for name in names if config.get(name)), default))
