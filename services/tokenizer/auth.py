"""Who may call the front door, and whose cache they use.

Each route and RPC declares its audience where it is defined. One that does not cannot be served.
"""

from collections.abc import Mapping
from enum import Enum, auto

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay.services.tokenizer.keys import AuthSettings, KeyRing, key_digest
from kvrelay.services.tokenizer.tenants import DEFAULT_TENANT
from kvrelay.shared.cache.keys import digest_fields
from kvrelay.shared.errors import Code, RequestError, invalid


class Audience(Enum):
    ANYBODY = auto()
    TENANT = auto()  # Any key will do, and none is needed while the front door has no tenant's key.
    ADMIN = auto()


# Every service's Server adds these itself. It also lets gRPC's health check past the guard.
_SERVER_ROUTES = {(method, path): Audience.ANYBODY for method in ("GET", "HEAD") for path in ("/health", "/metrics")}
_SERVER_RPCS = {
    f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo": Audience.TENANT
    for version in ("v1", "v1alpha")
}
_TENANTS_SERVICE = "/kvrelay.v1.InferenceService/"


def tenant_salt(tenant: str, cache_salt: str) -> bytes:
    """Goes into page keys. It depends on the tenant's name and not on a key, so rotating keys loses no cache."""
    return digest_fields({"tenant": tenant, "cache_salt": cache_salt.encode(errors="surrogatepass")})


class Access:
    """Knows the audience of every route and RPC, and checks each call against it. Only the event loop may use it."""

    def __init__(self, settings: AuthSettings) -> None:
        self.key_ring = KeyRing(settings)
        # The listening address decides, not the caller's: behind a proxy or sidecar every caller seems local.
        self._is_local = settings.is_loopback
        self._routes = dict(_SERVER_ROUTES)
        self._rpcs = dict(_SERVER_RPCS)

    def declare_route(self, route: web.AbstractRoute, audience: Audience) -> None:
        self._routes[_route_name(route)] = audience

    def declare_rpc(self, method: str, audience: Audience) -> None:
        self._rpcs[method] = audience

    def protect(self, app: web.Application) -> None:
        """Checks every request of the application, and keeps it from starting with a route that is not declared."""

        @web.middleware
        async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
            # The matched route counts rather than the request's path, which has many spellings.
            # A request that matched none is told so only if it has a key.
            route = request.match_info.route
            audience = self._routes[_route_name(route)] if route.resource else Audience.TENANT
            self._check(audience, self.authorization(request.headers), from_web_page="Origin" in request.headers)
            return await handler(request)

        async def refuse_undeclared(app: web.Application) -> None:
            for route in app.router.routes():
                if (name := _route_name(route)) not in self._routes:
                    raise TypeError(f"{' '.join(name)} does not declare who may call it")

        app.middlewares.append(check)
        app.on_startup.append(refuse_undeclared)

    def guard(self, method: str, metadata: Mapping[str, str]) -> None:
        """Checks a gRPC call. A tenant is told that a method does not exist only if it would be of its own service."""
        undeclared = Audience.TENANT if method.startswith(_TENANTS_SERVICE) else Audience.ADMIN
        self._check(self._rpcs.get(method, undeclared), metadata.get("authorization"), from_web_page=False)

    def authorization(self, headers: Mapping[str, str]) -> str | None:
        """An HTTP request's key, as an Authorization header. Anthropic's clients send x-api-key, or both headers."""
        given, keys = headers.get("Authorization"), self.key_ring.keys
        if "x-api-key" not in headers or (key := _bearer(given)) in keys.tenants or key == keys.admin:
            return given
        return f"Bearer {headers['x-api-key']}"

    def tenant(self, authorization: str | None) -> str:
        """The tenant whose key is in this Authorization header."""
        tenants = self.key_ring.keys.tenants
        if not tenants:
            return DEFAULT_TENANT
        if (name := tenants.get(_bearer(authorization))) is None:
            raise RequestError(
                Code.UNAUTHENTICATED, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            )
        return name

    @property
    def tenant_names(self) -> set[str]:
        return set(self.key_ring.keys.tenants.values())

    def known_tenant(self, name: str) -> str:
        """Checks a name given in an admin call, where a slip would fill a cache that nobody reads."""
        if name != DEFAULT_TENANT and name not in self.tenant_names:
            raise invalid(f"no tenant is named {name[:64]!r}; see --tenant-key", "tenant")
        return name

    def _check(self, audience: Audience, authorization: str | None, *, from_web_page: bool) -> None:
        if audience is Audience.TENANT:
            self.tenant(authorization)
        elif audience is not Audience.ANYBODY:
            self._check_admin(authorization, from_web_page=from_web_page)

    def _check_admin(self, authorization: str | None, *, from_web_page: bool) -> None:
        keys = self.key_ring.keys
        if keys.admin:
            if (key := _bearer(authorization)) != keys.admin:
                code = Code.PERMISSION_DENIED if key in keys.tenants else Code.UNAUTHENTICATED
                raise RequestError(code, "this call needs the admin key; send it as `Authorization: Bearer KEY`")
            return
        if self.tenant(authorization) != DEFAULT_TENANT:
            reason = "a named tenant's key cannot make them"
        elif not self._is_local:
            reason = "the server listens beyond loopback"
        elif from_web_page:  # Any site that the operator visits can post to localhost.
            reason = "a web page cannot make them"
        else:
            return
        raise RequestError(Code.PERMISSION_DENIED, f"admin calls need the server to have an --admin-key, as {reason}")


def _route_name(route: web.AbstractRoute) -> tuple[str, str]:
    return route.method, route.resource.canonical if route.resource else ""


def _bearer(authorization: str | None) -> bytes:
    scheme, _, key = (authorization or "").strip().partition(" ")
    return key_digest(key.strip() if scheme.lower() == "bearer" else "")
