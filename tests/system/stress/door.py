"""The front door as the cases see it: its routes and fields, and requests sent as raw bytes."""

import asyncio
import contextlib
import io
import re
from dataclasses import dataclass

import aiohttp
import grpc
import orjson
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from kvrelay.v1 import adapters_pb2, admin_pb2, inference_pb2
from tests.support.scripted_door import scripted_door
from tests.system.stress.case import API_KEY, Outcome, Request, Verdict

RPCS = {
    method.name: method
    for proto in (inference_pb2, admin_pb2, adapters_pb2)
    for service in proto.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}

_HANG_SECONDS = 300  # The longest case generates 200,000 tokens, which takes two minutes on two cores.
_RESPONSE_ENDING = re.compile(r"^event: response\.(completed|incomplete)\n.*\n\n\Z", re.MULTILINE)
_STREAM_ENDINGS = ("data: [DONE]\n\n", 'data: {"type":"message_stop"}\n\n')
_TAIL_BYTES = 4096
_REFUSAL_CODES = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
}


@dataclass(frozen=True)
class Field:
    route: str
    path: tuple[str, ...]  # These are the names from the request down to the field. Lists add none.
    is_boolean: bool
    is_single_message: bool  # It is no more than the fields inside it.


async def read_openapi():
    """From a front door without workers, so that cases can be listed before any service starts."""
    async with scripted_door() as door:
        return await (await door.http.get("/openapi.json")).json()


def list_fields(openapi):
    """Every field of every request, from the OpenAPI description and the protobuf descriptors."""
    schemas = openapi["components"]["schemas"]
    for route, calls in openapi["paths"].items():
        if "requestBody" in calls.get("post", {}):
            body = calls["post"]["requestBody"]["content"]["application/json"]["schema"]
            yield from _json_fields(route, (), body, schemas)
    for route, method in RPCS.items():
        yield from _protobuf_fields(route, (), method.input_type)


def _json_fields(route, path, schema, schemas):
    for form in schema.get("anyOf", [schema]):
        if "items" in form:
            yield from _json_fields(route, path, form["items"], schemas)
        elif "$ref" in form:
            for name, inner in schemas[form["$ref"].rpartition("/")[2]]["properties"].items():
                types = {each.get("type", "message") for each in inner.get("anyOf", [inner])} - {"null"}
                yield Field(route, (*path, name), types == {"boolean"}, types == {"message"})
                yield from _json_fields(route, (*path, name), inner, schemas)


def _protobuf_fields(route, path, message):
    for field in message.fields:
        is_message = bool(field.message_type) and not field.message_type.GetOptions().map_entry
        is_boolean = field.type == FieldDescriptor.TYPE_BOOL
        yield Field(route, (*path, field.name), is_boolean, is_message and field.has_presence)
        if is_message:
            yield from _protobuf_fields(route, (*path, field.name), field.message_type)


def encode(route, body, **headers):
    """A request from a dict, as JSON or as the RPC's message."""
    if route in RPCS:
        data = GetMessageClass(RPCS[route].input_type)(**body).SerializeToString()
    else:
        data = orjson.dumps(body, option=orjson.OPT_NON_STR_KEYS)
    return Request(route, data, tuple((name.replace("_", "-"), value) for name, value in headers.items()))


class Door:
    """Owns the connections to one front door. It reads replies to their end, and keeps only how they ended."""

    def __init__(self, process, http, channel):
        self.process = process
        self._http = http
        self._channel = channel

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(cls, process):
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        async with (
            aiohttp.ClientSession(process.http_url, timeout=aiohttp.ClientTimeout()) as http,
            grpc.aio.insecure_channel(process.address, options) as channel,
        ):
            yield cls(process, http, channel)

    async def send(self, request, leave_after=None):
        headers = {"authorization": f"Bearer {API_KEY}", **dict(request.headers)}
        try:
            async with asyncio.timeout(leave_after or _HANG_SECONDS):
                return await (self._call if request.route in RPCS else self._fetch)(request, headers)
        except TimeoutError:
            return Outcome(Verdict.LEFT if leave_after else Verdict.HUNG)
        except aiohttp.ClientError as error:
            return Outcome(Verdict.FAILED, repr(error))

    async def read(self, request):
        """The whole reply to a POST, for a case that goes on from it."""
        headers = {"authorization": f"Bearer {API_KEY}"}
        async with self._http.post(request.route, data=io.BytesIO(request.data), headers=headers) as response:
            return await response.read()

    async def _fetch(self, request, headers):
        method, data = ("GET", None) if request.data is None else ("POST", io.BytesIO(request.data))
        headers["content-type"] = "application/json"
        async with self._http.request(method, request.route, data=data, headers=headers) as response:
            tail = b""
            async for chunk in response.content.iter_any():
                tail = (tail + chunk[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        text = tail.decode(errors="replace")
        if response.status != 200:
            return Outcome(Verdict.REFUSED if 400 <= response.status < 499 else Verdict.FAILED, text)
        if error := re.search(r'^data: (\{(?:"type":"error",)?"error".*)', text, re.MULTILINE):
            is_refusal = orjson.loads(error[1])["error"]["type"] in ("invalid_request_error", "rate_limit_error")
            return Outcome(Verdict.REFUSED if is_refusal else Verdict.FAILED, error[1])
        if response.content_type == "text/event-stream" and not (
            text.endswith(_STREAM_ENDINGS) or _RESPONSE_ENDING.search(text)
        ):
            return Outcome(Verdict.FAILED, "the stream was cut short")
        return Outcome(Verdict.SERVED)

    async def _call(self, request, headers):
        method = RPCS[request.route]
        # On the wire, a single reply is a stream of one.
        start = self._channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")
        call = start(request.data, metadata=tuple(headers.items()))
        try:
            async for _ in call:
                pass
        except grpc.aio.AioRpcError as error:
            return Outcome(Verdict.REFUSED if error.code() in _REFUSAL_CODES else Verdict.FAILED, error.details())
        finally:
            call.cancel()
        return Outcome(Verdict.SERVED)
