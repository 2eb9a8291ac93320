"""Reads the config.json of an EAGLE-3 head, as its authors, SpecForge or speculators write it."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from kvrelay.shared.cache.groups import CacheSpec, EveryPage, LayerCache
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.architecture import LayerConfig, ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, count, settings_of, switch
from kvrelay.shared.models.families.common import read_attention, read_mlp, read_model, read_windows
from kvrelay.shared.models.files import read_json
from kvrelay.shared.models.heads.config import HeadConfig
from kvrelay.shared.models.layers.attention import AttentionConfig
from kvrelay.shared.models.projection import Projection
from kvrelay.shared.models.quantization.spellings import read_quantization
from kvrelay.shared.models.taps import Taps
from kvrelay.shared.models.tensor_names import TensorNames

_DEFAULTS = {"model_type": "llama", "max_position_embeddings": 2048, "num_hidden_layers": 1}
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# These switches of `eagle_config` make another network, unless they have these values.
_REQUIRED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}
# Only training needs the inverse of `d2t`, and the copies of the target's last norm and output layer.
_NAMES = TensorNames(renamed=((r"^midlayer\.", "layers.0."),), ignored=(r"^t2d$", r"^verifier_"))


@dataclass(frozen=True, kw_only=True)
class HeadAttentionConfig(AttentionConfig):
    """A head's pages go with its target's pages of full attention, so a window only limits what a query sees."""

    @property
    def cache(self) -> CacheSpec:
        return LayerCache(EveryPage(), self.num_kv_heads, self.head_dim)


@dataclass(frozen=True, kw_only=True)
class DoubleWidthAttentionConfig(HeadAttentionConfig):
    """The first layer's attention, which reads a token's embedding beside the residual."""

    def projections(self, hidden_size: int) -> dict[str, Projection]:
        projections = super().projections(hidden_size)
        return projections | {"qkv": projections["qkv"]._replace(inputs=2 * hidden_size)}


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(HeadConfig):
    norms_taps_together: bool = False  # One norm over all tapped states precedes `fc`.
    norms_each_tap: bool = False  # A norm for each tapped state precedes `fc`.
    norms_residual: bool = False  # The first attention's result is added to the normed state, and not to the state.
    norms_state: bool = False  # The next draft starts from the final norm's result, and not from the residual.


def read_eagle3(folder: Path, target: ModelConfig) -> Eagle3Config:
    """Refuses what is no EAGLE-3 head, or was made for a model of other sizes than `target`."""
    path = Path(folder) / "config.json"
    with settings_of(path):
        stored = read_json(path)
        settings = {**_DEFAULTS, **stored.get("transformer_layer_config", {}), **_top_level(stored)}
        options = settings.get("eagle_config") or {}
        _check_is_eagle3(folder, settings, options)
        config = Eagle3Config(
            model=dataclasses.replace(
                read_model(settings, _read_layers(settings), tensor_names=_NAMES),
                max_position=target.max_position,  # The head's own is only the length that it was trained on.
                quantization=read_quantization(path.parent, settings),
            ),
            taps=_read_taps(settings, options, target.num_layers),
            target_hidden_size=count(settings, "target_hidden_size", count(settings, "hidden_size")),
            draft_vocab_size=count(settings, "draft_vocab_size", count(settings, "vocab_size")),
            norms_taps_together=switch(options, "norm_before_fc", switch(settings, "norm_before_fc")),
            norms_each_tap=switch(settings, "fc_norm"),
            norms_residual=switch(settings, "norm_before_residual"),
            norms_state=switch(settings, "norm_output"),
        )
    _check_fits(folder, config, target)
    return config


def _top_level(stored: ConfigValues) -> ConfigValues:
    """speculators keeps the layers' settings apart, and names itself as the `model_type` of the whole."""
    left_out = {"model_type"} if "transformer_layer_config" in stored else set()
    return {name: value for name, value in stored.items() if value is not None and name not in left_out}


