"""The ports' limits, as a client of the front door sees them."""

import asyncio
import dataclasses
import json

import pytest

from kvrelay.services.tokenizer import main
from kvrelay.shared.rpc.limits import limits_for
from tests.support.scripted_door import scripted_door


@pytest.mark.parametrize(
    ("limit", "status", "cause"),
    [({"body_stall_seconds": 0.5}, 408, "stopped arriving"), ({"upload_bytes": 200_000}, 429, "too many large")],
)
async def test_a_body_that_never_ends_is_refused_in_openais_shape(monkeypatch, limit, status, cause):
    limits = dataclasses.replace(limits_for(0, 1 << 20), sweep_seconds=0.01, **limit)
    monkeypatch.setattr(main, "limits_for", lambda *_: limits)
    async with scripted_door() as door:
        reader, writer = await asyncio.open_connection("127.0.0.1", door.sdk.base_url.port)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 900000\r\n\r\n" + bytes(300_000))
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
        assert int(head.split()[1]) == status
        assert cause in json.loads(body)["error"]["message"]
        assert (await door.sdk.completions.create(model="tiny", prompt="hello")).choices
