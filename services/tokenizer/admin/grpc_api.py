"""AdminService."""

from kvrelay.services.tokenizer.admin.calls import Admin
from kvrelay.services.tokenizer.api.grpc_api import Context, prompt_source, with_status
from kvrelay.services.tokenizer.job import Job, Options
from kvrelay.services.tokenizer.requests.pipeline import checked_request_id
from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.admin_pb2_grpc import AdminServiceServicer


class AdminServicer(AdminServiceServicer):
    def __init__(self, admin: Admin) -> None:
        self._admin = admin

    @with_status
    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        return await self._admin.status()

    @with_status
    async def FlushCache(self, request: pb.FlushCacheRequest, context: Context) -> pb.FlushCacheResponse:
        return await self._admin.flush(request.tier)

    @with_status
    async def WarmPrompt(self, request: pb.WarmPromptRequest, context: Context) -> pb.WarmPromptResponse:
        return await self._admin.warm(_request_id(context), _job(request.prefix), request.prefix.tenant)

    @with_status
    async def PinPrompt(self, request: pb.PinPromptRequest, context: Context) -> pb.PinPromptResponse:
        seconds = request.seconds if request.HasField("seconds") else None
        return await self._admin.pin(_request_id(context), _job(request.prefix), request.prefix.tenant, seconds)

    @with_status
    async def ProfileWorker(self, request: pb.ProfileWorkerRequest, context: Context) -> pb.ProfileWorkerResponse:
        return await self._admin.profile(request.worker, request.seconds)


def _request_id(context: Context) -> str:
    return checked_request_id(dict(context.invocation_metadata() or ()).get("x-request-id"))


def _job(prefix: pb.CachedPrompt) -> Job:
    return Job(prompt_source(prefix, prefix.token_ids[:]), Options(), prefix.model, cache_salt=prefix.cache_salt)
