"""Keeps text that spells a special token from becoming that token, for --escape-special-tokens.

A tokenizer looks for its added tokens before it normalizes a text. So a character that the normalizer removes, put
inside a token's spelling, leaves the ordinary tokens of that text. The same character hides a spelled marker from the
parser of the output.
"""

import re
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from kvrelay.services.tokenizer.job import Delta

BREAK = "\ufdd0"  # Unicode keeps this noncharacter for a program's own use.

_TAG = re.compile(r"[<\[]\S+[>\]]")


class Escaper:
    """Escapes what clients send. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str], template_source: str) -> None:
        """It changes the tokenizer. Added tokens that are not special count if they are markers or template's tags."""
        tokens = [
            token
            for token in tokenizer.get_added_tokens_decoder().values()
            if token.special
            or token.content in markers
            or (_TAG.fullmatch(token.content) and token.content in template_source)
        ]
        # Names and a schema's types must reach the template as they are, so a token that is a word stays a token.
        self._first_chars = {token.content[0] for token in tokens if re.match(r"[^\w\s.:/-]", token.content)}
        tokenizer.add_tokens([_unnormalized(token) for token in tokens if token.normalized])
        steps = [normalizers.Replace(BREAK, ""), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def escape(self, value: Any) -> Any:
        """The JSON value, with a BREAK after each character of its strings that may begin a token."""
        if isinstance(value, str):
            for char in self._first_chars:
                value = value.replace(char, char + BREAK)
            return value
        if isinstance(value, list):
            return [self.escape(each) for each in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return value


def _unnormalized(token: AddedToken) -> AddedToken:
    """A normalized token would be looked for after the BREAK is gone."""
    edges = {"single_word": token.single_word, "lstrip": token.lstrip, "rstrip": token.rstrip}
    return AddedToken(token.content, normalized=False, special=token.special, **edges)


class SpelledMarkers:
    """Hides from one choice's parser the markers that the model spells out although it has tokens for them.

    A model does that when it quotes text that was escaped.
    """

    def __init__(self, markers: Collection[str], added_ids: dict[str, int]) -> None:
        tokens = [marker for marker in markers if marker in added_ids]
        self._token_ids = {added_ids[marker] for marker in tokens}
        self._spelling = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self._longest = max(map(len, tokens), default=1)
        self._tail = ""  # The latest text of ordinary tokens, which may be the start of a marker.

    def hide(self, delta: Delta) -> None:
        """The delta has one token at most. A spelled marker gets a BREAK before its last character."""
        if not self._token_ids.isdisjoint(delta.token_ids):
            self._tail = ""
            return
        text = self._spelling.sub(lambda marker: marker[0][:-1] + BREAK + marker[0][-1], self._tail + delta.text)
        delta.text, self._tail = text[len(self._tail) :], text[-self._longest :]

    def restore(self, delta: Delta) -> None:
        delta.text, delta.reasoning = delta.text.replace(BREAK, ""), delta.reasoning.replace(BREAK, "")
        for call in delta.tool_calls or ():
            call.arguments = call.arguments.replace(BREAK, "")
