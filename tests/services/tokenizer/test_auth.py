from unittest import mock

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from yarl import URL

from kvrelay.services.tokenizer.api.grpc.calls import add_servicer, rpc
from kvrelay.services.tokenizer.auth import Access, Audience, tenant_salt
from kvrelay.services.tokenizer.keys import AuthSettings
from kvrelay.shared.errors import Code, RequestError, StartupError
from kvrelay.shared.rpc.settings import ServerSettings
from kvrelay.shared.settings import options
from kvrelay.v1 import adapters_pb2

GENERATE = "/kvrelay.v1.InferenceService/Generate"
STATUS = "/kvrelay.v1.AdminService/GetStatus"
KEYS = {"api_key": ("plain",), "tenant_key": ("acme=a1", "acme=a2==", "zeta=z1")}


def refusal(method, key=None, **settings):
    access = Access(AuthSettings(**settings))
    access.declare_rpc(GENERATE, Audience.TENANT)
    access.declare_rpc(STATUS, Audience.ADMIN)
    try:
        access.guard(method, {"authorization": f"Bearer {key}"} if key else {})
    except RequestError as error:
        return error.code
    return None


def test_keys_name_their_tenants():
    access = Access(AuthSettings(**KEYS, admin_key="root"))
    headers = ["Bearer plain", "Bearer a1", "bearer  a2==", "Bearer z1", "Bearer root"]
    assert [access.tenant(header) for header in headers] == ["", "acme", "acme", "zeta", ""]


@pytest.mark.parametrize("header", [None, "", "Bearer", "Bearer ", "a1", "Basic a1", "Bearer acme=a1", "Bearer \udcff"])
def test_anything_but_a_key_is_refused(header):
    with pytest.raises(RequestError) as refused:
        Access(AuthSettings(**KEYS)).tenant(header)
    assert refused.value.code == Code.UNAUTHENTICATED


@pytest.mark.parametrize(
    ("method", "key", "settings", "expected"),
    [
        (GENERATE, None, {}, None),
        (GENERATE, "whatever", {"admin_key": "root"}, None),
        (GENERATE, None, KEYS, Code.UNAUTHENTICATED),
        (STATUS, None, {}, None),
        (STATUS, None, {"host": "::1"}, None),
        (STATUS, None, {"host": "localhost"}, None),
        (STATUS, None, {"host": "0.0.0.0"}, Code.PERMISSION_DENIED),
        (STATUS, None, KEYS, Code.UNAUTHENTICATED),
        (STATUS, "plain", KEYS, None),
        (STATUS, "plain", KEYS | {"host": "0.0.0.0"}, Code.PERMISSION_DENIED),
        (STATUS, "a1", KEYS, Code.PERMISSION_DENIED),
        (STATUS, None, {"admin_key": "root"}, Code.UNAUTHENTICATED),
        (STATUS, "plain", KEYS | {"admin_key": "root"}, Code.PERMISSION_DENIED),
        (STATUS, "root", KEYS | {"admin_key": "root", "host": "0.0.0.0"}, None),
        ("/kvrelay.v1.NewService/Call", "plain", KEYS | {"admin_key": "root"}, Code.PERMISSION_DENIED),
        # A newer client's call gets past the guard, and gRPC then says that it is not implemented.
        ("/kvrelay.v1.InferenceService/NewCall", "a1", KEYS, None),
        ("/kvrelay.v1.InferenceService/NewCall", None, KEYS, Code.UNAUTHENTICATED),
    ],
)
def test_who_may_call_what(method, key, settings, expected):
    assert refusal(method, key, **settings) == expected


@pytest.mark.parametrize("settings", [{"tenant_key": ("a=k", "b=k")}, {"tenant_key": ("a=k",), "admin_key": "k"}])
def test_a_key_has_one_owner(settings):
    with pytest.raises(StartupError):
        Access(AuthSettings(**settings))


def test_a_service_that_is_open_to_a_network_names_the_flag_that_closes_it():
    assert "--api-key" in AuthSettings(host="0.0.0.0", admin_key="k", service_secret="s").exposure()
    assert "--service-secret" in ServerSettings(host="::").exposure()
    closed = [AuthSettings(), AuthSettings(host="0.0.0.0", **KEYS), ServerSettings(host="::", service_secret="s")]
    assert not any(settings.exposure() for settings in closed)


