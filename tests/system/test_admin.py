"""Admin calls and closed doors, on real processes that have every kind of key."""

import contextlib
import gzip
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from kvrelay import Client
from kvrelay.cli import main
from kvrelay.shared.rpc.channel import SECRET_HEADER, Dialer
from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub
from tests.support.cache_mirror import Mirror
from tests.support.models import tiny_model
from tests.support.programs import free_port, wait_until
from tests.support.prompts import greedy, random_prompt
from tests.support.redis import RedisServer
from tests.support.stack import PAGE_SIZE, POOL_TOKENS, Stack

ADMIN, PLAIN, ACME, ACME_NEXT, ZETA, SECRET, PASSWORD = SECRETS = [f"s3cret-{index}" for index in range(7)]
AS_ADMIN = (("authorization", f"Bearer {ADMIN}"),)
LENGTH, STORED = 6 * PAGE_SIZE + 5, 6 * PAGE_SIZE


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    (folder / "tenants").write_text(f"acme={ACME}\nacme={ACME_NEXT}\nzeta={ZETA}\n")
    shared = ["--service-secret", SECRET, "--log-level", "debug"]
    keys = ["--admin-key", ADMIN, "--api-key", PLAIN, "--tenant-key-file", folder / "tenants"]
    with RedisServer(folder, password=PASSWORD) as redis:
        arguments = {"worker_args": shared, "store_args": shared, "door_args": shared + keys}
        with Stack(tiny_model(), folder, backend=redis.url, **arguments) as running:
            yield running


@pytest.fixture(scope="module")
def admin(locked):
    with Dialer().channel(locked.door.address) as channel:
        yield AdminServiceStub(channel)


def http(stack, path, body=None, key=ADMIN):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    request = urllib.request.Request(stack.door.http_url + path, data, headers)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        content = response.read()
        return response.status, json.loads(content) if "json" in response.headers["Content-Type"] else content


def ok(stack, path, body=None):
    status, content = http(stack, path, body)
    assert status == 200, content
    return content


def sources(stack, prompt, key=PLAIN, **options):
    with Client(stack.door.address, api_key=key) as client:
        found = greedy(client, prompt, 1, **options).usage.sources
    stack.assert_clean()
    return {tier: count for tier in ("device", "memory", "backend") if (count := getattr(found, tier))}


def test_flushing_each_tier_uncovers_the_next(locked):
    prompt = random_prompt(1, LENGTH)
    assert sources(locked, prompt) == {}
    assert sources(locked, prompt) == {"device": STORED}
    assert ok(locked, "/admin/flush", {"tier": "device"})["pages"]["device"] >= 6
    assert sources(locked, prompt) == {"memory": STORED}
    for tier in ("device", "memory"):
        ok(locked, "/admin/flush", {"tier": tier})
    assert sources(locked, prompt) == {"backend": STORED}
    flushed = ok(locked, "/admin/flush", {"tier": "all"})
    assert (min(flushed["pages"].values()) >= 6, len(flushed["pages"]), flushed["skipped_workers"]) == (True, 3, [])
    assert sources(locked, prompt) == {}


@pytest.mark.parametrize(("tenant", "flushed_key", "other_key"), [("acme", ACME, PLAIN), ("", PLAIN, ZETA)])
def test_a_tenants_flush_uncovers_its_next_tier_and_leaves_the_others_theirs(locked, tenant, flushed_key, other_key):
    prompt = random_prompt(f"flush {tenant}", LENGTH)

    def flush(*tiers, **fields):
        return [ok(locked, "/admin/flush", {"tier": tier, **fields})["pages"][tier] for tier in tiers]

    def both():
        return sources(locked, prompt, flushed_key, cache_salt="s"), sources(locked, prompt, other_key)

    ok(locked, "/admin/flush", {"tier": "all"})
    assert both() == ({}, {})
    assert flush("device", tenant=tenant) == [6]
    assert both() == ({"memory": STORED}, {"device": STORED})
    assert flush("device", "memory", tenant=tenant) == [6, 6]  # These pages were pulled, and not computed.
    assert both() == ({"backend": STORED}, {"device": STORED})
    with Client(locked.door.address, api_key=ADMIN) as client:
        assert not any(client.flush_cache("all", tenant="departed").pages.values())
        flushed = client.flush_cache("all", tenant=tenant)
    assert (flushed.pages, flushed.unattributed_pages) == ({"device": 6, "memory": 6, "backend": 6}, {})
    assert flush("device") == [6]
    assert both() == ({}, {"memory": STORED})
    flush("device", "memory")
    flush("backend", tenant=tenant)
    assert both() == ({}, {"backend": STORED})


