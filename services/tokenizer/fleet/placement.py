"""A sequence's stay on one decode worker."""

from kvrelay.services.tokenizer.fleet.decode_stream import DecodeStream, Receiver
from kvrelay.services.tokenizer.fleet.prefill_call import PrefillCall
from kvrelay.shared.request import Request


class Placement:
    """Submits the sequence, and keeps the worker's load and prefix index true of it until `end`."""

    def __init__(
        self, stream: DecodeStream, request: Request, receiver: Receiver, keys: list[bytes], prefill: PrefillCall | None
    ) -> None:
        """`keys` name the full pages of the prompt and of the output so far."""
        self.worker = worker = stream.worker
        assert worker.info
        self.has_output = False
        self.keys = keys
        self._stream = stream
        self._new_keys = keys[worker.index.chain_depth(keys) :]  # These are only promised until the first output.
        self._owed_tokens = 0 if prefill else (len(keys) - worker.index.match(keys)) * worker.info.page_size
        worker.index.add(keys)
        worker.own_requests += 1
        worker.own_backlog_tokens += self._owed_tokens
        self._handle = stream.submit(request, receiver, hold=prefill is not None)
        if prefill and (prefill.stored_tokens or prefill.ended):
            self.hint(prefill)

    def hint(self, prefill: PrefillCall) -> None:
        self._stream.hint(self._handle, prefill.stored_tokens, prefill.cached_tokens, prefill.ended)

    def note_output(self) -> None:
        self.has_output = True
        self._new_keys = []
        self._settle()

    def end(self) -> None:
        self._stream.release(self._handle)
        self._settle()
        self.worker.index.discard(self._new_keys)
        self.worker.own_requests -= 1

    def _settle(self) -> None:
        self.worker.own_backlog_tokens -= self._owed_tokens
        self._owed_tokens = 0