def test_a_malformed_tenant_key_is_not_echoed():
    option = next(option for option in options(AuthSettings) if option.name == "tenant_key")
    with pytest.raises(StartupError, match="NAME=KEY") as refused:
        option.read("hunter2", "--tenant-key")
    assert "hunter2" not in str(refused.value)


def test_no_cache_salt_reaches_another_tenant():
    pairs = [("", ""), ("acme", ""), ("", "acme"), ("ac", "me"), ("acme", "x"), ("acme", "\ud800")]
    assert len({tenant_salt(*pair) for pair in pairs}) == len(pairs)


def test_the_salt_is_stable_across_releases():
    assert tenant_salt("acme", "x").hex()[:16] == "92100aec8d72fab2"


async def http_codes(settings, requests, undeclared=()):
    @web.middleware
    async def render(request, handler):
        try:
            return await handler(request)
        except RequestError as error:
            return web.Response(text=error.code.name)

    async def served(_):
        return web.Response(text="served")

    app, access = web.Application(middlewares=[render]), Access(settings)
    access.protect(app)
    for path in ("/health", "/metrics", *undeclared):
        app.router.add_get(path, served)
    access.declare_route(app.router.add_route("GET", "/v1/models", served), Audience.TENANT)
    for path in ("/admin/status", "/v1/load_lora_adapter"):
        access.declare_route(app.router.add_route("GET", path, served), Audience.ADMIN)
    async with TestClient(TestServer(app)) as client:
        return [await (await client.get(URL(path, encoded=True), headers=headers)).text() for path, headers in requests]


async def test_http_is_closed_but_for_health_and_metrics():
    plain, root = {"Authorization": "Bearer plain"}, {"Authorization": "Bearer root"}
    cases = [
        ("/health", {}, "served"),
        ("/metrics", {}, "served"),
        ("/v1/models", {}, "UNAUTHENTICATED"),
        ("/no/such/route", {}, "UNAUTHENTICATED"),
        ("/v1/models", plain, "served"),
        ("/admin/status", plain, "PERMISSION_DENIED"),
        ("/%61dmin/status", plain, "PERMISSION_DENIED"),
        ("/v1/load_lora_adapter", plain, "PERMISSION_DENIED"),
        ("/admin/status", root, "served"),
    ]
    codes = await http_codes(AuthSettings(**KEYS, admin_key="root"), [case[:2] for case in cases])
    assert codes == [case[2] for case in cases]


async def test_a_web_page_cannot_make_keyless_admin_calls():
    requests = [("/admin/status", {}), ("/admin/status", {"Origin": "https://example.com"})]
    assert await http_codes(AuthSettings(), requests) == ["served", "PERMISSION_DENIED"]


async def test_a_server_with_an_undeclared_route_does_not_start():
    with pytest.raises(TypeError, match="/v1/new does not declare who may call it"):
        await http_codes(AuthSettings(), [], undeclared=["/v1/new"])


def test_a_service_with_an_undeclared_rpc_cannot_be_added():
    class Servicer:
        @rpc(Audience.ADMIN)
        async def LoadAdapter(self, request, call): ...

        @rpc(Audience.ADMIN)
        async def UnloadAdapter(self, request, call): ...

        async def ListAdapters(self, request, call): ...

    server, access = mock.Mock(), Access(AuthSettings(**KEYS))
    service = adapters_pb2.DESCRIPTOR.services_by_name["AdapterService"]
    with pytest.raises(TypeError, match="ListAdapters does not declare who may call it"):
        add_servicer(server, access, service, Servicer())
    assert not server.add_service.called
    rpc(Audience.TENANT)(Servicer.ListAdapters)
    add_servicer(server, access, service, Servicer())
    assert server.add_service.called
    access.guard("/kvrelay.v1.AdapterService/ListAdapters", {"authorization": "Bearer a1"})
    with pytest.raises(RequestError, match="admin"):
        access.guard("/kvrelay.v1.AdapterService/LoadAdapter", {"authorization": "Bearer a1"})
