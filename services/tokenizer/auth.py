"""Who may call the front door, and whose cache they use.

Every route and RPC but health and metrics passes through here, so a new one is closed by default.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from kvrelay.services.tokenizer.tenants import DEFAULT_TENANT
from kvrelay.shared.cache.keys import digest_fields
from kvrelay.shared.errors import Code, RequestError, StartupError, invalid
from kvrelay.shared.rpc.settings import ServerSettings, token
from kvrelay.shared.settings import setting

_OPEN_PATHS = ("/health", "/metrics")
_ADMIN_PATHS = ("/admin/", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")  # prefixes
_TENANT_METHODS = ("/kvrelay.v1.InferenceService/", "/grpc.reflection.")  # prefixes; any other RPC is an admin call


def _tenant_key(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}=[!-~]+", text, re.ASCII):
        raise ValueError("expected NAME=KEY, with a name of up to 64 letters, digits, `_`, `.` and `-`")
    return text


@dataclass(frozen=True, kw_only=True)
class AuthSettings(ServerSettings):
    api_key: tuple[str, ...] = setting(
        (),
        "Keys of the default tenant. With no keys at all, anybody may generate.",
        parse=token,
        metavar="KEY[,…]",
        secret=True,
    )
    tenant_key: tuple[str, ...] = setting(
        (),
        "Keys of named tenants, each with a cache of its own. A name may have several keys.",
        parse=_tenant_key,
        metavar="NAME=KEY[,…]",
        secret=True,
    )
    admin_key: str | None = setting(
        None,
        "The key for admin calls. Without it they are served only while --host is a loopback address.",
        parse=token,
        metavar="KEY",
        secret=True,
    )

    def exposure(self) -> str | None:
        if self.is_loopback or self.tls_client_auth or self.api_key or self.tenant_key:
            return None
        return "anybody who can reach this server can generate; give it an --api-key"


def tenant_salt(tenant: str, cache_salt: str) -> bytes:
    """Goes into page keys. It depends on the tenant's name and not on a key, so rotating keys loses no cache."""
    return digest_fields({"tenant": tenant, "cache_salt": cache_salt.encode(errors="surrogatepass")})


class Access:
    def __init__(self, settings: AuthSettings) -> None:
        # Keys are held and compared as digests, so the time that a comparison takes says nothing about them.
        self._tenants: dict[bytes, str] = {}
        named = [entry.split("=", 1) for entry in settings.tenant_key]
        for name, key in [*named, *([DEFAULT_TENANT, key] for key in settings.api_key)]:
            if self._tenants.setdefault(_digest(key), name) != name:
                raise StartupError("--api-key and --tenant-key give one key to two tenants")
        self._admin_key = _digest(settings.admin_key) if settings.admin_key else None
        if self._admin_key and self._tenants and self._tenants.setdefault(self._admin_key, DEFAULT_TENANT):
            raise StartupError("--admin-key is also a tenant's key; give it one of its own")
        # The listening address decides, not the caller's: behind a proxy or sidecar every caller seems local.
        self._local = settings.is_loopback

    def tenant(self, authorization: str | None) -> str:
        """The tenant whose key is in this Authorization header."""
        if not self._tenants:
            return DEFAULT_TENANT
        if (name := self._tenants.get(_bearer(authorization))) is None:
            raise RequestError(
                Code.UNAUTHENTICATED, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            )
        return name

    @property
    def tenant_names(self) -> set[str]:
        return set(self._tenants.values())

    def known_tenant(self, name: str) -> str:
        """Checks a name given in an admin call, where a slip would fill a cache that nobody reads."""
        if name != DEFAULT_TENANT and name not in self._tenants.values():
            raise invalid(f"no tenant is named {name[:64]!r}; see --tenant-key", "tenant")
        return name

    def guard(self, method: str, metadata: Mapping[str, str]) -> None:
        if method.startswith(_TENANT_METHODS):
            self.tenant(metadata.get("authorization"))
        else:
            self._check_admin(metadata.get("authorization"), from_web_page=False)

    @property
    def middleware(self) -> Middleware:
        @web.middleware
        async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
            # The matched route's path rather than the request's, which has many spellings.
            resource = request.match_info.route.resource
            path = resource.canonical if resource else ""
            if path.startswith(_ADMIN_PATHS):
                self._check_admin(request.headers.get("Authorization"), from_web_page="Origin" in request.headers)
            elif path not in _OPEN_PATHS:
                self.tenant(request.headers.get("Authorization"))
            return await handler(request)

        return check

    def _check_admin(self, authorization: str | None, *, from_web_page: bool) -> None:
        if self._admin_key:
            if (key := _bearer(authorization)) != self._admin_key:
                code = Code.PERMISSION_DENIED if key in self._tenants else Code.UNAUTHENTICATED
                raise RequestError(code, "this call needs the admin key; send it as `Authorization: Bearer KEY`")
            return
        if self.tenant(authorization) != DEFAULT_TENANT:
            reason = "a named tenant's key cannot make them"
        elif not self._local:
            reason = "the server listens beyond loopback"
        elif from_web_page:  # any site that the operator visits can post to localhost
            reason = "a web page cannot make them"
        else:
            return
        raise RequestError(Code.PERMISSION_DENIED, f"admin calls need the server to have an --admin-key, as {reason}")


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="surrogatepass")).digest()


def _bearer(authorization: str | None) -> bytes:
    scheme, _, key = (authorization or "").strip().partition(" ")
    return _digest(key.strip() if scheme.lower() == "bearer" else "")
