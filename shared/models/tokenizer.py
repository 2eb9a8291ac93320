"""Loads a model's tokenizer, for the front door and for workers' grammars, and corrects what checkpoints get wrong."""

import importlib.util
from pathlib import Path
from typing import Any

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.files import read_json

# Given a folder with none of these, transformers would make up an empty tokenizer.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


def load_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer for a folder."""
    present = [name for name in _TOKENIZER_FILES if (folder / name).is_file()]
    if not present:
        raise StartupError(f"there is no tokenizer in {str(folder)!r}; name one with --tokenizer")
    if present == ["tokenizer.model"] and not importlib.util.find_spec("sentencepiece"):
        raise StartupError(
            f"the tokenizer in {str(folder)!r} is only a SentencePiece tokenizer.model; "
            "run `pip install sentencepiece`, or name a folder that has a tokenizer.json with --tokenizer"
        )
    definition = read_json(folder / "tokenizer.json") if "tokenizer.json" in present else {}
    try:
        tokenizer = _from_pretrained(folder, definition)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise StartupError(f"cannot load the tokenizer in {str(folder)!r}: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise StartupError(f"the tokenizer in {str(folder)!r} has no tokenizer.json; name another with --tokenizer")
    # Multimodal checkpoints keep the template in this file, which transformers reads only for their processors.
    if not tokenizer.chat_template and (template_file := folder / "chat_template.json").is_file():
        tokenizer.chat_template = read_json(template_file).get("chat_template")
    return tokenizer


def _from_pretrained(folder: Path, definition: dict[str, Any]) -> Any:
    """`definition` is the content of tokenizer.json, or empty."""
    # These are imported late, because transformers takes seconds and imports torch where it can.
    from tokenizers.decoders import ByteLevel
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    is_byte_level = (definition.get("decoder") or {}).get("type") == "ByteLevel"
    # Mistral published its Tekken tokenizers with the wrong pattern for splitting words. transformers can replace it,
    # but would do so in any large vocabulary that it takes for Mistral's. Tekken's spare <SPECIAL_n> tokens mark it.
    is_tekken = is_byte_level and any("<SPECIAL_" in token["content"] for token in definition.get("added_tokens", ()))
    options = {"trust_remote_code": False, "fix_mistral_regex": is_tekken}
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    if is_byte_level and hasattr(tokenizer, "backend_tokenizer"):
        # The class that tokenizer_config.json names may rebuild the tokenizer its own way. LlamaTokenizer, which
        # DeepSeek's distilled models name, then drops every space. The generic class takes tokenizer.json as it is.
        was_rebuilt = not isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel)
        if was_rebuilt:
            return PreTrainedTokenizerFast.from_pretrained(folder, **options)
    return tokenizer
