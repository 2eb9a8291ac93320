"""The placeholders of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5: a token for each square of the resized image."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from kvrelay.shared.cache.keys import digest_fields
from kvrelay.shared.images.processor_settings import digest_settings, read_image_processor
from kvrelay.shared.models.config_values import ConfigValues, count, settings_of, switch
from kvrelay.shared.models.files import read_json

_MAX_ASPECT_RATIO = 200
_TOKEN = "<|image_pad|>"


@dataclass(frozen=True, kw_only=True)
class QwenPlaceholders:
    """An image keeps about its own size, within the processor's bounds. It also knows what the decoder does with it."""

    marker = token = _TOKEN
    settings_digest: bytes
    token_side: int  # A token stands for a square of so many pixels a side.
    min_pixels: int
    max_pixels: int
    depth: int  # So many layers after the first have features added to their inputs (deepstack).
    sections: tuple[int, ...]  # How many of the RoPE's frequencies turn by time, by height and by width.
    is_interleaved: bool  # The axes take turns among the frequencies. Otherwise each has a stretch of them.

    def expand(self, width: int, height: int) -> str:
        return _TOKEN * math.prod(self.grid(width, height))

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """How many tokens high and wide an image of this size is. The arithmetic must round as the processor's does."""
        if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(f"one of its sides is more than {_MAX_ASPECT_RATIO} times as long as the other")
        side = self.token_side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
        if rows * columns * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            return math.ceil(height * grow / side), math.ceil(width * grow / side)
        return rows, columns

    def limited(self, max_tokens: int) -> Self:
        if (pixels := max_tokens * self.token_side**2) >= self.max_pixels:
            return self
        digest = digest_fields({"settings": self.settings_digest, "max_pixels": pixels})
        return replace(self, settings_digest=digest, min_pixels=min(self.min_pixels, pixels), max_pixels=pixels)

    def axes(self, num_frequencies: int) -> list[int]:
        """The axis by which each of the RoPE's frequencies turns."""
        if self.is_interleaved:
            return [index % 3 if index < 3 * self.sections[index % 3] else 0 for index in range(num_frequencies)]
        return [axis for axis, size in enumerate(self.sections) for _ in range(size)]


def read_qwen_placeholders(folder: Path) -> QwenPlaceholders | None:
    if (processor := read_image_processor(folder)) is None:
        return None
    config = read_json(folder / "config.json")
    with settings_of(folder):
        if not switch(processor, "do_resize", True) or "vision_config" not in config:
            return None
        model_type, tower, size = config["model_type"], config["vision_config"], processor.get("size") or {}
        sections = _read_sections(config)
        has_deepstack = model_type.startswith("qwen3_vl")
        return QwenPlaceholders(
            settings_digest=digest_settings(processor=processor, tower=tower, rope={"sections": sections}),
            token_side=count(processor, "patch_size", 14) * count(processor, "merge_size", 2),
            min_pixels=count(processor, "min_pixels", count(size, "shortest_edge", 56 * 56)),
            max_pixels=count(processor, "max_pixels", count(size, "longest_edge", 28 * 28 * 1280)),
            depth=len(tower.get("deepstack_visual_indexes", (8, 16, 24))) if has_deepstack else 0,
            sections=sections,
            is_interleaved=model_type.startswith("qwen3"),
        )


def _read_sections(config: ConfigValues) -> tuple[int, ...]:
    text = {**config, **config.get("text_config", {})}
    if sections := (text.get("rope_scaling") or text.get("rope_parameters") or {}).get("mrope_section"):
        time, height, width = map(int, sections)
        return time, height, width
    if config["model_type"].startswith("qwen3_5"):
        return 11, 11, 10
    return (24, 20, 20) if config["model_type"].startswith("qwen3") else (16, 24, 24)
