"""Reads config.json, in any of its spellings, and has its family describe the model.

transformers is used only where there is no family: importing it takes seconds, and what it returns changes between its
releases, whereas page keys must not.
"""

import dataclasses
from pathlib import Path

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config_values import Settings, settings_of
from kvrelay.shared.models.long_tail import config as long_tail
from kvrelay.shared.models.quantization.formats import LoadQuantization
from kvrelay.shared.models.quantization.spellings import read_quantization, with_fp8_at_load
from kvrelay.shared.models.registry import FAMILIES, TEXT_MODELS, find_family
from kvrelay.shared.models.source import read_json


def load_config(folder: Path, quantize: LoadQuantization | None = None) -> ModelConfig:
    """`quantize` is the setting --quantization."""
    path = Path(folder) / "config.json"
    if not path.is_file():
        if path.with_name("adapter_config.json").is_file():
            raise StartupError(f"{folder} is an adapter: give its base model as --model, and it as --lora NAME=PATH")
        raise StartupError(f"{folder} is not a model folder: it has no config.json")
    with settings_of(path):
        settings = _text_settings(read_json(path))
        _check_is_causal(settings)
        _check_is_no_classifier(settings)
        if settings.get("model_type") not in FAMILIES:
            return _describe_long_tail(path.parent, settings, quantize)
        if settings.get("attn_logit_softcapping"):
            raise StartupError(f"attn_logit_softcapping is not supported for model type {settings['model_type']!r}")
        family = find_family(settings["model_type"])
        quantization = read_quantization(path.parent, settings)
        if quantize == LoadQuantization.FP8:
            quantization = with_fp8_at_load(quantization)
        return dataclasses.replace(family.describe({**family.DEFAULTS, **settings}), quantization=quantization)


def _describe_long_tail(folder: Path, settings: Settings, quantize: LoadQuantization | None) -> ModelConfig:
    config = long_tail.describe(settings, quantize)
    # `describe` has refused a quantization_config, but older tools describe their work elsewhere.
    if formats := read_quantization(folder, settings).formats:
        raise long_tail.refusal(config.model_type, f"it has quantized weights ({formats[0]}), and no family of its own")
    return config


def _text_settings(settings: Settings) -> Settings:
    """The text model's settings, if the checkpoint also has a vision tower. The output layer belongs to the whole."""
    if settings.get("model_type") not in TEXT_MODELS:
        return settings
    whole = {name: settings[name] for name in ("tie_word_embeddings", "quantization_config") if settings.get(name)}
    return {**settings, "model_type": TEXT_MODELS[settings["model_type"]], **settings.get("text_config", {}), **whole}


def _check_is_causal(settings: Settings) -> None:
    is_bidirectional = settings.get("use_bidirectional_attention") not in (None, False, "vision")  # Text stays causal.
    if is_bidirectional or settings.get("is_causal") is False:
        raise StartupError("models with bidirectional attention are not supported")


def _check_is_no_classifier(settings: Settings) -> None:
    """Its head would be refused as an unexplained tensor, but only after the download."""
    for architecture in settings.get("architectures") or []:
        if architecture.endswith(("ForSequenceClassification", "ForTokenClassification", "ForRewardModel")):
            raise StartupError(f"the checkpoint is a {architecture}; classifiers and reward models are not supported")
