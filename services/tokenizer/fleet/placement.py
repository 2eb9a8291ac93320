"""A sequence's stay on one decode worker."""

from kvrelay.services.tokenizer.fleet.decode_stream import DecodeStream, Receiver
from kvrelay.services.tokenizer.fleet.prefill_call import PrefillCall
from kvrelay.shared.request import Request


class Placement:
    """Submits the sequence, and keeps the worker's load and prefix index true of it until `end`."""

    def __init__(
        self, link: DecodeStream, request: Request, receiver: Receiver, keys: list[bytes], handoff: PrefillCall | None
    ) -> None:
        """`keys` name the full pages of the prompt and of the output so far."""
        self.worker = worker = link.worker
        assert worker.info
        self._link = link
        self._new_keys = keys[worker.index.match(keys) :]  # only promised, until the first output
        self._owed_tokens = 0 if handoff else len(self._new_keys) * worker.info.page_size
        worker.index.add(keys)
        worker.own_requests += 1
        worker.own_backlog_tokens += self._owed_tokens
        self._handle = link.submit(request, receiver, hold=handoff is not None)
        if handoff and (handoff.stored_tokens or handoff.ended):
            self.hint(handoff)

    def hint(self, handoff: PrefillCall) -> None:
        self._link.hint(self._handle, handoff.stored_tokens, handoff.cached_tokens, handoff.ended)

    def note_output(self) -> None:
        self._new_keys = []
        self._settle()

    def end(self) -> None:
        self._link.release(self._handle)
        self._settle()
        self.worker.index.discard(self._new_keys)
        self.worker.own_requests -= 1

    def _settle(self) -> None:
        self.worker.own_backlog_tokens -= self._owed_tokens
        self._owed_tokens = 0
