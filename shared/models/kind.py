"""What a front door and a worker must have in common, whatever weights the worker has loaded."""

import json
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.encoder_types import encoder_fields, is_encoder
from kvrelay.shared.models.files import read_json
from kvrelay.shared.models.kv_fields import kv_fields
from kvrelay.shared.models.settings import ModelSettings
from kvrelay.shared.models.source import resolve_model

_MAX_FIELDS_NAMED = 4
_MAX_VALUE_CHARS = 60


@dataclass(frozen=True)
class ModelKind:
    """An architecture and a tokenizer. A fine-tuned checkpoint is of the same kind as the one it came from."""

    architecture: dict[str, str]
    tokenizer_digest: bytes  # It is empty if there is no tokenizer, which a worker needs only for grammars.

    def difference_from(self, door: "ModelKind") -> str:
        """How a worker of this kind differs from the front door. It is empty if the worker can serve that door."""
        if door.architecture and not self.architecture:
            return "an older release, which does not report its architecture; upgrade the worker"
        if difference := self.architecture_difference(door, "the front door's --model"):
            return difference
        if self.tokenizer_digest and self.tokenizer_digest != door.tokenizer_digest:
            return (
                "another tokenizer: its token ids are not the front door's; give both the same --model and --tokenizer"
            )
        return ""

    def architecture_difference(self, other: "ModelKind", other_name: str) -> str:
        """The first few fields that differ, with both values. It is empty if none does."""
        differences = []
        for name in other.architecture | self.architecture:
            ours, theirs = self.architecture.get(name, "unset"), other.architecture.get(name, "unset")
            if ours != theirs:
                differences.append(
                    f"{name} is {ours[:_MAX_VALUE_CHARS]}, but {other_name} has {theirs[:_MAX_VALUE_CHARS]}"
                )
        return "another architecture: " + "; ".join(differences[:_MAX_FIELDS_NAMED]) if differences else ""


def read_kind(folder: Path, settings: ModelSettings) -> ModelKind:
    """The kind of the model in `folder`, with the tokenizer that `settings` choose."""
    tokenizer_folder = resolve_model(settings.tokenizer, None, weights=False) if settings.tokenizer else folder
    if is_encoder(folder):
        architecture = encoder_fields(read_json(folder / "config.json"))
    else:
        architecture = kv_fields(load_config(folder))
    return ModelKind(architecture, _tokenizer_digest(tokenizer_folder))


def _tokenizer_digest(folder: Path) -> bytes:
    """A digest of the token that each id stands for. Saving a tokenizer again changes its files, but not this."""
    try:
        tokens = _tokens_by_id(folder)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StartupError(f"the tokenizer in {str(folder)!r} has a malformed vocabulary: {error!r}") from None
    if tokens:
        return sha256(json.dumps(sorted(tokens.items())).encode()).digest()
    if (sentencepiece := folder / "tokenizer.model").is_file():
        return sha256(sentencepiece.read_bytes()).digest()
    return b""


def _tokens_by_id(folder: Path) -> dict[int, str]:
    """Reads the files directly, because importing transformers would add seconds to a worker's start."""
    if (folder / "tokenizer.json").is_file():
        description = read_json(folder / "tokenizer.json")
        vocabulary, added = description["model"]["vocab"], description.get("added_tokens") or []
    elif (folder / "vocab.json").is_file():
        vocabulary, added = read_json(folder / "vocab.json"), []
    elif (folder / "vocab.txt").is_file():
        return dict(enumerate((folder / "vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")))
    else:
        return {}
    if isinstance(vocabulary, list):  # A unigram model lists (token, score) pairs in the order of their ids.
        tokens = {token_id: token for token_id, (token, _) in enumerate(vocabulary)}
    else:
        tokens = {token_id: token for token, token_id in vocabulary.items()}
    tokens |= {entry["id"]: entry["content"] for entry in added}
    if (folder / "tokenizer_config.json").is_file():
        configured = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder") or {}
        tokens |= {int(token_id): entry["content"] for token_id, entry in configured.items()}
    return tokens