def test_a_router_follows_the_cache_with_the_manuals_recipe(locked):
    recipe = {}
    manual = (Path(__file__).parents[2] / "docs" / "admin.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], recipe)
    early, late = random_prompt(8, LENGTH), random_prompt(9, LENGTH)
    sources(locked, early, ZETA)
    mirror, tiers = Mirror(), [("device", locked.decodes[0].address), ("memory", locked.store.address)]

    def keys(prompt, **names):
        return recipe["page_keys"](mirror.scheme.space, mirror.scheme.page_size, prompt, **names)

    with (
        Client(locked.door.address, api_key=ADMIN, timeout=120) as client,
        contextlib.closing(client.watch_cache(follow=True)) as events,
    ):
        mirror.follow(events, until=lambda: mirror.kinds["synced"])
        zetas, acmes = keys(early, tenant="zeta"), keys(late, tenant="acme", cache_salt="sält")
        assert (len(zetas), mirror.holders(zetas), mirror.holders(keys(early))) == (6, tiers, [])
        sources(locked, late, ACME, cache_salt="sält")
        mirror.follow(events, until=lambda: mirror.holders(acmes) == tiers)
        client.flush_cache("all", tenant="zeta")
        mirror.follow(events, until=lambda: not any(mirror.holders([key]) for key in zetas))
    *lines, last = ok(locked, "/admin/events").decode().split()[1::2]
    snapshot = [json.loads(line) for line in lines if '"scheme"' not in line]
    assert (last, snapshot[-1], mirror.holders(acmes)) == ("[DONE]", {"kind": "synced"}, tiers)
    assert {(event["source"], key) for event in snapshot for key in event.get("keys", ())} == mirror.pages()


def test_a_warmed_prompt_hits_for_its_tenant_alone_under_any_of_its_keys(locked, admin):
    prompt = random_prompt(2, LENGTH)
    request = pb.WarmPromptRequest(prefix=pb.CachedPrompt(token_ids=prompt, tenant="acme"))
    cold, again = (admin.WarmPrompt(request, metadata=AS_ADMIN) for _ in range(2))
    assert (cold.prompt_tokens, cold.stored_tokens, cold.cached_tokens) == (LENGTH, STORED, 0)
    assert again.cached_tokens == STORED
    assert sources(locked, prompt, ZETA) == {}
    assert sources(locked, prompt, PLAIN, cache_salt="acme") == {}
    assert sources(locked, prompt, ACME) == {"memory": STORED}
    assert sources(locked, prompt, ACME_NEXT) == {"device": STORED}


def test_a_warmed_system_turn_hits_in_later_conversations(locked):
    system = {"role": "system", "content": "Answer briefly, and in rhyme. " * 8}
    warmed = ok(locked, "/admin/warm", {"messages": [system], "add_generation_prompt": False})
    assert warmed["stored_tokens"] >= PAGE_SIZE
    assert sources(locked, [system, {"role": "user", "content": "Hi"}]) == {"memory": warmed["stored_tokens"]}


def test_a_pin_outlasts_a_flush_until_it_is_lifted_or_expires(locked, admin):
    prompt = random_prompt(3, LENGTH)
    body = {"prompt": prompt, "tenant": "zeta"}

    def pinned_pages():
        return ok(locked, "/admin/status")["stores"][0]["pinned_pages"]

    assert ok(locked, "/admin/pin", body | {"seconds": 3600}) == {"prompt_tokens": LENGTH, "pinned_tokens": STORED}
    locked.assert_clean()
    admin.FlushCache(pb.FlushCacheRequest(tier="all"), metadata=AS_ADMIN)
    assert (sources(locked, prompt, ZETA), pinned_pages()) == ({"memory": STORED}, 6)
    assert (ok(locked, "/admin/pin", body | {"seconds": 0})["pinned_tokens"], pinned_pages()) == (0, 0)
    brief = pb.PinPromptRequest(prefix=pb.CachedPrompt(token_ids=prompt, tenant="zeta"), seconds=0.2)
    assert admin.PinPrompt(brief, metadata=AS_ADMIN).pinned_tokens == STORED
    wait_until(lambda: pinned_pages() == 0, "the pin to expire")
    ok(locked, "/admin/flush", {"tier": "all"})
    assert sources(locked, prompt, ZETA) == {}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("flush", {}, 400, "tier is required"),
        ("flush", {"tier": "disk"}, 400, "device, memory, backend or all"),
        ("flush", {"tier": "all", "tenant": "a b"}, 400, "tenant must be a name"),
        ("events?follow=maybe", None, 400, "follow is invalid"),
        ("warm", {}, 400, "one of prompt and messages"),
        ("warm", {"prompt": ""}, 400, "empty"),
        ("warm", {"prompt": [-1]}, 400, "token id -1"),
        ("warm", {"prompt": [5] * 5000}, 400, "maximum context length"),
        ("warm", {"prompt": "x", "tenant": "acne"}, 400, "no tenant is named 'acne'"),
        ("pin", {"prompt": "x"}, 400, "seconds is required"),
        ("pin", {"prompt": "x", "seconds": -1}, 400, "seconds must be"),
        ("profile", {"seconds": 1e6}, 400, "at most 30"),
        ("profile", {"seconds": 1, "worker": "nobody"}, 404, "no worker"),
    ],
)
def test_bad_admin_calls_name_their_fault(locked, path, body, status, words):
    found, content = http(locked, f"/admin/{path}", body)
    assert found == status
    assert words in content["error"]["message"]


