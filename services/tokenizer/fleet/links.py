"""How fast one worker's store reads from each other store, and when a slow link is due to be tried again."""

import math
import time
from collections.abc import Container, Mapping
from dataclasses import dataclass

_RECOVERING = 1.1  # A rate that has grown by this factor is on its way up, since a store reports an average.


@dataclass(slots=True)
class _Link:
    rate: float
    probe_at: float  # From this time on, a request may use the link however slow it is.
    awaits_measurement: bool = False  # A request has been sent over it that may not move any page.


class Links:
    """The links of one worker's store, by peer address. It lives on the front door's event loop.

    Only traffic measures a link, so one that the router avoids would stay slow for ever. It therefore gets a probe,
    that is one ordinary request, every `retry_seconds`. A store forgets a slow rate after a while, and this does not:
    that would send all requests over the link at once. A peer that has failed needs no probe, as the store retries it.
    """

    def __init__(self, retry_seconds: float) -> None:
        self._retry_seconds = retry_seconds
        self._links: dict[str, _Link] = {}

    def rate(self, address: str) -> float:
        """In tokens a second. It is zero if the peer has failed, and infinite until there is a measurement."""
        return link.rate if (link := self._links.get(address)) else math.inf

    def is_probe_due(self, address: str) -> bool:
        link = self._links.get(address)
        return link is not None and link.rate > 0 and time.monotonic() >= link.probe_at

    def note_probe(self, address: str, *, moves_pages: bool) -> None:
        """A probe that is not known to move pages counts only once a new rate shows that it did."""
        link = self._links[address]
        link.awaits_measurement = not moves_pages
        if moves_pages:
            link.probe_at = time.monotonic() + self._retry_seconds

    def hear(self, rates: Mapping[str, float], known_addresses: Container[str]) -> None:
        """Takes a heartbeat's rates, and forgets the stores that have left the fleet."""
        now = time.monotonic()
        for address, rate in rates.items():
            link = self._links.setdefault(address, _Link(rate, probe_at=now + self._retry_seconds))
            if rate == link.rate:
                continue
            if rate > _RECOVERING * link.rate > 0:
                link.probe_at = now
            elif link.awaits_measurement:
                link.probe_at = now + self._retry_seconds
            link.rate, link.awaits_measurement = rate, False
        for address, link in list(self._links.items()):
            has_come_back = not link.rate and address not in rates
            if has_come_back or address not in known_addresses:
                del self._links[address]
