"""WorkerAdapterService: how front doors check an adapter on a worker, and exchange the registry with it."""

from grpc.aio import ServicerContext as Context

from kvrelay.shared.lora.library import Library
from kvrelay.shared.request import Adapter
from kvrelay.shared.rpc.auth import as_status
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc


class WorkerAdapterServicer(worker_pb2_grpc.WorkerAdapterServiceServicer):
    """Passes each call to the worker's library of adapters, on the event loop."""

    def __init__(self, library: Library) -> None:
        self._library = library

    async def ReadAdapter(self, request: pb.ReadAdapterRequest, context: Context) -> pb.ReadAdapterResponse:
        async with as_status(context):
            await self._library.preload(Adapter(request.id, request.path))
            return pb.ReadAdapterResponse(num_slots=self._library.device_slots().num_slots)

    async def SyncAdapters(self, request: pb.SyncAdaptersRequest, context: Context) -> pb.SyncAdaptersResponse:
        async with as_status(context):
            self._library.merge(request.entries)
        return pb.SyncAdaptersResponse(entries=self._library.registry.to_wire())
