"""Text to token ids, and token ids to bytes."""

import re

from tokenizers import Tokenizer

from kvrelay.services.tokenizer.steps import Steps
from kvrelay.services.tokenizer.text.framing import single_frame
from kvrelay.services.tokenizer.text.long_text import encode_long_text

MAX_CHARS_AT_ONCE = 1 << 17  # No more than this should be given to one call of `encode`.
_DECODE_TOKENS = 1 << 17
_CONTEXT_TOKENS = 64
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # In UTF-8, no character begins with one of these.

# A byte-level vocabulary spells printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenBytes(dict[int, bytes]):
    """The bytes that each token adds to a text that has already begun, worked out when first needed.

    So a SentencePiece token keeps its leading space. An id that only the model has, as padding, has no bytes.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A sequence of decoders shows its members only in its repr.
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._byte_fallback = "ByteFallback" in repr(tokenizer.decoder)

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = data = self._spell(self._tokenizer.id_to_token(token_id))
        return data

    def _spell(self, token: str | None) -> bytes:
        if token is None:
            return b""
        if self._byte_level and all(char in _BYTE_OF_CHAR for char in token):
            return bytes(_BYTE_OF_CHAR[char] for char in token)
        if self._byte_fallback and re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", token):
            return bytes.fromhex(token[3:5])
        decoder = self._tokenizer.decoder
        if not decoder:  # The tokenizer then joins its tokens with spaces.
            return f" {token}".encode()
        return decoder.decode(["a", token])[1:].encode()  # The "a" is the text that has already begun.


class Vocabulary:
    """The model's tokenizer, and tables made from it. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, *, gives_token_types: bool = False) -> None:
        self.gives_token_types = gives_token_types  # transformers would pass a pair's token types to the model.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.token_bytes = TokenBytes(tokenizer)
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._hidden_ids: dict[tuple[str, ...], frozenset[int]] = {}

    def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        """Releases the GIL while it works."""
        return [row.ids for row in self.tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def decode(self, token_ids: list[int]) -> str:
        """The text of a whole sequence, special tokens included. Releases the GIL while it works."""
        return self.tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]

    def encode_up_to(self, text: str, max_tokens: int, *, add_special_tokens: bool) -> Steps[list[int] | None]:
        """Tokenizes a text of any length. Returns None if it gave up, having passed `max_tokens`."""
        if len(text) <= MAX_CHARS_AT_ONCE:
            yield len(text)
            return self.encode([text], add_special_tokens=add_special_tokens)[0]
        token_ids = yield from encode_long_text(self.tokenizer, text, max_tokens)
        if token_ids is None or not add_special_tokens:
            return token_ids
        return single_frame(self.tokenizer).around(token_ids, [])

    def decode_in_steps(self, token_ids: list[int]) -> Steps[str]:
        """The same as `decode`, which takes about 100 bytes of memory for each token."""
        data = bytearray()
        start = 0
        while start < len(token_ids):
            end = self._character_start(token_ids, start + _DECODE_TOKENS)
            yield end - start
            # A decoder treats the start of a text differently, so each part is decoded after a little of what precedes.
            before = token_ids[self._character_start(token_ids, start - _CONTEXT_TOKENS) : start]
            data += self.decode(before + token_ids[start:end])[len(self.decode(before)) :].encode()
            start = end
        return data.decode()

    def _character_start(self, token_ids: list[int], index: int) -> int:
        """The index, within bounds, and moved back to a token that does not begin inside a character."""
        if not 0 < index < len(token_ids):
            return max(0, min(index, len(token_ids)))
        for candidate in range(index, max(0, index - _CONTEXT_TOKENS), -1):
            data = self.token_bytes[token_ids[candidate]]
            if data and data[0] not in CONTINUATION_BYTES:
                return candidate
        return index

    def special_ids_but(self, markers: tuple[str, ...]) -> frozenset[int]:
        """The special tokens, less those that spell one of these markers."""
        if markers not in self._hidden_ids:
            self._hidden_ids[markers] = self.special_ids - {self.added_ids.get(marker) for marker in markers}
        return self._hidden_ids[markers]