def test_a_pin_over_grpc_must_state_its_time(admin):
    with pytest.raises(grpc.RpcError, match="seconds must be given"):
        admin.PinPrompt(pb.PinPromptRequest(prefix=pb.CachedPrompt(prompt="x")), metadata=AS_ADMIN)


def test_a_profile_holds_the_step_loops_operators(locked):
    with Client(locked.door.address, api_key=PLAIN) as client:
        stream = client.stream([5, 6, 7], max_tokens=4000, ignore_eos=True)
        next(stream)
        trace = json.loads(gzip.decompress(ok(locked, "/admin/profile", {"seconds": 0.2})))
        stream.close()
    assert any(event.get("name", "").startswith("aten::") for event in trace["traceEvents"])
    locked.assert_clean()


def test_a_busy_workers_profile_ends_at_its_limit_of_steps(locked):
    with Client(locked.door.address, api_key=PLAIN) as client:
        stream = client.stream([5, 6, 7], max_tokens=2000, ignore_eos=True, temperature=0)
        next(stream)
        trace = json.loads(gzip.decompress(ok(locked, "/admin/profile", {"seconds": 30})))
        stream.close()
    num_steps = sum(event.get("name") == "aten::cos" for event in trace["traceEvents"])  # RoPE takes one a step.
    assert 80 <= num_steps < 200  # The model has two layers, and a few steps pass while the recording ends.
    locked.assert_clean()


