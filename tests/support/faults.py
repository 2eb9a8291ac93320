"""The faults of a chaos run: what happens to a process, or to the connections between two."""

import asyncio
import itertools
import time
from dataclasses import dataclass
from enum import StrEnum

from tests.support.proxy import Direction, Proxy

_REDIAL_SECONDS = 180


class Kind(StrEnum):
    KILL = "kill"
    FREEZE = "freeze"
    RESTART = "restart"
    CUT = "cut"
    SILENCE = "silence"
    SILENCE_REQUESTS = "silence requests"
    SILENCE_REPLIES = "silence replies"


PROCESS_KINDS = (Kind.KILL, Kind.FREEZE, Kind.RESTART)
_SILENCED = {
    Kind.SILENCE: Direction.BOTH,
    Kind.SILENCE_REQUESTS: Direction.REQUESTS,
    Kind.SILENCE_REPLIES: Direction.REPLIES,
}
ROUTE_KINDS = (Kind.CUT, *_SILENCED)


@dataclass(frozen=True)
class Route:
    """The way from one service to another, through a proxy."""

    name: str
    proxy: Proxy
    has_heartbeats: bool = True  # Without them, the caller dials again only when it has something to send.


def deal_faults(rng, targets, kinds):
    """Endless (target, kind) pairs. Every target meets every kind before any meets one twice."""
    order = rng.sample(targets, len(targets))
    for shift in itertools.count():
        block = [(target, kinds[(place + shift) % len(kinds)]) for place, target in enumerate(order)]
        yield from rng.sample(block, len(block))


async def inflict(target, kind, freeze_seconds):
    """Returns when the fault has healed."""
    if kind in ROUTE_KINDS:
        await _break_route(target, kind)
        return
    assert target.running, f"{target.popen.args} ended by itself, with {target.popen.returncode}"
    if kind is Kind.FREEZE:
        target.freeze()
        await asyncio.sleep(freeze_seconds)
        target.thaw()
        return
    if kind is Kind.KILL:
        target.kill()
    else:
        target.popen.terminate()
        status = await asyncio.to_thread(target.popen.wait, 90)
        assert status == 0, f"{target.popen.args} ended with {status} on SIGTERM"
    await asyncio.to_thread(target.start().wait_ready)


async def _break_route(route, kind):
    num_accepted, deadline = route.proxy.num_accepted, time.monotonic() + _REDIAL_SECONDS
    if kind is Kind.CUT:
        route.proxy.cut()
    else:
        route.proxy.silence(_SILENCED[kind])
    while route.has_heartbeats and route.proxy.num_accepted == num_accepted:
        assert time.monotonic() < deadline, f"{route.name} was not dialled again"
        await asyncio.sleep(0.05)
