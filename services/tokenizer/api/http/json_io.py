"""JSON in and out, and error bodies."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import orjson
from aiohttp import web
from pydantic import BaseModel, ValidationError

from kvrelay.services.tokenizer.api.http.fields import Body
from kvrelay.services.tokenizer.api.http.long_json import encode, encode_in_chunks
from kvrelay.services.tokenizer.auth import Access
from kvrelay.services.tokenizer.bounded_json import parse_body
from kvrelay.services.tokenizer.ignored import Ignored
from kvrelay.services.tokenizer.job import Caller
from kvrelay.services.tokenizer.limits import MAX_BODY_BYTES, ContextLengthError
from kvrelay.services.tokenizer.steps import Steps, run_step, run_steps
from kvrelay.shared.errors import Code, RequestError, invalid
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

T = TypeVar("T")
B = TypeVar("B", bound=Body)
Q = TypeVar("Q", bound=BaseModel)

_BYTES_PER_SIZE = 4  # Validating or converting this many bytes of a body is a step of size 1.
_MAX_SIZE_IN_ONE_PIECE = 1 << 16  # A reply that takes a larger step than this is sent in chunks.
STRICT_FIELDS = web.AppKey("strict_fields", bool)
_IGNORED = web.RequestKey("ignored", Ignored)
_STATUS_AND_TYPE = {
    Code.CANCELLED: (499, "cancelled"),
    Code.INVALID_ARGUMENT: (400, "invalid_request_error"),
    Code.DEADLINE_EXCEEDED: (504, "timeout_error"),
    Code.NOT_FOUND: (404, "invalid_request_error"),
    Code.ALREADY_EXISTS: (409, "invalid_request_error"),
    Code.PERMISSION_DENIED: (403, "permission_error"),
    Code.RESOURCE_EXHAUSTED: (429, "rate_limit_error"),
    Code.FAILED_PRECONDITION: (400, "invalid_request_error"),
    Code.INTERNAL: (500, "server_error"),
    Code.UNAVAILABLE: (503, "server_error"),
    Code.UNAUTHENTICATED: (401, "authentication_error"),
}

request_id: ContextVar[str] = ContextVar("request_id", default="")  # aiohttp gives each request a task of its own.


def json_response(content: Any, status: int = 200) -> web.Response:
    return web.Response(body=encode(content), status=status, content_type="application/json")


async def send_json(request: web.Request, content: Any, size: int) -> web.StreamResponse:
    """Answers with content that may be long. `size` is the size of a step that writes it all."""
    if size <= _MAX_SIZE_IN_ONE_PIECE:
        return await run_step(size, lambda: json_response(content))
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    try:
        async for chunk in encode_in_chunks(content, size):
            await response.write(chunk)
    except Exception as error:
        if not isinstance(error, ConnectionError):
            internal_error(request)
        if request.transport:  # The status has gone out, so only a broken connection can say that the reply is cut.
            request.transport.abort()
    return response


async def read_body(request: web.Request, kind: type[B]) -> B:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
    try:
        data = await _read_bytes(request)
    except web.RequestPayloadError:
        raise invalid("the body is cut short, or not encoded as its headers say") from None
    body = await run_steps(_parse(data.removeprefix(b"\xef\xbb\xbf"), kind))
    ignored, strict = ignored_of(request), request.app[STRICT_FIELDS]
    await convert(request, lambda: body.report_skipped(ignored, strict=strict))
    return body


def read_query(request: web.Request, kind: type[Q]) -> Q:
    try:
        return kind.model_validate(dict(request.query))
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        raise invalid(f"{name} is invalid: {problem['msg']}", name) from None


async def _read_bytes(request: web.Request) -> bytes:
    """Reads in small pieces. `request.read` unpacks a compressed body in pieces as large as the limit."""
    body = bytearray()
    async for piece in request.content.iter_any():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, len(body))
    return bytes(body)


async def convert(request: web.Request, read_from_body: Callable[[], T]) -> T:
    """Runs code that copies from a body that `read_body` gave, off the event loop if the body is large."""
    return await run_step(body_size(request), read_from_body)


def body_size(request: web.Request) -> int:
    """The size of a step that copies from the request's body."""
    return request.content.total_bytes // _BYTES_PER_SIZE


def _parse(data: bytes, kind: type[B]) -> Steps[B]:
    try:
        content = yield from parse_body(data)
    except orjson.JSONDecodeError as error:
        nearby = error.doc[max(0, error.pos - 80) : error.pos + 12]
        if number := re.search(r'"(\w+)"\s*:\s*-?(NaN|Infinity)', nearby):  # Python's json writes these.
            raise invalid(f"{number[1]} must be a finite number", number[1]) from None
        raise invalid(f"the body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise invalid("the body must be a JSON object")
    yield len(data) // _BYTES_PER_SIZE
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise _explain(error, content) from None


def _explain(error: ValidationError, content: Any) -> RequestError:
    """Names the field. Of a union's branches, the one that got furthest is taken to be the one meant."""
    problems = error.errors(include_url=False, include_input=False)
    problems = [problem for problem in problems if problem["loc"][0] == problems[0]["loc"][0]]
    problem = max(problems, key=lambda each: len(each["loc"]))
    path, node = "", content
    for step in problem["loc"][:-1] if problem["type"] == "missing" else problem["loc"]:
        if isinstance(node, list) and isinstance(step, int):
            path, node = f"{path}[{step}]", node[step]
        elif isinstance(node, dict) and step in node:  # Other steps name branches of unions.
            path, node = f"{path}.{str(step)[:100]}", node[step]
    if problem["type"] == "missing":
        path += f".{problem['loc'][-1]}"
    path = path.removeprefix(".")
    reasons = {"missing": "is required", "extra_forbidden": "is not supported"}
    return invalid(f"{path} {reasons.get(problem['type'], 'is invalid: ' + problem['msg'])}", path)


def ignored_of(request: web.Request) -> Ignored:
    """The list that the response's header will name."""
    return request.setdefault(_IGNORED, Ignored())


def caller_of(request: web.Request, access: Access) -> Caller:
    tenant = access.tenant(access.authorization(request.headers))
    return Caller(tenant, request_id.get(), request.headers.get("traceparent", ""), ignored_of(request))


def status_of(error: RequestError) -> int:
    status, _ = _STATUS_AND_TYPE[error.code]
    return status


def error_body(error: RequestError) -> dict[str, Any]:
    code, message = error.code.name.lower(), error.message.encode(errors="replace").decode()
    if error.code is Code.UNAUTHENTICATED:
        code = "invalid_api_key"
    elif error.code is Code.NOT_FOUND and error.param == "model":
        code = "model_not_found"
    elif error.code is Code.NOT_FOUND and error.param == "previous_response_id":
        code = "previous_response_not_found"
    elif isinstance(error, ContextLengthError):
        code = "context_length_exceeded"
        message += f" ({code})"  # LangChain looks for the code in the message.
    _, error_type = _STATUS_AND_TYPE[error.code]
    return {"error": {"message": message, "type": error_type, "param": error.param, "code": code}}


def internal_error(request: web.Request) -> RequestError:
    """Logs the exception being handled, and returns what to tell the client."""
    log.exception("a request failed", path=request.path, request_id=request_id.get())
    return RequestError(Code.INTERNAL, "internal error; see the front door's log")
