"""Stored responses in memory: each tenant's apart, within one budget, for a limited time.

They are not pages. A page can be computed again, so KV traffic and flushes may drop it within seconds, and it never
changes. Neither holds for a response.

Each response holds its whole conversation, so none depends on another that may expire or be deleted. That would take
room in the square of a conversation's length, so a tenant's equal byte strings are kept once, and counted by reference.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from kvrelay.shared.errors import Code, RequestError, invalid
from kvrelay.shared.settings import format_size
from kvrelay.v1 import response_store_pb2 as pb

RUNNING = (pb.RESPONSE_STATUS_QUEUED, pb.RESPONSE_STATUS_IN_PROGRESS)

# These are what Python's objects take, beside the bytes themselves.
_RESPONSE_BYTES = 768
_STRING_BYTES = 160
_REFERENCE_BYTES = 8


@dataclass(slots=True)
class Content:
    """See ResponseContent in response_store.proto."""

    settings: bytes = b""
    outcome: bytes = b""
    input: list[bytes] = field(default_factory=list)
    output: list[bytes] = field(default_factory=list)
    events: list[bytes] = field(default_factory=list)

    def strings(self) -> Iterator[bytes]:
        yield from (self.settings, self.outcome, *self.input, *self.output, *self.events)


@dataclass(slots=True)
class Response:
    status: pb.ResponseStatus
    content: Content
    is_background: bool
    written_at: float
    lease_seconds: float


@dataclass(slots=True)
class _SharedString:
    data: bytes
    num_references: int = 0


class _Account:
    """One tenant's responses, and the byte strings that they share."""

    def __init__(self) -> None:
        self.responses: OrderedDict[str, Response] = OrderedDict()  # The one written longest ago is first.
        self.used_bytes = 0
        self._strings: dict[bytes, _SharedString] = {}

    def add(self, response_id: str, response: Response) -> None:
        content = response.content
        content.settings, content.outcome = self.share([content.settings, content.outcome])
        content.input, content.output, content.events = map(self.share, (content.input, content.output, content.events))
        self.responses[response_id] = response
        self.used_bytes += _RESPONSE_BYTES

    def remove(self, response_id: str) -> None:
        self.release(self.responses.pop(response_id).content.strings())
        self.used_bytes -= _RESPONSE_BYTES

    def share(self, strings: Sequence[bytes]) -> list[bytes]:
        """Takes a reference to each string, and returns the copies to keep."""
        kept = []
        for data in strings:
            if (shared := self._strings.get(data)) is None:
                shared = self._strings[data] = _SharedString(data)
                self.used_bytes += len(data) + _STRING_BYTES
            shared.num_references += 1
            kept.append(shared.data)
        self.used_bytes += len(kept) * _REFERENCE_BYTES
        return kept

    def release(self, strings: Iterable[bytes]) -> None:
        for data in strings:
            shared = self._strings[data]
            shared.num_references -= 1
            self.used_bytes -= _REFERENCE_BYTES
            if not shared.num_references:
                del self._strings[data]
                self.used_bytes -= len(data) + _STRING_BYTES


class Shelf:
    """Owns all stored responses. Only the event loop may use it. A response that it lacks raises NOT_FOUND."""

    def __init__(
        self,
        capacity_bytes: int,
        keep_seconds: float,
        on_eviction: Callable[[], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._on_eviction = on_eviction
        self._capacity_bytes = capacity_bytes
        self._keep_seconds = keep_seconds
        self._clock = clock
        self._accounts: dict[str, _Account] = {}

    def __len__(self) -> int:
        return sum(len(account.responses) for account in self._accounts.values())

    @property
    def used_bytes(self) -> int:
        return sum(account.used_bytes for account in self._accounts.values())

    def put(
        self, tenant: str, response_id: str, status: pb.ResponseStatus, content: Content, lease_seconds: float
    ) -> None:
        """Takes over `content`. What would have to evict itself in the end is refused before it evicts anything."""
        size = _size_alone(content)
        # Another tenant gives way only while it holds more than this one.
        held_by_others = sum(min(other.used_bytes, size) for name, other in self._accounts.items() if name != tenant)
        if size + held_by_others <= self._capacity_bytes:
            account = self._accounts.setdefault(tenant, _Account())
            if response_id not in account.responses:
                account.add(response_id, Response(status, content, status in RUNNING, self._clock(), lease_seconds))
                self._make_room()
            if response_id in account.responses:
                return
        budget = f"the store's --response-bytes, {format_size(self._capacity_bytes)}"
        raise RequestError(Code.RESOURCE_EXHAUSTED, f"the response is past its tenant's share of {budget}")

    def get(self, tenant: str, response_id: str) -> Response:
        account, now = self._accounts.get(tenant), self._clock()
        response = account.responses.get(response_id) if account else None
        if response is None or self._has_expired(response, now):
            raise RequestError(Code.NOT_FOUND, "the store has no such response")
        if response.status in RUNNING and now > response.written_at + response.lease_seconds:
            response.status = pb.RESPONSE_STATUS_ABANDONED
        return response

    def update(
        self,
        tenant: str,
        response_id: str,
        status: pb.ResponseStatus,
        news: Content,
        *,
        first_event: int,
        lease_seconds: float,
    ) -> pb.ResponseStatus:
        """Returns the status, which is not the one given if the response had ended already."""
        response = self.get(tenant, response_id)
        if response.status not in RUNNING:
            return response.status
        account, content = self._accounts[tenant], response.content
        if first_event > len(content.events):
            raise invalid(f"the events start at {first_event}, but the store has only {len(content.events)}")
        content.events += account.share(news.events[len(content.events) - first_event :])
        if news.outcome:
            account.release([content.outcome])
            (content.outcome,) = account.share([news.outcome])
        if news.output:
            account.release(content.output)
            content.output = account.share(news.output)
        response.status, response.written_at, response.lease_seconds = status, self._clock(), lease_seconds
        account.responses.move_to_end(response_id)
        self._make_room()
        return self.get(tenant, response_id).status

    def cancel(self, tenant: str, response_id: str) -> None:
        response = self.get(tenant, response_id)
        if response.status in RUNNING:
            response.status = pb.RESPONSE_STATUS_CANCELLED

    def delete(self, tenant: str, response_id: str) -> None:
        self.get(tenant, response_id)
        self._remove(tenant, response_id)

    def expire(self) -> None:
        """Frees the responses whose time is over. Reads never see them, whether this has run or not."""
        now = self._clock()
        for tenant, account in list(self._accounts.items()):
            while account.responses:
                response_id, oldest = next(iter(account.responses.items()))
                if not self._has_expired(oldest, now):
                    break
                self._remove(tenant, response_id)

    def _has_expired(self, response: Response, now: float) -> bool:
        return now > response.written_at + self._keep_seconds

    def _make_room(self) -> None:
        """The tenant that holds the most gives way, so that no tenant can push out another's fair share."""
        while self.used_bytes > self._capacity_bytes:
            tenant = max(self._accounts, key=lambda name: self._accounts[name].used_bytes)
            self._remove(tenant, next(iter(self._accounts[tenant].responses)))
            self._on_eviction()

    def _remove(self, tenant: str, response_id: str) -> None:
        account = self._accounts[tenant]
        account.remove(response_id)
        if not account.responses:
            del self._accounts[tenant]


def _size_alone(content: Content) -> int:
    """What an account holds if this is its only response."""
    strings = list(content.strings())
    return _RESPONSE_BYTES + len(strings) * _REFERENCE_BYTES + sum(len(data) + _STRING_BYTES for data in set(strings))
