"""How a model embeds or reranks, by its config.json and its sentence-transformers config. It needs no torch.

The front door and the workers read the same description. The front door does all that concerns text, and the last,
cheap steps: shortening, normalizing and the score's activation. A worker does all that needs weights.
"""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from kvrelay.shared.encoders.modules import (
    Activation,
    AnswerTokens,
    Dense,
    Layer,
    Modules,
    Normalize,
    PoolingMode,
    Unsupported,
    optional_json,
    read_activation,
    read_modules,
)
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config_values import ConfigValues, count, switch
from kvrelay.shared.models.encoder_types import OFFSET_POSITIONS, is_classifier, is_encoder, num_labels
from kvrelay.shared.models.files import read_json

# Early releases named the Transformer module's config after the architecture.
_TRANSFORMER_CONFIGS = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta")
]
_HIDDEN_SIZES = ("word_embed_proj_dim", "hidden_size", "dim", "d_model", "n_embd", "n_embed")
_CONTEXT_WITHOUT_POSITIONS = 512  # T5 has no table of positions, and was trained on this many tokens.


class Task(StrEnum):
    """What a model was made for, as far as its files say."""

    LANGUAGE_MODEL = "language model"  # Qwen3-Reranker's first release looks like one too.
    EMBED = "embed"
    RERANK = "rerank"


class TextKind(StrEnum):
    """What a text is to a search. sentence-transformers calls it the task, and has `encode_query` for the first."""

    QUERY = "query"
    DOCUMENT = "document"


@dataclass(frozen=True, kw_only=True)
class Description:
    """All that a model's JSON files say about embedding or reranking with it."""

    is_encoder: bool
    task: Task
    vocab_size: int
    hidden_size: int
    num_token_types: int  # It is 0 if the model takes none.
    # The most tokens that an encoder can take. A decoder's is in its ModelConfig, and this is None.
    context_tokens: int | None
    # sentence-transformers cuts an input to this many tokens, special ones included. It is set for every encoder.
    max_tokens: int | None
    max_tokens_by_kind: dict[TextKind, int] = field(default_factory=dict)  # Some models cut queries sooner.
    lowercases: bool
    prompts: dict[str, str] = field(default_factory=dict)  # These go before a text, or before the query of a pair.
    default_prompt_name: str | None = None
    # If not None, inputs go through the chat template with these arguments, and a prompt is the system's turn. A text
    # is a `user` turn, and a pair is a `query` and a `document` turn.
    template_kwargs: dict[str, Any] | None = None
    pooling: tuple[PoolingMode, ...]  # The vectors of several modes are joined.
    pools_prompt: bool  # If false, pooling leaves out the prompt's tokens and the special tokens before them.
    layers: tuple[Layer, ...]  # A worker applies these to the pooled vector.
    normalizes: bool  # The front door scales the vector to length 1, after it has shortened it.
    default_dimensions: int | None = None  # The model asks for its vectors to be shortened to this many.
    has_classifier: bool  # The checkpoint has a sequence-classification head, whose one logit is the score.
    answer_tokens: AnswerTokens | None  # They are set if a decoder's config names them.
    activation: Activation  # The front door applies it to a score.
    unsupported: str = ""  # What a decoder's config asks for that we cannot do. Such a model can still generate.

    @property
    def dimensions(self) -> int:
        """The length of the vectors that a worker returns."""
        widths = [layer.out_features for layer in self.layers if isinstance(layer, Dense)]
        return widths[-1] if widths else self.hidden_size * len(self.pooling)


def describe(folder: Path) -> Description:
    """Describes any model, a chat model too. Raises StartupError for an encoder that we cannot serve."""
    try:
        return _describe(folder)
    except Unsupported as error:
        raise StartupError(f"the model in {folder} needs {error}, which is not supported") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise StartupError(
            f"the model's config.json or sentence-transformers config (modules.json and its like) is invalid: {problem}"
        ) from None


