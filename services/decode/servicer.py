"""DecodeService: one call carries a front door's commands in, and one message a step out."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator
from functools import partial

import grpc

from kvrelay.services.decode.session import Session
from kvrelay.shared.engine.sampling.grammar import Grammar, GrammarCompiler
from kvrelay.shared.errors import Code, RequestError, StartupError
from kvrelay.shared.models.source import resolve_model
from kvrelay.shared.request import Request
from kvrelay.shared.worker.worker import Worker
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc


class DecodeServicer(worker_pb2_grpc.DecodeServiceServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()

    async def Decode(self, commands: AsyncIterator[pb.DecodeRequest], context: grpc.aio.ServicerContext) -> None:
        async def write(message: pb.DecodeResponse) -> None:
            # A write fails like this if the front door has just gone, and gRPC then cancels this call.
            with contextlib.suppress(grpc.aio.InternalError):
                await context.write(message)

        await Session(self._worker, partial(asyncio.to_thread, self._compile), write).run(commands)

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
