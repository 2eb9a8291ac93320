"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

from kvrelay.shared.kernels.batch import Activation
from kvrelay.shared.kernels.routing import SwigluClamp
from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count, number
from kvrelay.shared.models.families.common import read_attention, read_model, read_windows
from kvrelay.shared.models.layers.expert_layouts import StackedExperts
from kvrelay.shared.models.layers.experts import ExpertsConfig

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "swiglu_alpha": 1.702,
}
_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_LAYOUT = StackedExperts(
    "mlp.router", "mlp.experts.gate_up_proj", "mlp.experts.down_proj", is_interleaved=True, is_transposed=True
)


def describe(settings: ConfigValues) -> ModelConfig:
    if not settings.get("rope_parameters") and not settings.get("rope_scaling"):
        settings = {**settings, "rope_scaling": _DEFAULT_ROPE}
    experts = ExpertsConfig(
        num_experts=count(settings, "num_experts", count(settings, "num_local_experts")),
        top_k=count(settings, "num_experts_per_tok"),
        inner_size=count(settings, "intermediate_size"),
        activation=Activation.SILU,
        clamp=SwigluClamp(limit=number(settings, "swiglu_limit"), alpha=number(settings, "swiglu_alpha")),
        renormalize=True,  # gpt-oss takes a softmax over the chosen experts, which comes to the same.
        logit_bias=True,
        bias=True,
        layouts=(_LAYOUT,),
    )
    windows = read_windows(settings, slides=lambda layer: layer % 2 == 0)
    layers = [LayerConfig(read_attention(settings, window, sinks=True), experts) for window in windows]
    return read_model(settings, layers, overflows_float16=True)
