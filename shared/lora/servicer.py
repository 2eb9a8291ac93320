"""WorkerAdapterService: how front doors check an adapter on a worker, and exchange the registry with it."""

from grpc.aio import ServicerContext as Context

from kvrelay.shared.errors import RequestError
from kvrelay.shared.lora.library import Library
from kvrelay.shared.request import Adapter
from kvrelay.shared.rpc.auth import abort
from kvrelay.v1 import worker_pb2 as pb
from kvrelay.v1 import worker_pb2_grpc


class WorkerAdapterServicer(worker_pb2_grpc.WorkerAdapterServiceServicer):
    def __init__(self, library: Library) -> None:
        self._library = library

    async def ReadAdapter(self, request: pb.ReadAdapterRequest, context: Context) -> pb.ReadAdapterResponse:
        try:
            await self._library.preload(Adapter(request.id, request.path))
            return pb.ReadAdapterResponse(num_slots=self._library.slots().num_slots)
        except RequestError as error:
            await abort(context, error)

    async def SyncAdapters(self, request: pb.SyncAdaptersRequest, context: Context) -> pb.SyncAdaptersResponse:
        try:
            self._library.merge(request.entries)
        except RequestError as error:
            await abort(context, error)
        return pb.SyncAdaptersResponse(entries=self._library.registry.to_wire())
