"""Builds llguidance's tokenizer from a model's files. transformers would take seconds to import, and torch with it."""

from pathlib import Path
from typing import Any

import orjson
from llguidance import LLTokenizer

from kvrelay.shared.models.files import read_json
from kvrelay.shared.models.tokenizer import load_tokenizer

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_grammar_tokenizer(folder: Path) -> tuple[LLTokenizer, list[dict[str, Any]]]:
    """The tokenizer, and its added tokens as tokenizer.json describes them.

    Raises StartupError or ValueError if the folder has no tokenizer that llguidance can use.
    """
    if (folder / "tokenizer.json").is_file():
        description = read_json(folder / "tokenizer.json")
    else:  # Only transformers can convert the older formats.
        description = orjson.loads(load_tokenizer(folder).backend_tokenizer.to_str())
    config: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            config |= read_json(folder / name)

    # The config may add tokens that tokenizer.json lacks, such as those that mark thinking and tool calls.
    added_tokens = {token["id"]: token for token in description.get("added_tokens", ())}
    for token_id, token in config.get("added_tokens_decoder", {}).items():
        flags = {name: token.get(name, False) for name in _ADDED_TOKEN_FLAGS}
        added_tokens[int(token_id)] = {"id": int(token_id), "content": token["content"], **flags}
    description["added_tokens"] = [added_tokens[token_id] for token_id in sorted(added_tokens)]
    description["padding"] = description["truncation"] = None

    eos = config.get("eos_token")
    eos_text = eos["content"] if isinstance(eos, dict) else eos
    eos_id = next((token["id"] for token in added_tokens.values() if token["content"] == eos_text), None)
    # Slices speed up masks, which are computed with another tokenizer; see matcher.py.
    return LLTokenizer(orjson.dumps(description).decode(), eos_token=eos_id, slices=[]), description["added_tokens"]
