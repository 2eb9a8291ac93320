"""DecodeService: one call carries a front door's commands in, and one message a step out."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from functools import partial

import grpc

from kvrelay.shared.engine.sampling.grammar import Grammar, GrammarCompiler
from kvrelay.shared.engine.scheduling.sequence import Sequence
from kvrelay.shared.errors import Code, RequestError, StartupError
from kvrelay.shared.models.source import resolve_model
from kvrelay.shared.request import Output, Request
from kvrelay.shared.rpc.wire import outputs_to_wire, request_from_wire
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tracing import Span
from kvrelay.shared.worker.outbox import Outbox
from kvrelay.shared.worker.worker import Worker
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc

log = Logger(__name__)


class DecodeServicer(worker_pb2_grpc.DecodeServiceServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()

    async def Decode(self, commands: AsyncIterator[pb.DecodeRequest], context: grpc.aio.ServicerContext) -> None:
        session = _Session(self._worker, self._compile)
        sender = asyncio.create_task(session.send(context))
        try:
            async for command in commands:
                session.apply(command)
        finally:
            sender.cancel()
            session.close()

    def _compile(self, request: Request) -> Grammar:
        settings = self._worker.settings
        with self._compiler_lock:
            if self._compiler is None:
                source = (settings.tokenizer, None) if settings.tokenizer else (settings.model, settings.revision)
                try:
                    folder = resolve_model(*source, weights=False)
                except StartupError as error:
                    raise RequestError(Code.FAILED_PRECONDITION, f"grammars need a tokenizer: {error}") from None
                self._compiler = GrammarCompiler(folder, self._worker.serving().config.vocab_size)
        return self._compiler.compile(request)


class _Session:
    """One front door's sequences."""

    def __init__(self, worker: Worker, compile_grammar: Callable[[Request], Grammar]) -> None:
        self._worker = worker
        self._compile_grammar = compile_grammar
        self._outbox = Outbox()
        self._seqs: dict[int, Sequence] = {}
        self._spans: dict[int, Span] = {}  # one for each of _seqs
        self._preparing: dict[int, asyncio.Task[None]] = {}

    def apply(self, command: pb.DecodeRequest) -> None:
        self._worker.submit([seq for submission in command.submissions if (seq := self._accept(submission))])
        for hint in command.hints:
            if (seq := self._seqs.get(hint.handle)) and self._worker.loaded:
                engine, page_size = self._worker.loaded.engine, seq.page_size
                pages = hint.stored_tokens // page_size, hint.cached_tokens // page_size
                engine.inbox.post(partial(engine.tiers.prefetcher.hint, seq, *pages, hint.ended))
        self._worker.abort([seq for handle in command.aborts if (seq := self._forget(handle, "aborted"))])

    async def send(self, context: grpc.aio.ServicerContext) -> None:
        while True:
            outputs = await self._outbox.take()
            await context.write(outputs_to_wire(outputs))
            for handle, output in outputs:
                if output.finish_reason or output.error:
                    self._forget(handle, output.error.code.name.lower() if output.error else str(output.finish_reason))

    def close(self) -> None:
        self._worker.abort([seq for handle in list(self._seqs) if (seq := self._forget(handle, "disconnected"))])

    def _accept(self, submission: pb.Submission) -> Sequence | None:
        """The sequence, if it is ready for the engine."""
        request, handle = request_from_wire(submission), submission.handle
        span = Span("decode", request.traceparent)
        try:
            seq = self._seqs[handle] = self._worker.sequence(span.adopt(request), self._outbox, handle)
        except RequestError as error:
            self._outbox([(handle, Output(error=error))])
            return None
        self._spans[handle] = span
        seq.held = submission.hold
        if (top := request.sampling.prompt_logprobs) is not None:
            from kvrelay.shared.engine.sampling.hidden_states import (
                LogprobReader,  # imports torch, which is loaded by now
            )

            seq.reader = LogprobReader(request.prompt.token_ids, top)
        if self._worker.adapters.attach_at_once(seq) and not request.sampling.grammar:
            return seq
        self._preparing[handle] = asyncio.create_task(self._prepare(seq))
        return None

    async def _prepare(self, seq: Sequence) -> None:
        """Does the slow part of a request off both the step loop and the event loop."""
        try:
            await self._worker.adapters.attach(seq)
            if seq.sampling.grammar:
                seq.grammar = await asyncio.to_thread(self._compile_grammar, seq.request)
        except RequestError as error:
            self._outbox([(seq.handle, Output(error=error))])
        except Exception:  # nothing else would ever end the sequence
            log.exception("could not prepare a request", request_id=seq.request.request_id)
            failure = RequestError(Code.INTERNAL, "the worker could not prepare the request's grammar or adapter")
            self._outbox([(seq.handle, Output(error=failure))])
        else:
            self._worker.submit([seq])

    def _forget(self, handle: int, outcome: str) -> Sequence | None:
        if task := self._preparing.pop(handle, None):
            task.cancel()
        if seq := self._seqs.pop(handle, None):
            num_output = len(seq.token_ids) - seq.num_prompt_tokens
            fields = {"request_id": seq.request.request_id, "outcome": outcome, "output_tokens": num_output}
            log.info("sequence ended", **fields)
            self._spans.pop(handle).end(fields)
        return seq
