"""Reads the modules that sentence-transformers lists in modules.json, in the old layout and the current one.

A model is a Transformer, then Pooling, then any number of layers that work on the pooled vector. Nothing here imports
what a file names: a module or an activation is one of a fixed set, or is unsupported.
"""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import Any

from kvrelay.shared.models.config_values import ConfigValues, count, switch
from kvrelay.shared.models.files import read_json


class Unsupported(Exception):
    """The model asks for something that we cannot do. The message is a noun phrase that names it."""


class PoolingMode(StrEnum):
    """The values are sentence-transformers' names. Its old layout joins several modes in this order."""

    CLS = "cls"
    MAX = "max"
    MEAN = "mean"
    MEAN_SQRT_LENGTH = "mean_sqrt_len_tokens"
    WEIGHTED_MEAN = "weightedmean"
    LAST = "lasttoken"


class Activation(StrEnum):
    """The values are the names of torch's classes."""

    IDENTITY = "Identity"
    SIGMOID = "Sigmoid"
    TANH = "Tanh"
    GELU = "GELU"
    RELU = "ReLU"
    SILU = "SiLU"


@dataclass(frozen=True)
class Dense:
    path: str  # The folder of its weights, within the model's.
    in_features: int
    out_features: int
    has_bias: bool
    activation: Activation
    has_residual: bool


@dataclass(frozen=True)
class LayerNorm:
    path: str


@dataclass(frozen=True)
class Normalize:
    """Scales the vector to length 1."""


Layer = Dense | LayerNorm | Normalize


@dataclass(frozen=True)
class AnswerTokens:
    """A decoder's score is the logit of `yes`, less that of `no` if there is one."""

    yes: int
    no: int | None


@dataclass(frozen=True)
class Modules:
    """What follows the Transformer."""

    pooling: tuple[PoolingMode, ...] = ()
    pools_prompt: bool = True
    layers: tuple[Layer, ...] = ()
    answer_tokens: AnswerTokens | None = None


_OLD_POOLING_SWITCHES = {
    PoolingMode.CLS: "pooling_mode_cls_token",
    PoolingMode.MAX: "pooling_mode_max_tokens",
    PoolingMode.MEAN: "pooling_mode_mean_tokens",
    PoolingMode.MEAN_SQRT_LENGTH: "pooling_mode_mean_sqrt_len_tokens",
    PoolingMode.WEIGHTED_MEAN: "pooling_mode_weightedmean_tokens",
    PoolingMode.LAST: "pooling_mode_lasttoken",
}
_USUAL_POOLING_PATH = "1_Pooling"


def read_modules(folder: Path, listed: list[dict[str, Any]] | None) -> Modules:
    """`listed` is the content of modules.json, or None. Raises Unsupported, or what a malformed setting raises."""
    if listed is None:
        config = optional_json(folder / _USUAL_POOLING_PATH / "config.json")
        return Modules(_pooling_modes(config), switch(config, "include_prompt", True)) if config else Modules()
    pooling: tuple[PoolingMode, ...] = ()
    pools_prompt, answer_tokens = True, None
    layers: list[Layer] = []
    for module in listed:
        name, path = module["type"].rpartition(".")[2], _inner_path(module["path"])
        if not module["type"].startswith("sentence_transformers."):  # Such a class may share a name with a known one.
            raise Unsupported(f"code of its own, for the module {module['type']}")
        if name in ("Transformer", "Dropout"):
            continue
        config = optional_json(folder / path / "config.json") if path else {}
        if name == "Pooling" and not pooling:
            pooling, pools_prompt = _pooling_modes(config), switch(config, "include_prompt", True)
        elif name == "LogitScore":
            no = config.get("false_token_id")
            answer_tokens = AnswerTokens(yes=int(config["true_token_id"]), no=None if no is None else int(no))
        else:
            layers.append(_layer(name, path, config))
            if config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
                raise Unsupported(f"a {name} module that reads {config['module_input_name']}")
    return Modules(pooling, pools_prompt, tuple(layers), answer_tokens)


def read_activation(class_path: str) -> Activation:
    """From a name such as `torch.nn.modules.activation.Tanh`."""
    name = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.") or name not in list(Activation):
        raise Unsupported(f"the activation {class_path}")
    return Activation(name)


def optional_json(path: Path) -> ConfigValues:
    return read_json(path) if path.is_file() else {}


def _inner_path(path: str) -> str:
    parsed = PurePosixPath(path)
    if parsed.is_absolute() or ".." in parsed.parts:
        raise ValueError(f"the path {path!r} leads out of the model's folder")
    return path


def _pooling_modes(config: ConfigValues) -> tuple[PoolingMode, ...]:
    if not (named := config.get("pooling_mode")):
        modes = tuple(mode for mode, name in _OLD_POOLING_SWITCHES.items() if config.get(name))
        return modes or (PoolingMode.MEAN,)
    names = [named] if isinstance(named, str) else named
    if unknown := [name for name in names if name not in list(PoolingMode)]:
        raise Unsupported(f"{unknown[0]} pooling")
    return tuple(map(PoolingMode, names))


def _layer(name: str, path: str, config: ConfigValues) -> Layer:
    if name == "Normalize":
        return Normalize()
    if name == "LayerNorm":
        return LayerNorm(path)
    if name != "Dense":
        raise Unsupported(f"a {name} module")
    return Dense(
        path=path,
        in_features=count(config, "in_features"),
        out_features=count(config, "out_features"),
        has_bias=switch(config, "bias", True),
        activation=read_activation(config.get("activation_function", "torch.nn.Tanh")),
        has_residual=switch(config, "use_residual"),
    )
