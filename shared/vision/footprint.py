"""Roughly how much memory images take in a worker, known without torch. The worker makes its own closer estimate."""

from pathlib import Path

from kvrelay.shared.errors import StartupError
from kvrelay.shared.images.families import read_placeholders
from kvrelay.shared.images.qwen_vl import QwenPlaceholders
from kvrelay.shared.models.files import read_json

# Most towers are about as large as SigLIP-400M. This has room for a projector too.
_PARAMETERS = 600_000_000
_FIXED_SIZE_SCRATCH_BYTES = 1 << 30
_SCRATCH_BYTES_PER_TOKEN = 320 << 10  # A tower that takes an image at its own size needs this much for each token.


def vision_bytes(
    folder: Path, *, hidden_size: int, itemsize: int, cache_tokens: int, max_image_tokens: int | None
) -> int:
    """The tower's weights, its activations for the largest image, and the cache of features. 0 without a tower."""
    model_type = read_json(folder / "config.json").get("model_type", "")
    try:
        placeholders = read_placeholders(folder, model_type, max_image_tokens)
    except StartupError:  # The services will log it, and serve text.
        return 0
    if placeholders is None:
        return 0
    depth, scratch = 0, _FIXED_SIZE_SCRATCH_BYTES
    if isinstance(placeholders, QwenPlaceholders):
        depth = placeholders.depth
        scratch = _SCRATCH_BYTES_PER_TOKEN * min(cache_tokens, placeholders.max_pixels // placeholders.token_side**2)
    return (_PARAMETERS + cache_tokens * (1 + depth) * hidden_size) * itemsize + scratch
