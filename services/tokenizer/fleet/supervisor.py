"""Sees one sequence through to its end. Until then it is in one of three queues:

decode     on a decode worker (which holds it while its prompt is in the `prefill` queue)
no_worker  waiting, for a bounded time, for a decode worker that will take it
paused     on no worker, because its client has stopped reading

Whatever made it leave `decode`, it goes back the same way: as its request plus its output so far.
"""

import dataclasses
from collections.abc import Callable

from kvrelay.services.tokenizer.fleet.dispatcher import Dispatcher
from kvrelay.services.tokenizer.fleet.generation import Generation
from kvrelay.services.tokenizer.fleet.placement import Placement
from kvrelay.services.tokenizer.fleet.prefill_call import PrefillCall
from kvrelay.services.tokenizer.fleet.remote_worker import TICK_SECONDS, RemoteWorker
from kvrelay.services.tokenizer.fleet.roster import Identity
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.request import Output, Request
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)


class Supervisor:
    def __init__(self, request: Request, dispatcher: Dispatcher, on_end: Callable[["Supervisor"], None]) -> None:
        self.generation = Generation(request, self.end)
        self.queue: str | None = "no_worker"  # None once it has ended
        self._dispatcher = dispatcher
        self._on_end = on_end
        self._identity: Identity | None = None  # of the workers that it has been on
        self._placement: Placement | None = None
        self._handoff: PrefillCall | None = None  # kept until the first output, so that a second worker hears of it too
        self._is_starting = False  # its worker has made no output yet
        self._losses = 0
        self._refusers: set[RemoteWorker] = set()
        self._waited_seconds = 0.0  # since its last output

    def place(self, keys: list[bytes] | None = None) -> None:
        """Moves it to `decode`, or else to `no_worker`. `keys` are the prompt's, if the caller has them."""
        dispatcher, generation = self._dispatcher, self.generation
        self.queue = "no_worker"
        identity = dispatcher.roster.identity
        if not identity or not (workers := self._candidates()):
            return
        if generation.has_output and identity != self._identity:
            self.fail(RequestError(Code.UNAVAILABLE, "the workers were restarted with another model or dtype"))
            return
        self._identity = identity
        request = generation.remainder()
        keys = self._page_keys() if keys is None else keys
        worker = dispatcher.router.choose_decode(workers, keys, identity.page_size)
        if not generation.trail.decode and (handoff := dispatcher.start_prefill(request, keys, worker, identity)):
            self._handoff = handoff
            handoff.listeners.add(self._pass_hint)
            generation.trail.prefill.append(handoff.worker.address)
        self._placement = Placement(dispatcher.link_to(worker), request, self, keys, self._handoff)
        self._is_starting = True
        self.queue = "decode"
        if generation.trail.decode[-1:] != [worker.address]:
            generation.trail.decode.append(worker.address)

    def tick(self) -> None:
        """Called while it is in `no_worker`."""
        roster = self._dispatcher.roster
        self._waited_seconds += TICK_SECONDS
        # Patience shrinks when a worker has finished loading, which is just when the wait pays off.
        is_back = roster.usable("decode") and not self._refusers
        self._refusers.clear()
        if is_back or self._waited_seconds <= roster.patience_seconds:
            self.place()
        else:
            self.fail(RequestError(Code.UNAVAILABLE, roster.explain_outage()))

    def receive(self, output: Output) -> None:
        if output.token_ids or not output.error:
            if self._is_starting:
                self._note_start(output)
            if self.generation.add(output) >= self._dispatcher.settings.max_unread_tokens and not output.error:
                self._pause()
        if output.error:
            self._handle_error(output.error)
        elif output.finish_reason:
            self.end()

    def lose(self, reason: str) -> None:
        """Its worker has died or frozen. The sequence may be the cause, so this can only happen so many times."""
        self._losses += 1
        if self._losses <= self._dispatcher.settings.max_retries:
            self._move("lost")
        else:
            message = f"gave up after {self._losses} decode workers were lost with this request; the last: {reason}"
            self.fail(RequestError(Code.INTERNAL, message))

    def fail(self, error: RequestError) -> None:
        self.end()
        self.generation.fail(error)

    def end(self) -> None:
        """Leaves no reference cycle: the front door collects those rarely, and each would hold a whole prompt."""
        if self.queue:
            self.queue = self.generation.on_read = self.generation.on_cancel = None
            self._leave_worker()
            self._leave_handoff()
            self._on_end(self)

    def _candidates(self) -> list[RemoteWorker]:
        request = self.generation.request
        workers = [worker for worker in self._dispatcher.roster.usable("decode") if worker not in self._refusers]
        num_tokens = len(request.prompt.token_ids) + request.sampling.max_tokens
        return [worker for worker in workers if worker.fits(num_tokens)] or workers  # which will say why not

    def _page_keys(self) -> list[bytes]:
        """Of the prompt and the output so far, but for the last token made, which has no KV yet."""
        assert self._identity
        prompt = self.generation.request.prompt
        token_ids = prompt.token_ids + self.generation.token_ids[:-1]
        return self._identity.page_keys(dataclasses.replace(prompt, token_ids=token_ids))

    def _pass_hint(self) -> None:
        if self._placement and self._handoff:
            self._placement.hint(self._handoff)

    def _note_start(self, output: Output) -> None:
        assert self._placement
        self._placement.note_output()
        self._is_starting = False
        self._waited_seconds = 0.0
        self._refusers.clear()
        if self._handoff and output.timing:
            output.timing.prefill += self._handoff.seconds
        self._leave_handoff()

    def _handle_error(self, error: RequestError) -> None:
        assert self._placement
        if error.code not in (Code.UNAVAILABLE, Code.RESOURCE_EXHAUSTED):
            self.fail(error)
            return
        self._refusers.add(self._placement.worker)
        if error.code is Code.UNAVAILABLE:
            self._move("draining")
        elif self._candidates() or self.generation.has_output:  # a stream under way waits for room
            self._move("full")
        else:
            self.fail(error)

    def _move(self, reason: str) -> None:
        assert self._placement
        generation = self.generation
        if not self._waited_seconds:  # not again for each try of one wait
            self._dispatcher.metrics.failovers[reason].inc()
            fields = {"address": self._placement.worker.address, "output_tokens": len(generation.token_ids)}
            log.info("failing over", request_id=generation.request.request_id, reason=reason, **fields)
        generation.trail.retries += 1
        self._leave_worker()
        self.place()

    def _pause(self) -> None:
        self._leave_worker()
        self.queue = "paused"
        self.generation.on_read = self.place

    def _leave_worker(self) -> None:
        if placement := self._placement:
            self._placement = None
            placement.end()
            if not self._is_starting:
                placement.worker.index.add(self._page_keys())

    def _leave_handoff(self) -> None:
        if handoff := self._handoff:
            self._handoff = None
            handoff.listeners.remove(self._pass_hint)
            if not handoff.listeners:
                handoff.cancel()
