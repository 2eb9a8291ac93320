"""Whether another checkpoint's tower and image processor mean what the loaded ones do, so that an update may use it.

A trainer saves the same settings in other words, with the defaults spelled out, and may save no processor at all.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kvrelay.shared.errors import StartupError
from kvrelay.shared.images.families import read_placeholders
from kvrelay.shared.images.processor_settings import INCIDENTAL, read_image_processor
from kvrelay.shared.models.config_values import settings_of
from kvrelay.shared.models.files import read_json

# The placeholders' rule covers the processor's other settings, which are those of an image's size.
_PIXEL_SETTINGS = ("do_normalize", "do_rescale", "image_mean", "image_std", "resample", "rescale_factor")


def read_config(folder: Path) -> Any:
    """transformers' config of the whole model, for a tower that is stored as floats."""
    import transformers  # It takes seconds, which a worker without a tower does not spend.

    settings = read_json(folder / "config.json")
    settings.pop("quantization_config", None)
    with settings_of(folder / "config.json"):
        return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings, attn_implementation="sdpa")


@dataclass(frozen=True)
class ImageSetup:
    """A checkpoint's settings for images, by name."""

    values: dict[str, Any]

    @classmethod
    def of(cls, folder: Path) -> Self:
        config = read_config(folder)
        if getattr(config, "vision_config", None) is None:
            raise StartupError("it has no vision tower; workers with --no-images can take it")
        tower, processor = config.vision_config.to_dict(), read_image_processor(folder) or {}
        values = {f"vision_config.{name}": tower[name] for name in tower.keys() - INCIDENTAL - {"model_type"}}
        values |= {name: processor[name] for name in _PIXEL_SETTINGS if name in processor}
        if rule := read_placeholders(folder, config.model_type):
            values |= {name: value for name, value in vars(rule).items() if name != "settings_digest"}
        return cls(values)

    def check_replaces(self, loaded: Self) -> None:
        """What only one of the two has is no difference, since the worker goes on with the settings that it has."""
        for name in sorted(self.values.keys() & loaded.values.keys()):
            if (new := self.values[name]) != (old := loaded.values[name]):
                raise StartupError(f"it has other settings for images: its {name} is {new!r}, and not {old!r}")
