"""The placeholders of Gemma 3, which has a run for an image and for each crop of it, and of Gemma 4, which has one."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from kvrelay.shared.cache.keys import digest_fields
from kvrelay.shared.images.processor_settings import digest_settings, read_image_processor
from kvrelay.shared.models.config_values import ConfigValues, count, number, settings_of, switch
from kvrelay.shared.models.files import read_json

_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # Gemma 4 was trained with these.


@dataclass(frozen=True, kw_only=True)
class PanAndScan:
    """Shows a wide or tall image in crops as well, side by side along its longer side."""

    min_crop_size: int
    max_num_crops: int
    min_ratio_to_activate: float

    def num_crops(self, width: int, height: int) -> int:
        longer, shorter = max(width, height), min(width, height)
        if longer / shorter < self.min_ratio_to_activate:
            return 0
        wanted = min(math.floor(longer / shorter + 0.5), longer // self.min_crop_size)
        num_crops = min(max(2, wanted), self.max_num_crops)
        return num_crops if min(math.ceil(longer / num_crops), shorter) >= self.min_crop_size else 0


@dataclass(frozen=True, kw_only=True)
class Gemma3Placeholders:
    """An image, and each crop of it, is stretched to the tower's square."""

    marker = "<start_of_image>"
    token = "<image_soft_token>"
    settings_digest: bytes
    tokens_per_run: int
    pan_and_scan: PanAndScan | None

    def expand(self, width: int, height: int) -> str:
        run = f"\n\n{self.marker}{self.token * self.tokens_per_run}<end_of_image>\n\n"
        if not self.pan_and_scan or not (num_crops := self.pan_and_scan.num_crops(width, height)):
            return run
        # The model was trained on these very words.
        crops = " ".join([run] * num_crops)
        return f"Here is the original image {run} and here are some crops to help you see better {crops}"

    def limited(self, max_tokens: int) -> Self:
        """A run has a fixed length, so only the crops can go."""
        if not self.pan_and_scan or (1 + self.pan_and_scan.max_num_crops) * self.tokens_per_run <= max_tokens:
            return self
        digest = digest_fields({"settings": self.settings_digest, "crops": 0})
        return replace(self, settings_digest=digest, pan_and_scan=None)


@dataclass(frozen=True, kw_only=True)
class Gemma4Placeholders:
    """An image keeps its proportions, and is scaled to as many whole tokens as the budget has room for."""

    marker = token = "<|image|>"
    settings_digest: bytes
    max_tokens: int
    token_side: int  # A token stands for a square of so many pixels a side.

    def expand(self, width: int, height: int) -> str:
        return f"<|image>{self.token * self._num_tokens(width, height)}<image|>"

    def limited(self, max_tokens: int) -> Self:
        budget = max((each for each in _TOKEN_BUDGETS if each <= max_tokens), default=min(_TOKEN_BUDGETS))
        if budget >= self.max_tokens:
            return self
        digest = digest_fields({"settings": self.settings_digest, "max_tokens": budget})
        return replace(self, settings_digest=digest, max_tokens=budget)

    def _num_tokens(self, width: int, height: int) -> int:
        """The arithmetic must round as the processor's does."""
        scale = math.sqrt(self.max_tokens * self.token_side**2 / (width * height))
        columns, rows = (math.floor(scale * side / self.token_side) for side in (width, height))
        if columns and rows:
            return columns * rows
        return min(max(width, height) // min(width, height), self.max_tokens)  # It is squeezed into one line.


def read_gemma3_placeholders(folder: Path) -> Gemma3Placeholders | None:
    if (processor := read_image_processor(folder)) is None:
        return None
    config = read_json(folder / "config.json")
    with settings_of(folder):
        tokens_per_run = count(config, "mm_tokens_per_image", 256)
        tower = config.get("vision_config") or {}
        return Gemma3Placeholders(
            settings_digest=digest_settings(processor=processor, tower=tower, projector={"tokens": tokens_per_run}),
            tokens_per_run=tokens_per_run,
            pan_and_scan=_read_pan_and_scan(processor) if switch(processor, "do_pan_and_scan") else None,
        )


def _read_pan_and_scan(processor: ConfigValues) -> PanAndScan:
    return PanAndScan(
        min_crop_size=count(processor, "pan_and_scan_min_crop_size", 256),
        max_num_crops=count(processor, "pan_and_scan_max_num_crops", 4),
        min_ratio_to_activate=number(processor, "pan_and_scan_min_ratio_to_activate", 1.2),
    )


def read_gemma4_placeholders(folder: Path) -> Gemma4Placeholders | None:
    config, processor = read_json(folder / "config.json"), read_image_processor(folder)
    with settings_of(folder):
        if processor is None or not config.get("vision_config") or not switch(processor, "do_resize", True):
            return None
        if (max_tokens := count(processor, "max_soft_tokens", 280)) not in _TOKEN_BUDGETS:
            raise ValueError(f"max_soft_tokens must be one of {_TOKEN_BUDGETS}")
        # These change the KV of images alone, and so are left out of the model's own digest.
        text = config.get("text_config") or {}
        decoder = {name: text[name] for name in ("use_bidirectional_attention", "pad_token_id") if name in text}
        return Gemma4Placeholders(
            settings_digest=digest_settings(processor=processor, tower=config["vision_config"], decoder=decoder),
            max_tokens=max_tokens,
            token_side=count(processor, "patch_size", 16) * count(processor, "pooling_kernel_size", 3),
        )
