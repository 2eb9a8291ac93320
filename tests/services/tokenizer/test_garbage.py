"""The front door collects reference cycles rarely, so a request that left its prompt in one would be a leak."""

import asyncio
import contextlib
import gc
from unittest import mock

import aiohttp
import pytest

from kvrelay import AsyncClient
from kvrelay.services.tokenizer import main
from kvrelay.services.tokenizer.fleet.prefill_call import PrefillCall
from kvrelay.services.tokenizer.job import Job
from kvrelay.services.tokenizer.settings import TokenizerSettings
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.models.kind import read_kind
from kvrelay.shared.request import Prompt
from tests.support.fake_workers import FakeWorker, until
from tests.support.models import tiny_model
from tests.support.programs import free_port
from tests.support.prompts import random_prompt
from tests.support.scripted_door import cached_model


@contextlib.asynccontextmanager
async def door_of(prefill, decode):
    ports = {"port": free_port(), "http_port": free_port()}
    settings = TokenizerSettings(prefill=(prefill.address,), decode=(decode.address,), max_requests=4, **ports)
    model = cached_model(model=str(tiny_model()), served_model_name="tiny", chat_template=None)
    with mock.patch.object(main, "load_model", lambda _: model):
        server, pipeline, _ = main.assemble(settings)
    async with contextlib.AsyncExitStack() as exits:
        for part, end in ((prefill, prefill.die), (decode, decode.die), (pipeline.fleet, pipeline.fleet.close)):
            await part.start()
            exits.push_async_callback(end)
        await exits.enter_async_context(server.listening())
        await until(lambda: pipeline.fleet.ready)
        yield (
            await exits.enter_async_context(AsyncClient(f"127.0.0.1:{settings.port}")),
            await exits.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{settings.http_port}")),
        )


@pytest.fixture
def no_collections():
    """Also hides older objects from `gc.get_objects`."""
    gc.freeze()
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


def held():
    return [type(each).__name__ for each in gc.get_objects() if type(each) in (Job, Prompt, PrefillCall)]


async def test_a_request_that_ends_is_refused_or_is_cancelled_leaves_no_prompt_behind(no_collections):
    kind = read_kind(tiny_model(), TokenizerSettings())
    prefill, decode = (FakeWorker(role, kind=kind) for role in ("prefill", "decode"))
    full = RequestError(Code.RESOURCE_EXHAUSTED, "full")
    async with door_of(prefill, decode) as (client, http):
        for seed, (n, decode.error, status) in enumerate(
            [(2, None, 200), (1, full, 429), (3, full, 429), (5, None, 429)]
        ):
            body = {"prompt": random_prompt(seed, 600), "max_tokens": 2, "n": n}
            async with http.post("/v1/completions", json=body) as response:
                assert response.status == status
            with contextlib.nullcontext() if status == 200 else pytest.raises(RequestError):
                await client.generate_batch([body["prompt"]] * n, max_tokens=2)
        prefill.progress = asyncio.Queue()
        call = asyncio.create_task(client.generate(random_prompt(9, 600)))
        await until(lambda: prefill.num_open_prefills)
        call.cancel()
        with contextlib.suppress(AssertionError):
            await until(lambda: not prefill.num_open_prefills and not held(), seconds=10)
        assert held() == []
