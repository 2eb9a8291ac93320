"""llguidance's matcher, made to take an added token as its text too.

To llguidance an added token such as `<think>` or `<table>` is special: it matches only a rule that names it, never a
regex or a JSON string. But the model writes that text with that token. So each has a *twin* past the end of the
vocabulary, an ordinary token with the same bytes. A token is allowed if it or its twin is, and is consumed as itself
where it can be. Tokens that the model marks as special have no twin, since clients are not shown them: where a grammar
needs their text, it is spelled out.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from kvrelay.shared.grammar.source import LIMITS, split_prefix
from kvrelay.shared.grammar.tokenizer import load_grammar_tokenizer

_MAX_ERROR_CHARS = 500


class MatcherError(Exception):
    """llguidance has given up, or the given beginning does not fit."""


@dataclass(frozen=True)
class _TokenTable:
    """A tokenizer in the form that llguidance's TokenizerWrapper takes."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    encode: Callable[[str], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


class TwinTokenizer:
    """Owns llguidance's tokenizer with the twins, and the mapping between its tokens and the model's."""

    def __init__(self, folder: Path) -> None:
        """Raises StartupError or ValueError if the folder has no tokenizer that llguidance can use."""
        plain, added_tokens = load_grammar_tokenizer(folder)
        self._plain = plain
        self.size, self.eos_ids = plain.vocab_size, plain.eos_tokens
        added = {token["id"]: token for token in added_tokens if plain.is_special_token(token["id"])}
        self._special_ids = frozenset(added)
        self._twinned_ids = [token_id for token_id, token in added.items() if not token.get("special")]
        self.twins = {token_id: self.size + place for place, token_id in enumerate(self._twinned_ids)}

        tokens = [plain.decode_bytes([token_id]) for token_id in (*range(self.size), *self._twinned_ids)]
        for token_id in range(self.size):
            if tokens[token_id] == b"<[%d]>" % token_id:  # This is how llguidance shows an id that has no token.
                tokens[token_id] = b""
        table = _TokenTable(tokens, list(added), plain.eos_token, self._encode_as_text)
        self.compiled = LLTokenizer(TokenizerWrapper(table))
        tokens.clear()  # llguidance has copied them, and keeps the table alive.
        self._originals_of = functools.lru_cache(maxsize=16)(self._find_originals)

    def encode(self, text: str) -> list[int]:
        """The model's tokens, special ones included."""
        return self._plain.tokenize_str(text)

    def as_text(self, token_id: int) -> list[int]:
        """Tokens that a regex reads as this token's text."""
        if token_id in self.twins:
            return [self.twins[token_id]]
        if token_id in self._special_ids:
            return self._plain.greedy_tokenize(self._plain.decode_str([token_id]))
        return [token_id]

    def without_twins(self, mask: bytes) -> bytes:
        """The mask over the model's tokens, in which a twin's bit has moved to its original."""
        twin_bits = int.from_bytes(mask[self.size // 8 :], "little") >> self.size % 8
        if not twin_bits:
            return mask
        own_bits = int.from_bytes(mask, "little") ^ twin_bits << self.size
        return (own_bits | self._originals_of(twin_bits)).to_bytes(len(mask), "little")

    def _find_originals(self, twin_bits: int) -> int:
        mask = bytearray(self.size // 8 + 1)
        for place, token_id in enumerate(self._twinned_ids):
            mask[token_id // 8] |= (twin_bits >> place & 1) << token_id % 8
        return int.from_bytes(mask, "little")

    def _encode_as_text(self, text: str) -> list[int]:
        """llguidance calls this for text that a grammar forces, and then allows only these tokens."""
        return [piece for token_id in self.encode(text) for piece in self.as_text(token_id)]


class Matcher:
    """One place in a grammar. It takes the model's tokens, and raises MatcherError once llguidance has failed."""

    def __init__(self, tokenizer: TwinTokenizer, inner: LLMatcher) -> None:
        self._tokenizer = tokenizer
        self._inner = inner

    @classmethod
    def compile(cls, tokenizer: TwinTokenizer, source: str) -> "Matcher":
        """The place where output begins. See source.py."""
        grammar, prefix = split_prefix(source)
        at_start = cls(tokenizer, LLMatcher(tokenizer.compiled, grammar, log_level=0, limits=LIMITS))
        at_start._check()
        for reading in prefix.readings:
            matcher = at_start.copy()
            if all(map(matcher._try_token_or_text, tokenizer.encode(reading))):
                return matcher
        if prefix.must_fit:
            raise MatcherError("the JSON that the continued turn ends in does not follow it")
        return at_start

    def copy(self) -> "Matcher":
        """Copies share the lexer. That makes later masks cheap, but an error in one can break all of them."""
        return Matcher(self._tokenizer, self._inner.deep_copy())

    def consume(self, token_ids: list[int]) -> None:
        """Moves past tokens that its masks allowed."""
        for token_id in token_ids:
            self._inner.consume_token(self._itself_or_twin(token_id))

    def try_consume(self, token_ids: list[int]) -> bool:
        """Moves past tokens that nothing has checked, and returns whether they all fit."""
        fits = all(self._inner.try_consume_tokens([self._itself_or_twin(token_id)]) for token_id in token_ids)
        self._check()
        return fits

    def mask(self) -> tuple[bytes, bool]:
        """A bit for each token that may come next, and whether the text so far is complete."""
        self._check()
        is_complete = self._inner.is_accepting()
        bits = self._inner.compute_bitmask()
        self._check()
        return self._tokenizer.without_twins(bits), is_complete

    def _try_token_or_text(self, token_id: int) -> bool:
        if self.try_consume([token_id]):
            return True
        pieces = self._tokenizer.as_text(token_id)
        return len(pieces) > 1 and self.try_consume(pieces)

    def _itself_or_twin(self, token_id: int) -> int:
        twin = self._tokenizer.twins.get(token_id)
        return token_id if twin is None or self._inner.validate_tokens([token_id]) else twin

    def _check(self) -> None:
        if self._inner.is_error():
            reason = self._inner.get_error().replace("<non-verbose/>", "")
            reason = reason.replace("NoExtensionBias", "no token can follow")
            raise MatcherError(reason[:_MAX_ERROR_CHARS].strip() or "llguidance gave no reason")
