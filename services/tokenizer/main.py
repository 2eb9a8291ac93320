"""`kvrelay tokenizer`: the front door."""

import gc
import os
import sys

from kvrelay.services.tokenizer.adapters.api import AdapterServicer, adapter_routes
from kvrelay.services.tokenizer.adapters.catalog import Catalog
from kvrelay.services.tokenizer.admin.calls import Admin
from kvrelay.services.tokenizer.admin.grpc_api import AdminServicer
from kvrelay.services.tokenizer.admin.http_api import admin_routes
from kvrelay.services.tokenizer.admin.stores import Stores
from kvrelay.services.tokenizer.api.grpc_api import InferenceServicer
from kvrelay.services.tokenizer.api.http.openapi import add_documented_routes
from kvrelay.services.tokenizer.api.http.routes import HttpApi, make_app
from kvrelay.services.tokenizer.auth import Access
from kvrelay.services.tokenizer.fleet import Fleet
from kvrelay.services.tokenizer.gateway import export_gateway_gauges
from kvrelay.services.tokenizer.limits import MAX_BODY_BYTES
from kvrelay.services.tokenizer.metrics import DoorMetrics
from kvrelay.services.tokenizer.requests.model import load_model
from kvrelay.services.tokenizer.requests.pipeline import Pipeline
from kvrelay.services.tokenizer.settings import TokenizerSettings
from kvrelay.services.tokenizer.tenants import Tenants
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.rpc.server import Server, run_service
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.sockets import allow_sockets
from kvrelay.v1.adapters_pb2_grpc import add_AdapterServiceServicer_to_server
from kvrelay.v1.admin_pb2_grpc import add_AdminServiceServicer_to_server
from kvrelay.v1.inference_pb2_grpc import add_InferenceServiceServicer_to_server

log = Logger(__name__)


def main(settings: TokenizerSettings) -> None:
    # transformers imports torch if it can, which costs seconds and hundreds of MB; tokenizers do not need it.
    # None is Python's mark for a module that may not be imported.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    run_service("tokenizer", settings, serve(settings))


def assemble(settings: TokenizerSettings) -> tuple[Server, Pipeline, Catalog]:
    access = Access(settings)
    app = make_app(access)
    server = Server(settings, guard=access.guard, http=app, max_message_bytes=MAX_BODY_BYTES)
    model = load_model(settings)
    dialer = Dialer.from_settings(settings)
    fleet = Fleet(settings, dialer, server.registry, kind=model.kind)
    tenants = Tenants(settings, server.registry)
    if keyless := tenants.configured_names - access.tenant_names:
        log.warning("a weight or a limit names tenants that have no key", tenants=",".join(sorted(keyless)))
    pipeline = Pipeline(model, fleet, tenants, DoorMetrics(server.registry))
    if settings.vllm_metrics:
        export_gateway_gauges(server.registry, fleet)
    admin = Admin(pipeline, access, Stores(settings.store, dialer, fleet))
    catalog = Catalog(settings, model, fleet)
    add_documented_routes(app, HttpApi(pipeline, access).routes() + admin_routes(admin) + adapter_routes(catalog))
    server.add_service("InferenceService", add_InferenceServiceServicer_to_server, InferenceServicer(pipeline, access))
    server.add_service("AdminService", add_AdminServiceServicer_to_server, AdminServicer(admin))
    server.add_service("AdapterService", add_AdapterServiceServicer_to_server, AdapterServicer(catalog))
    server.is_ready = lambda: fleet.ready and catalog.ready
    return server, pipeline, catalog


async def serve(settings: TokenizerSettings) -> None:
    server, pipeline, catalog = assemble(settings)
    if (streams := allow_sockets(settings.max_requests)) < settings.max_requests:
        log.warning("the limit on open files allows fewer HTTP streams than --max-requests", streams=streams)
    # A full collection walks every prompt's ids and all of transformers while each stream waits, so make them rare.
    gc.freeze()
    gc.set_threshold(50_000)
    await pipeline.fleet.start()
    try:
        async with server.listening():
            await catalog.follow(until=server.stopping)
            await pipeline.drain(settings.drain_seconds)
    finally:
        await pipeline.fleet.close()
