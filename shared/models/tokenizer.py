"""Loads a model's tokenizer, for the front door and for workers' grammars."""

from pathlib import Path
from typing import Any

from kvrelay.shared.errors import StartupError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def load_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer for a folder."""
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES):  # or it would make up an empty one
        raise StartupError(f"there is no tokenizer in {str(folder)!r}; name one with --tokenizer")
    from transformers import AutoTokenizer  # late: it takes seconds, and imports torch where it can

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise StartupError(f"cannot load the tokenizer in {str(folder)!r}: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StartupError(f"the tokenizer in {str(folder)!r} has no tokenizer.json; name another with --tokenizer")
    return tokenizer
