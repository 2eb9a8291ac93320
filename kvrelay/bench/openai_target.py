"""Requests to an OpenAI-compatible `/completions` that takes token ids and `ignore_eos`, as vLLM's and SGLang's do."""

import contextlib
import ssl
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import orjson

from kvrelay.bench.sampling import ENDLESS_SCHEMA
from kvrelay.bench.settings import BenchSettings
from kvrelay.bench.target import ReportedUsage, Result, ServedModel, TargetError
from kvrelay.bench.workloads import Request
from kvrelay.shared.errors import StartupError

_MAX_EVENT_BYTES = 64 << 20  # vLLM's first event repeats the prompt's ids.


class _HttpError(TargetError):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"HTTP {status}: {_message(body)}")
        self.status = status


class OpenAiTarget:
    """A `Target` that owns one HTTP session. Create and use it on one event loop."""

    def __init__(self, settings: BenchSettings) -> None:
        self._url = settings.url
        self._models = settings.model
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=_tls_context(settings)),
            headers={"Content-Type": "application/json", **dict(settings.dialer().metadata)},
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            read_bufsize=_MAX_EVENT_BYTES // 2,
        )

    async def describe(self) -> ServedModel:
        try:
            async with self._call("GET", "models", timeout=aiohttp.ClientTimeout(30)) as response:
                model = orjson.loads(await response.read())["data"][0]
                return ServedModel(model["id"], max_model_len=model.get("max_model_len"))
        except _HttpError as error:
            if self._models and error.status == 404:  # Not every server lists its models.
                return ServedModel(self._models[0])
            raise

    def encode(self, request: Request) -> bytes:
        options = request.options
        body = {
            "model": request.model,
            "prompt": request.prompt.tolist(),
            "max_tokens": request.output_tokens,
            "temperature": request.temperature,
            "top_p": options.top_p,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if options.repetition_penalty is not None:
            body["repetition_penalty"] = options.repetition_penalty
        if options.logprobs is not None:
            body["logprobs"] = options.logprobs
        if options.json_schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "note", "schema": ENDLESS_SCHEMA}}
        return orjson.dumps(body)

    async def stream(self, payload: bytes, result: Result) -> ReportedUsage | None:
        usage: dict[str, Any] = {}
        has_ids = False
        async with self._call("POST", "completions", data=payload) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = orjson.loads(line[5:])
                if event.get("error"):
                    raise TargetError(_message(line[5:]))
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    has_ids = has_ids or choice.get("token_ids") is not None
                    if count := _count_tokens(choice, has_ids):
                        result.times.append(time.monotonic())
                        result.counts.append(count)
            if not usage:
                return None
            if not has_ids:  # Only the total is known, so it is spread evenly over the events.
                result.times = result.times or [time.monotonic()]
                result.counts = [usage["completion_tokens"] / len(result.times)] * len(result.times)
            result.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            return ReportedUsage(usage["prompt_tokens"], usage["completion_tokens"])

    async def aclose(self) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def _call(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, f"{self._url}/{path}", **options) as response:
                if response.status != 200:
                    raise _HttpError(response.status, await response.read())
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise TargetError(str(error) or type(error).__name__) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise TargetError(f"the answer to /{path} is not in OpenAI's format: {error!r}") from None


def _count_tokens(choice: dict[str, Any], has_ids: bool) -> int:
    """Without ids, an event counts as one token. One with no text is part of a character, or only ends the stream."""
    if has_ids:
        return len(choice.get("token_ids") or ())
    only_ends_stream = not choice["text"] and choice.get("finish_reason")
    return 0 if only_ends_stream else 1


def _message(body: bytes) -> str:
    try:
        return str(orjson.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body[:200].decode(errors="replace").strip()


def _tls_context(settings: BenchSettings) -> ssl.SSLContext | bool:
    if not (settings.tls_ca or settings.tls_cert):
        return True
    try:
        context = ssl.create_default_context(cafile=settings.tls_ca)
        if settings.tls_cert:
            context.load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        raise StartupError(f"cannot use the TLS files: {error}") from None
    return context
