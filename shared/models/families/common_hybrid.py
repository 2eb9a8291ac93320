"""What Qwen3-Next and Qwen3.5 share: delta nets in most layers, gated attention in the others, and norms around 1."""

from collections.abc import Sequence

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count, switch
from kvrelay.shared.models.families.common import read_activation, read_attention, read_layer_types, read_model
from kvrelay.shared.models.layers.attention_variants import GatedAttentionConfig
from kvrelay.shared.models.layers.block import FeedForwardConfig, MixerConfig
from kvrelay.shared.models.layers.delta_net import DeltaNetConfig
from kvrelay.shared.models.tensor_names import TensorNames

HYBRID_DEFAULTS = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_NAMES = TensorNames(ignored=(r"^mtp\.",))


def read_hybrid(
    settings: ConfigValues, feed_forwards: Sequence[FeedForwardConfig], *, is_interleaved: bool = False
) -> ModelConfig:
    """There is one of `feed_forwards` for each layer. For `is_interleaved`, see DeltaNetConfig."""
    if not switch(settings, "attn_output_gate", True):
        raise StartupError("models of this type without attn_output_gate are not supported")
    if read_activation(settings) is not Activation.SILU:
        raise StartupError("delta nets whose activation is not silu are not supported")
    mixers: dict[str, MixerConfig] = {
        "full_attention": read_attention(settings, 0, GatedAttentionConfig, partial_rope=True, qk_norm=True),
        "linear_attention": DeltaNetConfig(
            num_key_heads=count(settings, "linear_num_key_heads"),
            num_value_heads=count(settings, "linear_num_value_heads"),
            key_dim=count(settings, "linear_key_head_dim"),
            value_dim=count(settings, "linear_value_head_dim"),
            conv_taps=count(settings, "linear_conv_kernel_dim"),
            is_interleaved=is_interleaved,
        ),
    }
    interval = count(settings, "full_attention_interval")

    def usual_type(layer: int) -> str:
        return "full_attention" if (layer + 1) % interval == 0 else "linear_attention"

    kinds = read_layer_types(settings, usual_type, supported=mixers)
    layers = [LayerConfig(mixers[kind], block) for kind, block in zip(kinds, feed_forwards, strict=True)]
    return read_model(settings, layers, norm_offset=1.0, tensor_names=_NAMES)
