"""The one call that carries all of a front door's sequences to a decode worker."""

import asyncio
import contextlib
import itertools
from collections import deque
from typing import Protocol

import grpc

from kvrelay.services.tokenizer.fleet.remote_worker import RemoteWorker
from kvrelay.shared.errors import RequestError
from kvrelay.shared.request import Output, Request
from kvrelay.shared.rpc.wire import outputs_from_wire, request_to_wire
from kvrelay.shared.runtime.logs import Logger
from kvrelay.v1 import worker_pb2, worker_pb2_grpc

log = Logger(__name__)

_MESSAGE_SIZE = 1 << 20  # in tokens and grammar bytes; a message that has more takes no further submission


class Receiver(Protocol):
    def receive(self, output: Output) -> None: ...

    def lose(self, reason: str) -> None: ...


class DecodeStream:
    """Commands given in one turn of the loop share a message. When the call ends, every receiver hears of it."""

    def __init__(self, worker: RemoteWorker) -> None:
        self.worker = worker
        self.is_open = True
        self._handles = itertools.count(1)
        self._receivers: dict[int, Receiver] = {}
        self._outbox: deque[worker_pb2.DecodeRequest] = deque()
        self._last_size = 0  # of the outbox's last message
        self._has_mail = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def submit(self, request: Request, receiver: Receiver, *, hold: bool) -> int:
        handle = next(self._handles)
        self._message().submissions.append(request_to_wire(request, handle, hold=hold))
        self._last_size += len(request.prompt.token_ids) + len(request.output_token_ids) + len(request.sampling.grammar)
        self._receivers[handle] = receiver
        return handle

    def hint(self, handle: int, stored_tokens: int, cached_tokens: int, ended: bool) -> None:
        self._message().hints.add(handle=handle, stored_tokens=stored_tokens, cached_tokens=cached_tokens, ended=ended)

    def release(self, handle: int) -> None:
        """Stops the sequence, unless it has ended. Its receiver hears no more."""
        if self._receivers.pop(handle, None):
            self._message().aborts.append(handle)

    def _message(self) -> worker_pb2.DecodeRequest:
        if not self._outbox or self._last_size > _MESSAGE_SIZE:
            self._outbox.append(worker_pb2.DecodeRequest())
            self._last_size = 0
            self._has_mail.set()
        return self._outbox[-1]

    async def _run(self) -> None:
        call = worker_pb2_grpc.DecodeServiceStub(self.worker.channel).Decode(metadata=self.worker.metadata)
        writer = asyncio.create_task(self._write(call))
        reason = "it ended the stream"
        try:
            async with self.worker.calling():
                async for message in call:
                    self._deliver(message)
        except RequestError as error:
            reason = error.message
        except Exception:  # its sequences must not be left waiting
            reason = "its reply could not be read"
            log.exception(reason, address=self.worker.address)
        finally:
            self.is_open = False
            writer.cancel()
            call.cancel()
        if self.worker.is_usable:
            self.worker.lose(reason)
        receivers, self._receivers = self._receivers, {}
        for receiver in receivers.values():
            receiver.lose(reason)

    async def _write(self, call: grpc.aio.StreamStreamCall) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the reader gets the same news
            while True:
                await self._has_mail.wait()
                self._has_mail.clear()
                while self._outbox:
                    await call.write(self._outbox.popleft())

    def _deliver(self, message: worker_pb2.DecodeResponse) -> None:
        for handle, output in outputs_from_wire(message):
            is_last = output.finish_reason or output.error
            if receiver := self._receivers.pop(handle, None) if is_last else self._receivers.get(handle):
                receiver.receive(output)
