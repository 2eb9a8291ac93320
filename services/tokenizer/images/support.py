"""Whether a served model takes images, and if not, why."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvrelay.services.tokenizer.images.loader import ImageLoader, refusal
from kvrelay.services.tokenizer.images.settings import ImageSettings
from kvrelay.services.tokenizer.job import Image
from kvrelay.services.tokenizer.text.templates import ChatTemplate
from kvrelay.services.tokenizer.text.vocabulary import Vocabulary
from kvrelay.shared.errors import StartupError
from kvrelay.shared.images.families import read_placeholders
from kvrelay.shared.models.files import read_json
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)


@dataclass(frozen=True)
class ImageSupport:
    loader: ImageLoader | None = None
    why_off: str = ""

    @property
    def is_on(self) -> bool:
        return self.loader is not None

    def loader_for(self, images: Sequence[Image]) -> ImageLoader:
        """Refuses the first of the images if the model takes none."""
        if not self.loader:
            raise refusal(images[0], self.why_off)
        return self.loader


NO_TOWER = ImageSupport(why_off="this model reads only text")


def read_image_support(
    folder: Path, settings: ImageSettings, template: ChatTemplate | None, vocabulary: Vocabulary, max_tokens: int | None
) -> ImageSupport:
    """A model whose processor, tokenizer or template is of no use for images is still served, for text."""
    if not settings.max_images:
        return ImageSupport(why_off="this server reads only text: it runs with --max-images 0")
    config = read_json(folder / "config.json")
    try:
        placeholders = read_placeholders(folder, config.get("model_type", ""), max_tokens)
    except StartupError as error:
        log.warning("images are off, since the processor's settings cannot be read", reason=str(error))
        return ImageSupport(why_off="the settings of this checkpoint's image processor cannot be read")
    if not placeholders:
        if "vision_config" in config:
            return ImageSupport(why_off="kvrelay cannot run this checkpoint's vision tower, and reads only text")
        return NO_TOWER
    if placeholders.token not in vocabulary.added_ids:
        return ImageSupport(why_off=f"the tokenizer lacks the token {placeholders.token}")
    if template:
        template.learn_images(placeholders.marker)
    if not (template and template.traits.writes_images):
        return ImageSupport(why_off=f"the chat template does not write {placeholders.marker} for an image")
    return ImageSupport(ImageLoader(placeholders, vocabulary.added_ids[placeholders.token], settings))
