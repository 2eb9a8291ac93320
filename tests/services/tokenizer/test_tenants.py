"""Owners, limits and usage by tenant, over both protocols."""

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from kvrelay import AsyncClient, Code, RequestError
from kvrelay.services.tokenizer import tenants
from kvrelay.services.tokenizer.tenants import Tenants, TenantSettings
from kvrelay.shared.errors import StartupError
from kvrelay.shared.settings import options
from tests.support.fake_workers import until
from tests.support.scripted_door import scripted_door

KEYS = {"tenant_key": ("ann=key-a", "bob=key-b")}


def post(door, key, route="/v1/completions", **body):
    return door.http.post(route, json=body, headers={"Authorization": f"Bearer {key}"})


async def test_all_sequences_of_a_request_have_one_owner_and_no_other_request_has_it():
    async with scripted_door(**KEYS, tenant_weight=("ann=2.5",)) as door:
        for key in ("key-a", "key-a", "key-b"):
            assert (await post(door, key, prompt=["a", "b"], n=2)).ok
        assert (await post(door, "key-a", "/v1/embeddings", input="a")).ok
        owners = [*dict.fromkeys(request.owner for request in door.fleet.requests), door.fleet.embedded[0][1]]
    assert [(owner.tenant, owner.weight) for owner in owners] == [("ann", 2.5), ("ann", 2.5), ("bob", 1), ("ann", 2.5)]
    assert len({owner.job for owner in owners}) == 4


async def test_a_tenant_at_its_limit_of_sequences_waits_and_others_do_not():
    async with (
        scripted_door(**KEYS, tenant_max_sequences=("2", "bob=0")) as door,
        AsyncClient(door.address, api_key="key-a") as ann,
    ):
        door.fleet.say("Hello", hang=True)
        assert (await post(door, "key-a", prompt="")).status == 400  # A refused request keeps nothing reserved.
        stream = ann.stream("a", 2)
        await anext(stream)
        for refused in (await post(door, "key-a", prompt="a"), await post(door, "key-a", "/v1/embeddings", input="a")):
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        with pytest.raises(RequestError) as caught:
            await ann.generate("a")
        assert (caught.value.code, caught.value.retry_after) == (Code.RESOURCE_EXHAUSTED, 1)
        assert (await post(door, "key-b", prompt="a", n=5, max_tokens=1)).ok
        await stream.aclose()
        await until(lambda: not door.registry.get_sample_value("kvrelay_tenant_sequences", {"tenant": "ann"}))
        assert (await post(door, "key-a", prompt="a", n=2, max_tokens=1)).ok
        assert (await post(door, "key-a", prompt="a", n=3, max_tokens=1)).status == 400


async def test_tokens_a_minute_refill_and_the_refusal_says_when(monkeypatch):
    now = 0.0
    monkeypatch.setattr(tenants, "monotonic", lambda: now)
    async with (
        scripted_door(**KEYS, tenant_tokens_per_minute=("ann=60",)) as door,
        AsyncClient(door.address, api_key="key-a") as ann,
    ):
        now += 3600  # An idle hour saves up only one minute's tokens.
        door.fleet.error = RequestError(Code.UNAVAILABLE, "no worker")
        assert (await post(door, "key-a", "/v1/embeddings", input=[7] * 500)).status == 503
        assert (await post(door, "key-a", prompt=[7] * 500)).status == 503
        door.fleet.script, door.fleet.error = [9] * 20, None
        assert (await ann.generate([7] * 80, max_tokens=10)).usage.completion_tokens == 10
        refused = await post(door, "key-a", prompt="a")
        assert (refused.status, refused.headers["Retry-After"]) == (429, "31")
        assert (await post(door, "key-b", prompt=[7] * 500)).ok
        now += 30
        with pytest.raises(RequestError, match="60 tokens a minute") as caught:
            await ann.embed(["a"])
        assert caught.value.retry_after == 1
        now += 1
        assert await ann.embed([[7] * 5])

        def exported(name, **labels):
            return door.registry.get_sample_value(f"kvrelay_tenant_{name}_total", {"tenant": "ann", **labels})

        assert [exported("tokens", kind=kind) for kind in ("prompt", "completion", "embedded")] == [80, 10, 5]
        assert (exported("limited", limit="tokens"), exported("requests")) == (2, 6)
        assert b"key-a" not in generate_latest(door.registry)


def test_labels_are_bounded(monkeypatch):
    monkeypatch.setattr(tenants, "MAX_LABELLED_TENANTS", 2)
    accounts = Tenants(TenantSettings(), registry := CollectorRegistry())
    for name in "abcd":
        accounts.get(name).reserve_sequences(1)
    (family,) = (family for family in registry.collect() if family.name == "kvrelay_tenant_sequences")
    by_label = {sample.labels["tenant"]: sample.value for sample in family.samples}
    assert by_label == {"(default)": 0, "a": 1, "b": 1, "(other)": 2}


@pytest.mark.parametrize("text", ["a=", "=1", "a b=1", "a=-1", "a=nan", "a", "a=1=2"])
def test_a_malformed_weight_or_limit_is_refused(text):
    for option in options(TenantSettings):
        assert option.read("2,a=3", option.flag) == ("2", "a=3")
        with pytest.raises(StartupError, match=option.flag):
            option.read(text, option.flag)


def test_a_tenant_has_one_weight():
    with pytest.raises(StartupError, match="two values for a"):
        Tenants(TenantSettings(tenant_weight=("a=1", "a=2")), CollectorRegistry())


async def test_a_prompt_is_warmed_in_the_name_of_its_tenant():
    async with scripted_door(**KEYS, admin_key="root", tenant_weight=("3",)) as door:
        assert (await post(door, "root", "/admin/warm", prompt="a", tenant="bob")).ok
        ((_, owner),) = door.fleet.warmed
    assert (owner.tenant, owner.weight) == ("bob", 3) and owner.job


async def test_a_look_up_spends_its_prompt_of_the_tenants_tokens():
    async with scripted_door(**KEYS, tenant_tokens_per_minute=("ann=60",)) as door:
        keys = ("key-a", "key-a", "key-b", "key-b")
        replies = [await post(door, key, "/v1/cache/lookup", prompt=[7] * 500) for key in keys]
    assert [reply.status for reply in replies] == [200, 429, 200, 200]
