"""Reads config.json, in any of its spellings, and has its family describe the model.

transformers is used only where there is no family: importing it takes seconds, and what it returns changes between its
releases, whereas page keys must not.
"""

import dataclasses
import re
from pathlib import Path

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.config_values import ConfigValues, settings_of
from kvrelay.shared.models.encoder_types import DECODER_CLASSIFIER_WEIGHT, is_bidirectional, is_classifier, num_labels
from kvrelay.shared.models.files import read_json
from kvrelay.shared.models.long_tail import config as long_tail
from kvrelay.shared.models.quantization.formats import LoadQuantization
from kvrelay.shared.models.quantization.spellings import read_quantization, with_fp8_at_load
from kvrelay.shared.models.registry import FAMILIES, TEXT_MODELS, find_family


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
            return long_tail.describe(path.parent, settings, quantize)
        if settings.get("attn_logit_softcapping"):
            raise StartupError(f"attn_logit_softcapping is not supported for model type {settings['model_type']!r}")
        family = find_family(settings["model_type"])
        quantization = read_quantization(path.parent, settings)
        if quantize == LoadQuantization.FP8:
            quantization = with_fp8_at_load(quantization)
        config = dataclasses.replace(family.describe({**family.DEFAULTS, **settings}), quantization=quantization)
        return _without_classifier(config) if is_classifier(settings) else config


def _without_classifier(config: ModelConfig) -> ModelConfig:
    """A reranker's classifier is no part of the decoder. It is read with the other layers that follow pooling."""
    ignored = (*config.tensor_names.ignored, f"^{re.escape(DECODER_CLASSIFIER_WEIGHT)}$")
    return dataclasses.replace(config, tensor_names=dataclasses.replace(config.tensor_names, ignored=ignored))


def _text_settings(settings: ConfigValues) -> ConfigValues:
    """The text model's settings, if the checkpoint also has a vision tower. The output layer belongs to the whole."""
    if settings.get("model_type") not in TEXT_MODELS:
        return settings
    whole = {name: settings[name] for name in ("tie_word_embeddings", "quantization_config") if settings.get(name)}
    return {**settings, "model_type": TEXT_MODELS[settings["model_type"]], **settings.get("text_config", {}), **whole}


def _check_is_causal(settings: ConfigValues) -> None:
    if is_bidirectional(settings):
        raise StartupError("a model with bidirectional attention is an encoder: it can embed, but cannot generate")


def _check_is_no_classifier(settings: ConfigValues) -> None:
    """A classifier's layer would be refused as an unexplained tensor, but only after the download."""
    if is_classifier(settings) and num_labels(settings) == 1 and settings.get("model_type") in FAMILIES:
        return  # It is a reranker.
    for architecture in settings.get("architectures") or []:
        if architecture.endswith(("ForSequenceClassification", "ForTokenClassification", "ForRewardModel")):
            raise StartupError(
                f"the checkpoint is a {architecture}; classifiers and reward models are not supported, "
                "but for rerankers, which have one label and are of a known family"
            )
