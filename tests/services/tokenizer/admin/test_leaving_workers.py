"""A worker's channel is closed under the calls of the admin's loops, as when DNS drops the worker."""

import asyncio
import contextlib

import pytest
from prometheus_client import CollectorRegistry

from kvrelay.services.tokenizer.admin import sizing as sizing_module
from kvrelay.services.tokenizer.admin.events import CacheEvents
from kvrelay.services.tokenizer.admin.sizing import Sizing
from kvrelay.services.tokenizer.admin.stores import Stores
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.v1 import worker_pb2
from tests.support.fake_workers import FakeWorker
from tests.support.fleet_rig import fleet_of


@pytest.fixture
def leaving():
    """A worker whose journals never answer. Its `asked` is set once one has been called."""
    worker = FakeWorker("decode")
    worker.asked = asyncio.Event()

    async def hang(request, context):
        worker.asked.set()
        await asyncio.Event().wait()

    worker.ReadPageUses = worker.ReadPoolChanges = hang
    return worker


async def close_during_call(fleet, worker):
    await asyncio.wait_for(worker.asked.wait(), 60)
    await next(each for each in fleet.workers() if each.address == worker.address).close()


async def test_the_other_workers_uses_are_still_read(leaving, monkeypatch):
    async def one_use(request, context):
        return worker_pb2.ReadPageUsesResponse(uses=[worker_pb2.PageUse(prompt_tokens=1)])

    monkeypatch.setattr(sizing_module, "_POLL_SECONDS", 0.01)
    staying = FakeWorker("decode")
    staying.ReadPageUses = one_use
    async with fleet_of(leaving, staying) as fleet, asyncio.timeout(60):
        sizing = Sizing(fleet, Stores(("none",), Dialer(), fleet), CollectorRegistry())
        following = asyncio.create_task(sizing.follow())
        await close_during_call(fleet, leaving)
        while (await sizing.report()).prompt_tokens < 3:
            await asyncio.sleep(0.01)
        assert following.cancel()


async def test_a_subscription_goes_on_and_names_the_worker_as_unreachable(leaving):
    async with fleet_of(leaving) as fleet:
        events = CacheEvents(fleet, Stores(("none",), Dialer(), fleet), asyncio.Event())
        async with contextlib.aclosing(events.subscribe(follow=True)) as stream:
            scheme, _ = await asyncio.gather(anext(stream), close_during_call(fleet, leaving))
            assert (scheme.kind, (await anext(stream)).unreachable) == ("scheme", [leaving.address])