def _describe(folder: Path) -> Description:
    whole = read_json(folder / "config.json")
    config = {**whole, **(whole.get("text_config") or {})}
    model_config = optional_json(folder / "config_sentence_transformers.json")
    transformer = next(filter(None, (optional_json(folder / name) for name in _TRANSFORMER_CONFIGS)), {})
    listed, encodes = _listed_modules(folder), is_encoder(folder)
    has_classifier = is_classifier(whole)
    if has_classifier:
        _check_one_label(whole)
    if encodes:
        _check_positions(config)

    unsupported = ""
    try:
        modules = read_modules(folder, listed)
        activation = _score_activation(whole, model_config)
        _check_model_type(model_config)
    except Unsupported as error:
        if encodes or has_classifier:
            raise
        modules, activation, unsupported = Modules(), Activation.SIGMOID, str(error)
    if encodes and listed is not None and not (modules.pooling or has_classifier):
        raise Unsupported("a way to embed that has no Pooling module")
    task = _task(whole, model_config, modules)
    layers, normalizes = modules.layers, listed is None and task is not Task.RERANK
    if layers and layers[-1] == Normalize():
        layers, normalizes = layers[:-1], True

    context = _context_tokens(config) if encodes else None
    has_template = "message" in (transformer.get("modality_config") or ())
    template_kwargs = (transformer.get("processing_kwargs") or {}).get("chat_template") or {}
    prompts, default_prompt_name = _prompts(model_config)
    return Description(
        is_encoder=encodes,
        task=task,
        vocab_size=config.get("vocab_size") or 0,
        hidden_size=next((config[name] for name in _HIDDEN_SIZES if name in config), 0),
        num_token_types=config.get("type_vocab_size") or 0,
        context_tokens=context,
        max_tokens=_max_tokens(folder, transformer, context),
        max_tokens_by_kind=_max_tokens_by_kind(transformer),
        lowercases=switch(transformer, "do_lower_case"),
        prompts=prompts,
        default_prompt_name=default_prompt_name,
        template_kwargs=dict(template_kwargs) if has_template else None,
        pooling=modules.pooling or (PoolingMode.MEAN if encodes else PoolingMode.LAST,),
        pools_prompt=modules.pools_prompt,
        layers=layers,
        normalizes=normalizes,
        default_dimensions=count(model_config, "truncate_dim") if model_config.get("truncate_dim") else None,
        has_classifier=has_classifier,
        answer_tokens=modules.answer_tokens,
        activation=activation,
        unsupported=unsupported,
    )


def _listed_modules(folder: Path) -> list[dict[str, Any]] | None:
    path = folder / "modules.json"
    try:
        return list(json.loads(path.read_bytes())) if path.is_file() else None
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None


def _check_one_label(config: ConfigValues) -> None:
    if (labels := num_labels(config)) != 1:
        raise StartupError(f"the checkpoint is a classifier with {labels} labels; only a reranker, with 1, is served")


def _check_positions(config: ConfigValues) -> None:
    """Jina's models call themselves BERT or XLM-R and bring their own code. transformers would ignore the setting."""
    positions = config.get("position_embedding_type", "absolute")
    if positions != "absolute" and config["model_type"] in OFFSET_POSITIONS | {"bert"}:
        raise Unsupported(f"code of its own, for {positions} positions")


def _check_model_type(model_config: ConfigValues) -> None:
    if model_config.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder"):
        raise Unsupported(f"sentence-transformers' {model_config['model_type']}")


def _task(config: ConfigValues, model_config: ConfigValues, modules: Modules) -> Task:
    if is_classifier(config) or modules.answer_tokens or model_config.get("model_type") == "CrossEncoder":
        return Task.RERANK
    names = config.get("architectures") or ()
    is_headless = any(name.endswith("Model") and "LMHead" not in name for name in names)
    return Task.EMBED if modules.pooling or is_headless else Task.LANGUAGE_MODEL


def _score_activation(config: ConfigValues, model_config: ConfigValues) -> Activation:
    """CrossEncoder has kept it in three places. It looks at the newest first."""
    class_path = (
        model_config.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return read_activation(class_path) if class_path else Activation.SIGMOID


def _context_tokens(config: ConfigValues) -> int:
    positions = count(config, "max_position_embeddings", _CONTEXT_WITHOUT_POSITIONS)
    if config["model_type"] in OFFSET_POSITIONS:
        return positions - int(config.get("pad_token_id", 1)) - 1
    return positions


def _max_tokens(folder: Path, transformer: ConfigValues, context: int | None) -> int | None:
    """The old layout has the limit beside the modules, and the current one in the tokenizer's config."""
    tokenizer_arguments = transformer.get("tokenizer_args") or transformer.get("processor_kwargs") or {}
    if forced := _forced_max_tokens(transformer):
        limit = forced
    elif tokenizer_arguments.get("model_max_length"):
        limit = count(tokenizer_arguments, "model_max_length")
    elif transformer.get("max_seq_length"):
        limit = count(transformer, "max_seq_length")
    else:
        limit = optional_json(folder / "tokenizer_config.json").get("model_max_length") or 0
    if not 0 < limit < 2**31:  # transformers writes 1e30 for no limit.
        return context
    return int(min(limit, context or limit))


def _forced_max_tokens(transformer: ConfigValues) -> int | None:
    """A `max_length` that the config passes to every call of the tokenizer. It overrides all other limits."""
    groups = transformer.get("processing_kwargs") or {}
    for name in ("chat_template", "text", "common"):
        if (groups.get(name) or {}).get("max_length"):
            return count(groups[name], "max_length")
    return None


def _max_tokens_by_kind(transformer: ConfigValues) -> dict[TextKind, int]:
    if _forced_max_tokens(transformer):
        return {}
    return {kind: count(transformer, f"{kind}_length") for kind in TextKind if transformer.get(f"{kind}_length")}


def _prompts(model_config: ConfigValues) -> tuple[dict[str, str], str | None]:
    prompts = {name: text or "" for name, text in (model_config.get("prompts") or {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise ValueError("a prompt is not a string")
    default_name = model_config.get("default_prompt_name")
    if default_name is not None and default_name not in (*prompts, *TextKind):
        raise ValueError(f"default_prompt_name is {default_name!r}, which is not among the prompts")
    return prompts, default_name