def status_command(stack, *flags):
    return ["status", "--address", stack.door.address, "--admin-key", ADMIN, *flags]


def test_status_counts_hits_by_tier(locked, capsys):
    def status():
        assert main(status_command(locked, "--json")) == 0
        return json.loads(capsys.readouterr().out)

    before, prompt = status(), random_prompt(4, LENGTH)
    assert [sources(locked, prompt) for _ in range(2)] == [{}, {"device": STORED}]
    wait_until(lambda: all(tier["pages"] >= 6 for tier in status()["tiers"]), "the tiers to show the pages")
    after = status()
    assert after["prompt_tokens"] - before["prompt_tokens"] == 2 * LENGTH
    gains = [new["hit_tokens"] - old["hit_tokens"] for old, new in zip(before["tiers"], after["tiers"], strict=True)]
    assert gains == [STORED, 0, 0]
    device, memory, _ = after["tiers"]
    assert device["hit_ratio"] == device["hit_tokens"] / after["prompt_tokens"]
    assert device["capacity_bytes"] == 2 * POOL_TOKENS // PAGE_SIZE * device["used_bytes"] // device["pages"]
    assert memory["capacity_bytes"] == 128 << 20
    assert [(each["role"], each["state"]) for each in after["workers"]] == [("prefill", "ready"), ("decode", "ready")]
    assert main(status_command(locked)) == 0
    table = capsys.readouterr().out
    assert re.search(rf"decode +{locked.decodes[0].address} +ready", table)
    assert re.search(r"memory .* 128 MiB", table)


def test_the_prediction_counts_each_prompt_once_wherever_it_hits(locked, capsys):
    def sizing_after(num_tokens):
        wait_until(lambda: ok(locked, "/admin/status")["sizing"]["prompt_tokens"] >= num_tokens, "the uses to be read")
        return ok(locked, "/admin/status")["sizing"]

    def hit_tokens(sizing):
        return [round(each["hit_ratio"] * sizing["prompt_tokens"]) for each in sizing["predictions"]]

    sources(locked, random_prompt(6, 1000))  # The uses of earlier tests are read no later than this one.
    before = sizing_after(ok(locked, "/admin/status")["prompt_tokens"])
    prompt = random_prompt(7, 40 * PAGE_SIZE + 1)  # It is long enough to be handed off.
    with Client(locked.door.address, api_key=PLAIN) as client:
        assert client.sample(prompt, 3, max_tokens=2)[0].usage.sources.handoff
    assert sources(locked, prompt) == {"device": 40 * PAGE_SIZE}
    assert sources(locked, prompt, ACME) == {}
    after = sizing_after(before["prompt_tokens"] + 3 * len(prompt))
    assert after["prompt_tokens"] == before["prompt_tokens"] + 3 * len(prompt)
    assert hit_tokens(after) == [count + 40 * PAGE_SIZE for count in hit_tokens(before)]
    rooms = [(each["room"], each["capacity_bytes"] >> 20) for each in after["predictions"]]
    assert rooms == [("0.5x", 64), ("1x", 128), ("2x", 256), ("4x", 512), ("unlimited", 0)]
    assert locked.door.metric("kvrelay_predicted_hit_ratio", room="2x") == after["predictions"][2]["hit_ratio"]
    assert main(status_command(locked)) == 0
    assert re.search(r"2x +256 MiB +\d+\.\d%", capsys.readouterr().out)


def test_status_explains_a_wrong_key_and_an_absent_server(locked, capsys):
    assert main(["status", "--address", locked.door.address, "--watch"]) == 1
    assert "--admin-key" in capsys.readouterr().err
    assert main(["status", "--address", f"127.0.0.1:{free_port()}"]) == 1
    assert "is unavailable" in capsys.readouterr().err


