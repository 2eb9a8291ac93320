"""Stored responses, as the routes see them. Protobuf goes no further."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.api.responses.builder import BYTES_PER_SIZE, ResponseBuilder
from kvrelay.services.tokenizer.api.responses.ids import is_response_id
from kvrelay.services.tokenizer.api.responses.snapshot import Snapshot, Status
from kvrelay.services.tokenizer.api.responses.store_calls import StoreLink, StoreLinks
from kvrelay.services.tokenizer.steps import run_step
from kvrelay.shared.errors import Code, RequestError, invalid
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.runtime.logs import Logger
from kvrelay.v1 import response_store_pb2 as pb

log = Logger(__name__)

_STATUS_PREFIX = "RESPONSE_STATUS_"


@dataclass(frozen=True)
class Found:
    """What was read of a stored response. The parts that were not asked for are empty."""

    snapshot: Snapshot
    input: Sequence[bytes]
    output: Sequence[bytes]
    events: Sequence[bytes]
    num_events: int
    is_background: bool
    num_bytes: int
    handle: "Handle"


@dataclass(frozen=True)
class Handle:
    """One response in the store that has it. Its methods raise NOT_FOUND once it is gone."""

    link: StoreLink
    name: pb.ResponseName

    async def read(self, *, with_fields: bool = False, first_event: int | None = None) -> Found:
        request = pb.GetResponseRequest(name=self.name, with_fields=with_fields, first_event=first_event)
        with _explaining_not_found(self.name.id):
            return _found(self, await self.link.call("GetResponse", request))

    async def update(
        self, builder: ResponseBuilder, status: Status, events: list[bytes], first_event: int, lease_seconds: float
    ) -> Status:
        """Returns the stored status, which differs if the response had ended in the store.

        The builder's output is read only if `status` says that it has ended.
        """

        def build() -> pb.UpdateResponseRequest:
            request = pb.UpdateResponseRequest(
                name=self.name, status=_to_wire(status), lease_seconds=lease_seconds, first_event=first_event
            )
            request.content.events.extend(events)
            if not status.is_running:
                request.content.outcome = builder.snapshot().outcome
                request.content.output.extend(builder.output())
            _check_size(request.content)
            return request

        size = sum(map(len, events)) // BYTES_PER_SIZE + (0 if status.is_running else builder.size)
        return _from_wire((await self.link.call("UpdateResponse", await run_step(size, build))).status)

    async def cancel(self) -> None:
        with _explaining_not_found(self.name.id):
            await self.link.call("CancelResponse", pb.CancelResponseRequest(name=self.name))


class StoredResponses:
    """The front door's way to stored responses. It belongs to the event loop."""

    def __init__(self, stores: Sequence[str], dialer: Dialer, registry: CollectorRegistry, *, is_on: bool) -> None:
        names = [name for name in stores if name != "none"]
        self.is_on = is_on and bool(names)
        self._why_off = "--store none" if is_on else "--no-store-responses"
        self._links = StoreLinks(names, dialer)
        help = "Responses that were answered but could not be stored."
        self._unstored = Counter("kvrelay_unstored_responses", help, registry=registry)

    def require(self, param: str) -> None:
        if not self.is_on:
            raise invalid(f"{param} needs stored responses, and this server has {self._why_off}", param)

    async def put(self, builder: ResponseBuilder, previous: Handle | None, lease_seconds: float = 0) -> Handle:
        """Prefers the store of the previous response. A running response is stored with its events so far."""
        name = pb.ResponseName(tenant=builder.run.caller.tenant, id=builder.id)
        events = builder.take_events() if builder.status.is_running else []

        def build() -> pb.PutResponseRequest:
            snapshot = builder.snapshot()
            request = pb.PutResponseRequest(name=name, status=_to_wire(builder.status), lease_seconds=lease_seconds)
            content = request.content
            content.settings, content.outcome = snapshot.settings, snapshot.outcome
            content.input.extend(builder.input)
            content.output.extend(builder.output())
            content.events.extend(events)
            _check_size(content)
            return request

        input_size = len(builder.input) + sum(map(len, builder.input)) // BYTES_PER_SIZE
        request = await run_step(builder.size + input_size, build)
        return Handle(await self._links.put(request, previous.link if previous else None), name)

    async def keep_if_possible(self, builder: ResponseBuilder, previous: Handle | None) -> None:
        """An answer is worth having even if it cannot be stored. It then says `store: false`."""
        if not builder.is_stored:
            return
        try:
            await self.put(builder, previous)
        except RequestError as error:
            builder.is_stored = False
            self._unstored.inc()
            log.debug("a response was not stored", request_id=builder.run.caller.request_id, error=error.message)

    async def find(
        self,
        tenant: str,
        response_id: str,
        param: str | None = None,
        *,
        with_fields: bool = False,
        with_input: bool = False,
        with_output: bool = False,
    ) -> Found:
        """Raises NOT_FOUND, naming `param`. Another tenant's response is as absent as one that never was."""
        if not self.is_on:
            raise RequestError(Code.NOT_FOUND, f"no response is stored, as this server has {self._why_off}", param)
        if is_response_id(response_id):
            name = pb.ResponseName(tenant=tenant, id=response_id)
            request = pb.GetResponseRequest(
                name=name, with_fields=with_fields, with_input=with_input, with_output=with_output
            )
            if answer := await self._links.find(request):
                link, reply = answer
                return _found(Handle(link, name), reply)
        raise _not_found(response_id, param)

    async def delete(self, tenant: str, response_id: str) -> None:
        handle = (await self.find(tenant, response_id)).handle
        with _explaining_not_found(response_id):
            await self._links.delete_everywhere(handle.name, handle.link)

    def close(self) -> None:
        self._links.close()


def _found(handle: Handle, reply: pb.GetResponseResponse) -> Found:
    content = reply.content
    return Found(
        snapshot=Snapshot(_from_wire(reply.status), content.settings, content.outcome),
        input=content.input,
        output=content.output,
        events=content.events,
        num_events=reply.num_events,
        is_background=reply.is_background,
        num_bytes=reply.ByteSize(),
        handle=handle,
    )


def _check_size(content: pb.ResponseContent) -> None:
    if content.ByteSize() > (limit := limits.MAX_STORED_RESPONSE_BYTES):
        raise invalid(f"the response and its conversation are past the {limit >> 20} MiB that can be stored")


def _not_found(response_id: str, param: str | None = None) -> RequestError:
    reasons = "it was never stored, was deleted, has expired or was evicted, or its store has restarted"
    return RequestError(Code.NOT_FOUND, f"the response {response_id[:64]!r} was not found: {reasons}", param)


@contextlib.contextmanager
def _explaining_not_found(response_id: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if error.code is Code.NOT_FOUND:
            raise _not_found(response_id) from None
        raise


def _to_wire(status: Status) -> str:
    return _STATUS_PREFIX + status.name


def _from_wire(status: int) -> Status:
    return Status[pb.ResponseStatus.Name(status).removeprefix(_STATUS_PREFIX)]
