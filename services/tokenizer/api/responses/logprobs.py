"""The logprobs of a response's text."""

from collections import deque

import orjson

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.api.http.replies import score_json
from kvrelay.services.tokenizer.job import Delta
from kvrelay.services.tokenizer.requests.choice import Choice
from kvrelay.services.tokenizer.text.vocabulary import Vocabulary
from kvrelay.shared.errors import invalid
from kvrelay.shared.request import TokenLogprob


class TextLogprobs:
    """Gives each piece of text the scores of its own tokens, and so none of thinking, calls or the final token.

    Parsers hold text back, so a delta's tokens may run ahead of its text. They wait here until their text comes.
    """

    def __init__(self, choice: Choice, vocabulary: Vocabulary) -> None:
        self._hidden_ids = choice.hidden_ids
        self._vocabulary = vocabulary
        self._waiting: deque[TokenLogprob] = deque()
        self._rest = b""  # The end of the last token that was taken, if only the start of its text has come.
        self._is_mid_text = False
        self._json_bytes = 0

    def take(self, delta: Delta) -> list[orjson.Fragment]:
        """The scores of the delta's text, as JSON, which takes a fraction of the memory of Python's objects."""
        scores = list(delta.logprobs or ())[delta.num_reasoning_tokens :]
        self._waiting.extend(score for score in scores if score.token_id not in self._hidden_ids)
        taken = self._take_text(delta.text.encode(), before_call=bool(delta.tool_calls)) if delta.text else []
        if delta.tool_calls:
            self._waiting.clear()
            self._rest, self._is_mid_text = b"", False
        return list(map(self._encode, taken))

    def _take_text(self, text: bytes, *, before_call: bool) -> list[TokenLogprob]:
        """Drops the tokens before the text, which are markers and white space that a parser has removed."""
        spelled = self._rest + b"".join(map(self._spelling, self._waiting))
        start = spelled.find(text) if self._is_mid_text or before_call else spelled.rfind(text)
        # Text is not found if it has U+FFFD for bytes that are no character. All the tokens are then its own.
        end = start + len(text) if start >= 0 else len(spelled)
        taken, position = [], len(self._rest)
        while position < end:
            score = self._waiting.popleft()
            position += len(self._spelling(score))
            if position > start:
                taken.append(score)
        self._rest, self._is_mid_text = spelled[end:position], True
        return taken

    def _spelling(self, score: TokenLogprob) -> bytes:
        return self._vocabulary.token_bytes[score.token_id]

    def _encode(self, score: TokenLogprob) -> orjson.Fragment:
        data = orjson.dumps(score_json(self._vocabulary, score))
        self._json_bytes += len(data)
        if self._json_bytes > (limit := limits.MAX_RESPONSE_LOGPROB_BYTES):
            raise invalid(f"the logprobs are past the limit of {limit >> 20} MiB; lower top_logprobs", "top_logprobs")
        return orjson.Fragment(data)
