"""Reads adapter_config.json, as far as it decides what an adapter computes."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from kvrelay.shared.errors import invalid

_MAX_BYTES = 1 << 20
# PEFT switches its variants of LoRA on by settings of these forms, so those it adds later are refused too.
_VARIANT = re.compile(
    r"use_\w+|\w+_config|lora_bias|layer_replication|alora_invocation_tokens|target_parameters|trainable_token_indices"
)
_HARMLESS = re.compile(r"use_rslora|(runtime|eva|loftq|corda|astra|lora_ga)_config")
# These subtract the adapter's first state from the base weights, so the adapter fits no unchanged checkpoint.
_REWRITES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class PeftConfig(BaseModel):
    """The settings that give each module's rank and scale. The tensors tell which modules are adapted."""

    r: int
    lora_alpha: _Alpha
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], int] = {}
    alpha_pattern: dict[re.Pattern[str], _Alpha] = {}

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_config(path: Path) -> PeftConfig:
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES)
    try:
        given = json.loads(text)  # It takes UTF-16 and byte order marks too.
    except (ValueError, RecursionError) as error:
        raise invalid(f"{path.name} is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise invalid(f"{path.name} does not hold a JSON object")
    if (kind := given.get("peft_type")) != "LORA":
        raise invalid(f"{path.name} has peft_type {kind!r:.40}; only 'LORA' is supported")
    for name, value in given.items():
        if value and _VARIANT.fullmatch(name) and not _HARMLESS.fullmatch(name):
            raise invalid(f"{path.name} sets {name[:40]}, which is not supported")
    if str(start := given.get("init_lora_weights")).lower().startswith(_REWRITES_BASE):
        raise invalid(f"init_lora_weights {start!r:.40} changes the base weights; convert it to plain LoRA in PEFT")
    try:
        return PeftConfig.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise invalid(f"{path.name} has a bad {problem['loc'][0]}: {problem['msg']}") from None


def _by_pattern(patterns: dict[re.Pattern[str], Any], module: str, default: Any) -> Any:
    """The value of the first pattern that matches the name from its start, or from after any dot."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
    matching = (value for pattern, value in patterns.items() if any(pattern.fullmatch(module, at) for at in starts))
    return next(matching, default)
