"""One choice's tokens as text, as they arrive, up to a stop string."""

from codecs import utf_8_decode
from collections.abc import Collection, Mapping

from kvrelay.services.tokenizer.text.stop_strings import StopScanner


class Detokenizer:
    """Owns the text that one choice holds back. One thread at a time may use it.

    The text and the number of tokens used do not depend on how the tokens are grouped into calls. Only whole
    characters come out: one that the end of the output cuts short is dropped.
    """

    __slots__ = ("_bytes", "_hidden", "_partial", "_stop", "_unstoppable", "stopped")

    def __init__(
        self, token_bytes: Mapping[int, bytes], hidden_ids: Collection[int], stop: StopScanner | None, min_tokens: int
    ) -> None:
        self.stopped = False
        self._bytes = token_bytes
        self._hidden = hidden_ids
        self._stop = stop
        self._unstoppable = min_tokens - 1  # This many more tokens may complete a stop string without effect.
        self._partial = b""  # These bytes start a character that is not yet whole.

    def add(self, token_ids: list[int]) -> tuple[str, int]:
        """The text that is now certain, and how many of the tokens were used: all, unless `stopped`."""
        text = ""
        for used, token_id in enumerate(token_ids, start=1):
            self._unstoppable -= 1
            if token_id in self._hidden:
                continue
            data = self._partial + self._bytes[token_id]
            piece, num_decoded = utf_8_decode(data, "replace", False)
            self._partial = data[num_decoded:]
            if not self._stop:
                text += piece
                continue
            text += self._stop.feed(piece, may_stop=self._unstoppable < 0)
            if self._stop.found is not None:
                self.stopped = True
                return text, used
        return text, len(token_ids)

    def flush(self) -> str:
        """What was held back, now that no stop string can follow."""
        return self._stop.flush() if self._stop else ""
