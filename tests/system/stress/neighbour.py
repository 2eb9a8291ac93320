"""Ordinary streams, one after another, in a process of their own so that building a large request cannot delay them.

They alternate between gRPC and HTTP, and between the cases' tenant and another. Waiting for a first token counts too.
For each line that the process reads, it writes one with the longest pause and the errors since the line before.
"""

import asyncio
import contextlib
import itertools
import json
import sys
import time

import aiohttp

from kvrelay import AsyncClient, RequestError
from tests.system.stress.case import API_KEY, OTHER_TENANTS_KEY

_PROMPT = "Once upon a time"
_OPTIONS = {"max_tokens": 256, "ignore_eos": True, "temperature": 0}
_SILENT_SECONDS = 60


class Neighbour:
    """The stress run's handle on the process."""

    def __init__(self, process):
        self._process = process

    @classmethod
    @contextlib.asynccontextmanager
    async def start(cls, door):
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", __name__, door.address, door.http_url, **pipes
        )
        try:
            yield cls(process)
        finally:
            process.stdin.close()
            await process.wait()

    async def report(self):
        """The longest pause in seconds, and the errors. It waits for a token, so a pause under way counts in full."""
        self._process.stdin.write(b"\n")
        return json.loads(await self._process.stdout.readline())


class _Streams:
    def __init__(self):
        self._longest_pause = 0.0
        self._errors = set()
        self._last_token_at = time.monotonic()
        self._token_came = asyncio.Event()

    async def run(self, address, http_url):
        async with (
            AsyncClient(address, api_key=API_KEY) as same_tenant,
            AsyncClient(address, api_key=OTHER_TENANTS_KEY) as other_tenant,
            aiohttp.ClientSession(http_url, raise_for_status=True) as http,
        ):
            for client, key in itertools.cycle([(same_tenant, OTHER_TENANTS_KEY), (other_tenant, API_KEY)]):
                try:
                    async for _ in client.stream(_PROMPT, **_OPTIONS):
                        self._note_token()
                    await self._stream_over_http(http, key)
                except (RequestError, aiohttp.ClientError) as error:
                    self._errors.add(str(error))
                    await asyncio.sleep(0.1)

    async def report(self):
        self._token_came.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._token_came.wait(), _SILENT_SECONDS)
        self._note_token()
        report = self._longest_pause, sorted(self._errors)
        self._longest_pause, self._errors = 0.0, set()
        return report

    async def _stream_over_http(self, http, key):
        body = {"prompt": _PROMPT, "stream": True, **_OPTIONS}
        async with http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"}) as response:
            async for line in response.content:
                if line.startswith(b'data: {"error"'):
                    self._errors.add(line.decode())
                elif line.startswith(b"data: {"):
                    self._note_token()

    def _note_token(self):
        now = time.monotonic()
        self._longest_pause = max(self._longest_pause, now - self._last_token_at)
        self._last_token_at = now
        self._token_came.set()


async def _main(address, http_url):
    streams = _Streams()
    async with asyncio.TaskGroup() as tasks:
        streaming = tasks.create_task(streams.run(address, http_url))
        while await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(await streams.report()), flush=True)
        streaming.cancel()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
