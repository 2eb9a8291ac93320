"""Tells an encoder from a decoder by its config.json. An encoder attends in both directions, and so has no KV cache."""

from pathlib import Path

from kvrelay.shared.models.config_values import ConfigValues
from kvrelay.shared.models.files import read_json

# These count positions from the one after the padding token's id, so their last two positions hold no token.
OFFSET_POSITIONS = frozenset(
    {"camembert", "data2vec-text", "mpnet", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"}
)
# An embedding model uses the encoder half of these.
ENCODER_DECODERS = frozenset({"mt5", "t5", "umt5"})
# The one tensor that a decoder gains when it is converted for sequence classification.
DECODER_CLASSIFIER_WEIGHT = "score.weight"
_ENCODERS = OFFSET_POSITIONS | {
    "albert",
    "bert",
    "deberta",
    "deberta-v2",
    "distilbert",
    "electra",
    "ernie",
    "eurobert",
    "gte",
    "jina_embeddings_v3",
    "megatron-bert",
    "modernbert",
    "nomic_bert",
    "rembert",
    "roformer",
}
_SHAPE_SETTINGS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "dim",
    "d_model",
    "num_hidden_layers",
    "n_layers",
    "num_layers",
    "max_position_embeddings",
    "type_vocab_size",
)


def is_encoder(folder: Path) -> bool:
    """False also for a folder without a config.json, for which `load_config` has the advice."""
    if not (folder / "config.json").is_file():
        return False
    settings = read_json(folder / "config.json")
    model_type = str(settings.get("model_type"))
    if model_type in ENCODER_DECODERS:
        return (folder / "modules.json").is_file() or "EncoderModel" in str(settings.get("architectures"))
    if model_type in _ENCODERS:
        return not settings.get("is_decoder")
    return is_bidirectional(settings)


def is_bidirectional(settings: ConfigValues) -> bool:
    """Whether a decoder's config lets text attend to later text, as EmbeddingGemma's does."""
    attends_both_ways = settings.get("use_bidirectional_attention") not in (None, False, "vision")
    return attends_both_ways or settings.get("is_causal") is False


def is_classifier(settings: ConfigValues) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in settings.get("architectures") or ())


def num_labels(settings: ConfigValues) -> int:
    return len(settings["id2label"]) if "id2label" in settings else int(settings.get("num_labels", 2))


def encoder_fields(settings: ConfigValues) -> dict[str, str]:
    """An encoder's architecture, which a fine-tuned checkpoint shares with the one it came from."""
    fields = {name: str(settings[name]) for name in _SHAPE_SETTINGS if name in settings}
    return fields | {"head": "classifier" if is_classifier(settings) else "pooling"}