def _check_is_eagle3(folder: Path, settings: ConfigValues, options: ConfigValues) -> None:
    architectures = " ".join(settings.get("architectures") or [])
    if "speculators_model_type" in settings:
        if (kind := settings["speculators_model_type"]) != "eagle3":
            raise StartupError(f"{folder} is a speculator of type {kind!r}, and not an EAGLE-3 head")
    elif "draft_vocab_size" not in settings and "eagle3" not in architectures.lower():
        raise StartupError(
            f"{folder} is not an EAGLE-3 head: its config.json has no draft_vocab_size. A whole model drafts with "
            "--speculative draft, and heads of EAGLE 1 and 2 are not supported"
        )
    for name, required in _REQUIRED.items():
        if switch(options, name, required) != required:
            raise StartupError(f"EAGLE-3 heads whose {name} is {str(not required).lower()} are not supported")
    if settings.get("kv_lora_rank"):
        raise StartupError("EAGLE-3 heads with latent attention are not supported")


def _read_layers(settings: ConfigValues) -> list[LayerConfig]:
    """Llama's layers or Qwen3's, whatever the target's are. SpecForge keeps the target's `model_type` for Llama's."""
    is_named_llama = any("Llama" in name for name in settings.get("architectures") or [])
    qk_norm = settings["model_type"] == "qwen3" and not is_named_llama
    layers = []
    for index, window in enumerate(read_windows(settings)):
        variant = DoubleWidthAttentionConfig if index == 0 else HeadAttentionConfig
        attention = read_attention(settings, window, variant, partial_rope=True, qk_norm=qk_norm)
        layers.append(LayerConfig(attention, read_mlp(settings)))
    return layers


def _read_taps(settings: ConfigValues, options: ConfigValues, num_layers: int) -> Taps:
    """Tools disagree on whether a layer's number stands for its input or for its output.

    At the top level, it is the input. In `eagle_config` it is the output, but some heads name inputs there too. Those
    are told by naming the usual depths, or the depth after the last layer.
    """
    usual = sorted([2, num_layers // 2, num_layers - 3])
    if settings.get(_LAYER_IDS):
        return Taps(tuple(_read_layer_ids(settings)))
    layers = _read_layer_ids(options) if options.get(_LAYER_IDS) else usual
    names_inputs = layers == usual or layers[-1] == num_layers
    return Taps(tuple(layers if names_inputs else (layer + 1 for layer in layers)))


def _read_layer_ids(settings: ConfigValues) -> list[int]:
    layers = settings[_LAYER_IDS]
    if not isinstance(layers, list) or any(type(layer) is not int or layer < 0 for layer in layers):
        raise ValueError(f"{_LAYER_IDS} is {layers!r}, not a list of layers' numbers")
    return sorted(layers)


def _check_fits(folder: Path, config: Eagle3Config, target: ModelConfig) -> None:
    misfit, depths = f"the EAGLE-3 head in {folder} does not fit the model", config.taps.depths
    if config.target_hidden_size != target.hidden_size:
        raise StartupError(
            f"{misfit}: it reads hidden states of size {config.target_hidden_size}, and the model's have "
            f"{target.hidden_size}"
        )
    if config.model.vocab_size != target.vocab_size:
        raise StartupError(
            f"{misfit}: it was made for a vocabulary of {config.model.vocab_size} tokens, and the model has "
            f"{target.vocab_size}"
        )
    if config.draft_vocab_size > target.vocab_size:
        raise StartupError(f"{misfit}: it drafts {config.draft_vocab_size} tokens, of only {target.vocab_size}")
    if len(set(depths)) < len(depths) or depths[0] < 0 or depths[-1] > target.num_layers:
        raise StartupError(
            f"{misfit}: it needs different hidden states after {', '.join(map(str, depths))} layers, and the model has "
            f"{target.num_layers} layers"
        )
