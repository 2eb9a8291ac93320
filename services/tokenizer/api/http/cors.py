"""Lets web pages of some origins call the HTTP API. Keys are sent in headers, so cookies are never allowed."""

import re
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay.services.tokenizer import ignored

_EXPOSED_HEADERS = f"x-request-id, request-id, retry-after, {ignored.HEADER}"
_HEADER_NAMES = re.compile(r"[A-Za-z0-9_., -]*")
_PREFLIGHT_SECONDS = 600


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    def allowed_origin(request: web.Request) -> str | None:
        # The metrics need no key, so any allowed page could read tenants' names and usage through its visitor.
        if (origin := request.headers.get("Origin")) is None or request.path == "/metrics":
            return None
        return next((each for each in ("*", origin) if each in origins), None)

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_preflight = request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers
        if not (is_preflight and allowed_origin(request)):
            return await handler(request)
        # SDKs add headers of their own, and a `*` would not cover Authorization.
        wanted = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Allow-Headers": wanted if _HEADER_NAMES.fullmatch(wanted) else "",
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if origin := allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS

    app.middlewares.append(answer_preflight)
    app.on_response_prepare.append(add_headers)
