"""A made-up tokenizer for a shape that has none, so that detokenizing costs what it does with a real model."""

import itertools
import json
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SPACE = "Ġ"  # Byte-level BPE spells a space this way.


def write_tokenizer(shape: Path, folder: Path) -> None:
    """Byte-level BPE with a token for every id of the shape: the bytes, then " a", " b", …, " aa", " ab", …"""
    config = json.loads((shape / "config.json").read_text())
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    words = (_SPACE + "".join(letters) for letters in itertools.chain.from_iterable(spellings))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words_used = list(itertools.islice(words, config["vocab_size"] - len(alphabet) - 1))
    tokens = alphabet + words_used
    tokens.insert(config["eos_token_id"], "<|end|>")
    merges = [(word[:-1], word[-1]) for word in words_used]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    details = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(details))
