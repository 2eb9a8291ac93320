"""A checkpoint's settings for its image processor, read without transformers."""

import json
from pathlib import Path
from typing import Any

from kvrelay.shared.cache.keys import digest_fields
from kvrelay.shared.models.config_values import ConfigValues
from kvrelay.shared.models.files import read_json

# These say how a checkpoint was saved, and change no feature.
INCIDENTAL = {
    "_name_or_path",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "image_processor_type",
    "processor_class",
}


def read_image_processor(folder: Path) -> dict[str, Any] | None:
    """None if the checkpoint has no image processor. Newer ones nest its settings in those of the processor."""
    whole = folder / "processor_config.json"
    if whole.is_file() and (nested := read_json(whole).get("image_processor")):
        return nested
    path = folder / "preprocessor_config.json"
    return read_json(path) if path.is_file() else None


def digest_settings(**groups: ConfigValues) -> bytes:
    """A digest of groups of settings, such as the image processor's and the tower's."""
    kept = {name: {key: group[key] for key in group.keys() - INCIDENTAL} for name, group in groups.items()}
    return digest_fields({name: json.dumps(group, sort_keys=True) for name, group in kept.items()})