def test_every_http_route_is_closed_without_its_key(locked):
    paths = http(locked, "/openapi.json", key=PLAIN)[1]["paths"]
    assert {"/v1/completions", "/admin/flush"} <= paths.keys()
    for path, methods in (paths | {"/docs": ["get"], "/openapi.json": ["get"], "/unknown": ["get"]}).items():
        url, body = re.sub(r"\{\w+\}", "x", path), {} if "post" in methods else None
        assert [http(locked, url, body, key)[0] for key in (None, "wrong", SECRET)] == [401] * 3, path
        is_admin = path.startswith("/admin/") or "lora" in path
        assert (http(locked, url, body, PLAIN)[0] == 403) == is_admin, path
    assert [http(locked, path, key=None)[0] for path in ("/health", "/metrics")] == [200, 200]


class Keyed(grpc.StreamStreamClientInterceptor):
    def intercept_stream_stream(self, continuation, details, requests):
        return continuation(details._replace(metadata=[*AS_ADMIN, (SECRET_HEADER, SECRET)]), requests)


def test_every_rpc_of_every_service_is_closed_without_its_key(locked):
    def code(channel, method, metadata):
        call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=30)
        return call.code()

    seen = set()
    for process in locked.processes:
        other_key = ((SECRET_HEADER, SECRET),) if process is locked.door else AS_ADMIN
        with Dialer().channel(process.address) as channel:
            database = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, Keyed()))
            pool = DescriptorPool(database)
            for service in set(database.get_services()) - {"grpc.health.v1.Health"}:
                seen.add(service.rpartition(".")[2])
                for method in (f"/{service}/{each.name}" for each in pool.FindServiceByName(service).methods):
                    assert {code(channel, method, ()), code(channel, method, other_key)} == {
                        grpc.StatusCode.UNAUTHENTICATED
                    }, method
                    if "Admin" in service:
                        as_tenant = (("authorization", f"Bearer {ACME}"),)
                        assert code(channel, method, as_tenant) == grpc.StatusCode.PERMISSION_DENIED, method
            assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30)
    assert seen >= {"InferenceService", "AdminService", "WorkerService", "DecodeService", "CacheStoreService"}


def test_no_secret_or_prompt_shows_in_logs_status_or_metrics(locked):
    words = "a confidential merger " * 40
    sources(locked, words, ACME)
    ok(locked, "/admin/warm", {"prompt": words})
    status = json.dumps(ok(locked, "/admin/status"))
    assert "redis://127.0.0.1" in status
    shown = status + "".join(process.log_text() + str(process.samples()) for process in locked.processes)
    assert "tenant=acme" in shown
    assert [secret for secret in [*SECRETS, "confidential"] if secret in shown] == []


def test_a_live_view_and_admin_calls_while_parts_are_down(locked):
    """Last, as it leaves the stack without its prefill worker and its store."""
    terminal, theirs = pty.openpty()
    command = [sys.executable, "-m", "kvrelay", *status_command(locked, "--watch", "--interval", "0.2")]
    screen = bytearray()

    def shows(text):
        while select.select([terminal], [], [], 0)[0]:
            screen.extend(os.read(terminal, 65536))
        return text.encode() in screen

    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}) as watch:
        try:
            wait_until(lambda: shows("hit rate"), "the first view")
            locked.prefills[0].kill()
            locked.store.kill()
            wait_until(lambda: shows(f"{locked.prefills[0].address} is down") and shows("is unreachable"), "the news")
            watch.send_signal(signal.SIGINT)
            wait_until(lambda: shows("") and watch.poll() == 130, "the view to end")
        finally:
            watch.kill()
            os.close(terminal)
            os.close(theirs)
    assert ok(locked, "/admin/flush", {"tier": "device"})["skipped_workers"] == [locked.prefills[0].address]
    for path, body in (("flush", {"tier": "memory"}), ("warm", {"prompt": random_prompt(5, LENGTH)})):
        status, content = http(locked, f"/admin/{path}", body)
        assert (status, "store" in content["error"]["message"]) == (503, True)
