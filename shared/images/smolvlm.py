"""The placeholders of SmolVLM and Idefics3: a run for each tile of an image, and then one for the whole of it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from kvrelay.shared.cache.keys import digest_fields
from kvrelay.shared.images.processor_settings import digest_settings, read_image_processor
from kvrelay.shared.models.config_values import count, settings_of, switch
from kvrelay.shared.models.files import read_json

_TOKEN, _BORDER = "<image>", "<fake_token_around_image>"
_MAX_SIDE = 4096  # The processor scales no image beyond this, whatever its settings say.


@dataclass(frozen=True, kw_only=True)
class SmolVlmPlaceholders:
    """An image is scaled until its longer side has a set length, and then stretched to whole tiles."""

    marker = token = _TOKEN
    settings_digest: bytes
    tokens_per_tile: int
    tile_side: int
    longer_side: int
    splits: bool  # Otherwise there is only the run for the whole image.

    def expand(self, width: int, height: int) -> str:
        run = _TOKEN * self.tokens_per_tile
        whole = f"{_BORDER}<global-img>{run}{_BORDER}"
        rows, columns = self._tiles(width, height)
        if not self.splits or rows == columns == 1:
            return whole
        lines = [
            "".join(f"{_BORDER}<row_{row}_col_{column}>{run}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        return "\n".join([*lines, "", whole])

    def limited(self, max_tokens: int) -> Self:
        """Even a square image's tiles then fit, with the run for the whole of it. That run it has in any case."""
        tiles_a_side = math.isqrt(max(1, max_tokens // self.tokens_per_tile - 1))
        if (side := tiles_a_side * self.tile_side) >= self.longer_side:
            return self
        digest = digest_fields({"settings": self.settings_digest, "longer_side": side})
        return replace(self, settings_digest=digest, longer_side=side)

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """How many tiles high and wide an image of this size is. The arithmetic must round as the processor's does."""
        width, height = _scaled(width, height, self.longer_side)
        if width >= height:
            height = max(1, height + height % 2)
        else:
            width = max(1, width + width % 2)
        if max(width, height) > _MAX_SIDE:
            width, height = (max(1, side) for side in _scaled(width, height, _MAX_SIDE))
        width, height = _scaled(width, height, math.ceil(max(width, height) / self.tile_side) * self.tile_side)
        if not width or not height:
            raise ValueError("it is too narrow")
        return math.ceil(height / self.tile_side), math.ceil(width / self.tile_side)


def _scaled(width: int, height: int, longer_side: int) -> tuple[int, int]:
    ratio = width / height
    return (longer_side, int(longer_side / ratio)) if width >= height else (int(longer_side * ratio), longer_side)


def read_smolvlm_placeholders(folder: Path) -> SmolVlmPlaceholders | None:
    if (processor := read_image_processor(folder)) is None:
        return None
    config = read_json(folder / "config.json")
    with settings_of(folder):
        if not switch(processor, "do_resize", True):
            return None
        tower, shuffle = config["vision_config"], count(config, "scale_factor", 2)
        tile_side = count(processor.get("max_image_size") or {}, "longest_edge", 364)
        return SmolVlmPlaceholders(
            settings_digest=digest_settings(processor=processor, tower=tower, connector={"scale_factor": shuffle}),
            tokens_per_tile=(tile_side // count(tower, "patch_size", 32) // shuffle) ** 2,
            tile_side=tile_side,
            longer_side=count(processor.get("size") or {}, "longest_edge", 4 * 364),
            splits=switch(processor, "do_image_splitting", True),
        )
