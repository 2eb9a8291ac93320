"""The admin calls as routes under /admin/."""

import dataclasses

from aiohttp import web
from pydantic import Field

from kvrelay.services.tokenizer.admin.calls import Admin
from kvrelay.services.tokenizer.api.http.bodies import TokenizeBody
from kvrelay.services.tokenizer.api.http.fields import AdminBody, TokenIds
from kvrelay.services.tokenizer.api.http.json_io import convert, json_response, read_body, request_id
from kvrelay.services.tokenizer.api.http.openapi import Route
from kvrelay.services.tokenizer.auth import Audience
from kvrelay.services.tokenizer.job import Job
from kvrelay.shared.rpc.proto_json import to_json_value


class FlushBody(AdminBody):
    """Empties a tier of the cache, for all tenants."""

    tier: str = Field(description="device, memory, backend or all.")


class WarmBody(AdminBody, TokenizeBody):
    """Computes and stores the pages of a prompt or a conversation."""

    prompt: TokenIds | str | None = None  # type: ignore[assignment]
    cache_salt: str = ""
    tenant: str = Field("", description="A name from --tenant-key. Empty is the default tenant.")

    def to_job(self) -> Job:
        return dataclasses.replace(super().to_job(), cache_salt=self.cache_salt)


class PinBody(WarmBody):
    """Warms a prompt, and keeps its pages in the memory tier for a time."""

    seconds: float = Field(description="Up to 30 days. 0 lifts the pin.")


class ProfileBody(AdminBody):
    """Records a torch profile of one worker. The reply is a gzipped Chrome trace."""

    seconds: float = Field(description="Up to 30.")
    worker: str = Field("", description="An address from /admin/status. By default, the busiest decode worker.")


def admin_routes(admin: Admin) -> list[Route]:
    async def status(request: web.Request) -> web.Response:
        """Reports workers, queues and tiers."""
        return json_response(to_json_value(await admin.status()))

    async def flush(request: web.Request) -> web.Response:
        return json_response(to_json_value(await admin.flush((await read_body(request, FlushBody)).tier)))

    async def warm(request: web.Request) -> web.Response:
        body = await read_body(request, WarmBody)
        job = await convert(request, body.to_job)
        return json_response(to_json_value(await admin.warm(request_id.get(), job, body.tenant)))

    async def pin(request: web.Request) -> web.Response:
        body = await read_body(request, PinBody)
        job = await convert(request, body.to_job)
        return json_response(to_json_value(await admin.pin(request_id.get(), job, body.tenant, body.seconds)))

    async def profile(request: web.Request) -> web.Response:
        body = await read_body(request, ProfileBody)
        reply = await admin.profile(body.worker, body.seconds)
        headers = {"Content-Disposition": 'attachment; filename="trace.json.gz"', "X-Worker": reply.worker}
        return web.Response(body=reply.trace, content_type="application/gzip", headers=headers)

    return [
        Route("/admin/status", Audience.ADMIN, status),
        Route("/admin/flush", Audience.ADMIN, flush, FlushBody),
        Route("/admin/warm", Audience.ADMIN, warm, WarmBody),
        Route("/admin/pin", Audience.ADMIN, pin, PinBody),
        Route("/admin/profile", Audience.ADMIN, profile, ProfileBody),
    ]
