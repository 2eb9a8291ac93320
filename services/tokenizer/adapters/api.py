"""The admin calls for adapters, over gRPC and HTTP."""

from aiohttp import web
from pydantic import Field

from kvrelay.services.tokenizer.adapters.catalog import Catalog
from kvrelay.services.tokenizer.api.grpc.calls import Call, rpc
from kvrelay.services.tokenizer.api.http.fields import AdminBody
from kvrelay.services.tokenizer.api.http.json_io import json_response, read_body
from kvrelay.services.tokenizer.api.http.openapi import Route
from kvrelay.services.tokenizer.auth import Audience
from kvrelay.shared.lora.registry import Entry
from kvrelay.v1 import adapters_pb2 as pb


class LoadAdapterBody(AdminBody):
    """Admin: gives a LoRA adapter a name on the whole fleet, in place of whatever had that name."""

    labels = ("load_inplace",)

    lora_name: str
    lora_path: str = Field(description="A PEFT folder, or a Hugging Face id with an optional @revision.")
    pinned: bool = Field(False, description="Once it has a device slot, it keeps it.")


class UnloadAdapterBody(AdminBody):
    """Admin: removes an adapter's name. Running requests finish with it."""

    labels = ("lora_int_id", "lora_path")

    lora_name: str


def adapter_routes(catalog: Catalog) -> list[Route]:
    def reply(entry: Entry) -> web.Response:
        return json_response({"lora_name": entry.name, "lora_path": entry.path, "id": entry.id, "pinned": entry.pinned})

    async def load(request: web.Request) -> web.Response:
        body = await read_body(request, LoadAdapterBody)
        return reply(await catalog.load(body.lora_name, body.lora_path, body.pinned))

    async def unload(request: web.Request) -> web.Response:
        return reply(await catalog.unload((await read_body(request, UnloadAdapterBody)).lora_name))

    return [
        Route("/v1/load_lora_adapter", Audience.ADMIN, load, LoadAdapterBody),
        Route("/v1/unload_lora_adapter", Audience.ADMIN, unload, UnloadAdapterBody),
    ]


class AdapterServicer:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @rpc(Audience.ADMIN)
    async def LoadAdapter(self, request: pb.LoadAdapterRequest, call: Call) -> pb.LoadAdapterResponse:
        entry = await self._catalog.load(request.name, request.path, request.pinned)
        return pb.LoadAdapterResponse(adapter=_info(entry))

    @rpc(Audience.ADMIN)
    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, call: Call) -> pb.UnloadAdapterResponse:
        return pb.UnloadAdapterResponse(adapter=_info(await self._catalog.unload(request.name)))

    @rpc(Audience.ADMIN)
    async def ListAdapters(self, request: pb.ListAdaptersRequest, call: Call) -> pb.ListAdaptersResponse:
        return pb.ListAdaptersResponse(adapters=map(_info, self._catalog.registry.loaded()))


def _info(entry: Entry) -> pb.AdapterInfo:
    return pb.AdapterInfo(name=entry.name, id=entry.id, path=entry.path, pinned=entry.pinned)
