"""Why a prompt missed, and what a look-up foretells, through real services. Each miss stands beside a hit."""

import json
import os
import urllib.error
import urllib.request

import pytest

from kvrelay import AsyncClient, Client
from kvrelay.shared.request import TokenSources
from tests.support.agents import TEMPLATE, WEATHER_SCHEMA
from tests.support.models import tiny_model
from tests.support.programs import wait_until
from tests.support.prompts import greedy, random_prompt
from tests.support.stack import PAGE_SIZE, Stack

SHORT, LONG = 6 * PAGE_SIZE + 1, 40 * PAGE_SIZE + 1  # Only the long one goes through prefill.
BOTH_ROUTES = pytest.mark.parametrize("length", [SHORT, LONG], ids=["decode alone", "through prefill"])
TTFT_PARTS = ("prepare", "queue", "pull", "prefill", "dispatch")

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """`other_door` shares the stack's decode worker, and has seen none of the first door's prompts."""
    door_args = ["--chat-template", TEMPLATE, "--log-format", "json"]
    door_args += ["--api-key", "default-key", "--tenant-key", "other=other-key", "--admin-key", "admin-key"]
    worker_args = ["--prefetch-policy", "wait_complete"]
    stack = Stack(tiny_model(), tmp_path_factory.mktemp("explanations"), door_args=door_args, worker_args=worker_args)
    stack.other_door = stack.add_door([], stack.decodes)
    with stack:
        stack.other_door.wait_ready()
        yield stack


@pytest.fixture
def client(services):
    with Client(services.door.address, api_key="default-key") as client:
        yield client
    services.assert_clean()


def post(stack, path, key="default-key", **body):
    """The reply, or the events of a stream."""
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(stack.door.http_url + path, json.dumps(body).encode(), headers)
    with _http.open(request, timeout=60) as response:
        if not body.get("stream"):
            return json.load(response)
        return [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]


def flush(stack, *tiers):
    stack.assert_clean()
    for tier in tiers:
        post(stack, "/admin/flush", "admin-key", tier=tier)


def outcome(client, prompt, **options):
    usage = greedy(client, prompt, 1, **options).usage
    return usage.cached_tokens, usage.miss_reason


def page_files(stack):
    stack.assert_clean()
    return set((stack.folder / "pages").rglob("*.page"))


@BOTH_ROUTES
def test_a_prompt_is_new_then_hits_in_every_tier_and_is_then_evicted(services, client, length):
    prompt = random_prompt(length, length)
    before = services.door.metric("kvrelay_cache_misses_total", reason="evicted")
    assert outcome(client, prompt) == (0, "new")
    for tiers in ([], ["device"], ["device", "memory"]):
        flush(services, *tiers)
        assert outcome(client, prompt) == (length - 1, None)
    flush(services, "all")
    assert outcome(client, prompt) == (0, "evicted")
    assert outcome(client, prompt[:40] + random_prompt(1, length)) == (2 * PAGE_SIZE, "new")
    services.assert_clean()
    assert services.door.metric("kvrelay_cache_misses_total", reason="evicted") == before + 1


def test_a_worker_remembers_what_a_front_door_has_not_seen_and_the_other_way_round(services, client):
    short, long = random_prompt(2, SHORT), random_prompt(3, LONG)
    greedy(client, short)
    with Client(services.other_door.address, api_key="default-key") as other:
        assert outcome(other, long) == (0, "new")
        flush(services, "all")
        assert outcome(other, short) == (0, "evicted")
    # The decode worker computes this prefix, so that the prefill worker never sees it.
    greedy(client, prefix := random_prompt(4, SHORT))
    flush(services, "all")
    usage = greedy(client, prefix + long).usage
    assert usage.sources.handoff and usage.miss_reason == "evicted"


@BOTH_ROUTES
@pytest.mark.parametrize("harm", ["flipped", "cut"])
def test_damage_is_named_whether_the_worker_or_the_store_finds_it(services, client, length, harm):
    prompt, before = random_prompt(f"{harm}{length}", length), page_files(services)
    greedy(client, prompt, 1)
    for path in page_files(services) - before:
        if harm == "cut":
            os.truncate(path, path.stat().st_size // 2)
        else:
            path.write_bytes(path.read_bytes()[:-4] + b"junk")
    flush(services, "device", "memory")
    assert outcome(client, prompt + random_prompt(5, length)) == (0, "damaged")
    flush(services, "device", "memory")
    assert outcome(client, prompt) == (length - 1, None)


def test_a_store_that_does_not_answer_is_too_slow(services, client):
    missed, found = random_prompt(6, SHORT), random_prompt(7, SHORT)
    client.generate_batch([missed, found], max_tokens=1)
    flush(services, "device")
    services.store.freeze()
    try:
        assert outcome(client, missed) == (0, "too_slow")
    finally:
        services.store.thaw()
    wait_until(lambda: client.look_up_cache(found).cached_tokens, "the worker to reach its store again")
    assert outcome(client, found) == (SHORT - 1, None)
    wait_until(lambda: greedy(client, list(os.urandom(LONG))).usage.sources.handoff, "prefill to reach it too")


@pytest.fixture
def orderly_services(services, length, tmp_path):
    """Choices that ask the store start as their look-ups end, in any order. So for short prompts, these ask none."""
    if length == LONG:
        yield services
        return
    door_args, worker_args = ["--api-key", "default-key"], ["--prefetch-threshold", str(LONG)]
    with Stack(tiny_model(), tmp_path, door_args=door_args, worker_args=worker_args) as stack:
        yield stack


@BOTH_ROUTES
def test_the_choices_of_a_new_prompt_do_not_take_each_other_for_its_past(orderly_services, length):
    services, prompt = orderly_services, random_prompt(f"choices{length}", length)
    with Client(services.door.address, api_key="default-key") as client:
        reasons = [answer.usage.miss_reason for answer in client.sample(prompt, 3, max_tokens=1)]
    assert reasons == (["new"] * 3 if length == LONG else ["new", None, None])
    other = random_prompt(f"other{length}", length)
    for prompts, expected in (([prompt, other], "new"), ([prompt, other], None)):
        usage = post(services, "/v1/completions", prompt=prompts, n=3, max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["miss_reason"] == expected
    services.assert_clean()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_every_reply_has_the_reason(services, path, stream):
    text = f"{stream} {path} " * 10
    messages, usage_chunk = [{"role": "user", "content": text}], {"stream_options": {"include_usage": stream}}
    body = {
        "/v1/completions": {"prompt": text, "max_tokens": 1, **usage_chunk},
        "/v1/chat/completions": {"messages": messages, "max_tokens": 1, **usage_chunk},
        "/v1/responses": {"input": text, "max_output_tokens": 16},
        "/v1/messages": {"messages": messages, "max_tokens": 1},
    }[path]

    def reason():
        reply = post(services, path, stream=stream, **body)
        events = [event.get("response", event) for event in (reply if stream else [reply])]
        usage = [event["usage"] for event in events if event.get("usage")][-1]
        return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["miss_reason"]

    assert [reason(), reason()] == ["new", None]


def test_the_log_line_has_the_reason_and_parts_that_add_up_to_the_first_token(services, client):
    for request_id in ("cold", "warm"):
        greedy(client, random_prompt(8, LONG), request_id=request_id)
        flush(services, "device")

    def logged(request_id):
        records = map(json.loads, services.door.log_text().splitlines())
        return next((record for record in records if record.get("request_id") == request_id), None)

    cold, warm = logged("cold"), wait_until(lambda: logged("warm"), "the line")
    assert (cold["miss_reason"], warm.get("miss_reason")) == ("new", None)
    assert cold["prefill_seconds"] > 0 and warm["pull_seconds"] > 0
    for line in (cold, warm):
        assert sum(line[f"{part}_seconds"] for part in TTFT_PARTS) == pytest.approx(line["ttft_seconds"])
        assert line["ttft_seconds"] <= line["seconds"]
    [prefill], [decode] = services.prefills, services.decodes
    assert prefill.metric("kvrelay_busy_seconds_total", phase="prefill") > 0
    assert prefill.metric("kvrelay_busy_seconds_total", phase="decode") == 0
    assert decode.metric("kvrelay_busy_seconds_total", phase="decode") > 0


@BOTH_ROUTES
def test_a_look_up_foretells_the_next_request_in_every_tier(services, client, length):
    prompt = random_prompt(f"foretold{length}", length)
    assert client.look_up_cache(prompt).sources == TokenSources(computed=length)
    assert outcome(client, prompt) == (0, "new")
    for tier, flushed in {"device": [], "memory": ["device"], "backend": ["device", "memory"]}.items():
        flush(services, *flushed)
        foretold = client.look_up_cache(prompt)
        assert foretold.sources == greedy(client, prompt, 1).usage.sources
        assert getattr(foretold.sources, tier) == foretold.cached_tokens == foretold.prompt_tokens - 1
    flush(services, "device")
    greedy(client, prompt[: 2 * PAGE_SIZE + 1], 1)
    longer = prompt + random_prompt(9, length)
    foretold, got = client.look_up_cache(longer).sources, greedy(client, longer, 1).usage.sources
    assert (foretold.device, foretold.memory) == (got.device, got.memory) == (32, length - 33)
    assert client.look_up_cache(prompt, prompt_logprobs=0).cached_tokens == 0


@pytest.mark.parametrize("prompt", ["in a list " * 20, random_prompt(13, SHORT)], ids=["text", "ids"])
def test_a_look_up_takes_a_completions_body_whose_prompt_is_a_list_of_one(services, prompt):
    body = {"prompt": [prompt], "max_tokens": 1, "logprobs": None}
    post(services, "/v1/completions", **body)
    foretold = post(services, "/v1/cache/lookup", **body)["cached_tokens"]
    assert foretold == post(services, "/v1/completions", **body)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_a_look_up_knows_that_the_prefill_worker_decides_where_a_hit_ends(services, client):
    greedy(client, prefix := random_prompt(10, SHORT), 1)
    flush(services, "memory", "backend")
    assert client.look_up_cache(prefix).sources.device == SHORT - 1
    longer = prefix + random_prompt(11, LONG)
    assert client.look_up_cache(longer).cached_tokens == greedy(client, longer, 1).usage.cached_tokens


def test_a_look_up_computes_moves_uses_and_counts_nothing(services, client):
    prompt = random_prompt(12, LONG)
    greedy(client, prompt, 1)
    flush(services, "device", "memory")

    def traces():
        names = "store_(hits|misses|transfer_bytes)|pages_pulled|prompt_tokens|cache_misses|cached_tokens|routes|busy"
        samples = [process.samples(f"^kvrelay_.*({names})") for process in services.processes]
        return samples, {path: path.stat().st_mtime_ns for path in page_files(services)}

    before = traces()
    assert [client.look_up_cache(prompt).sources.backend for _ in range(2)] == [LONG - 1] * 2
    assert traces() == before
    greedy(client, prompt, 1)
    assert all(now != then for now, then in zip(traces(), before, strict=True))


async def test_a_chat_is_looked_up_with_its_tools_and_for_its_own_tenant_and_salt_alone(services):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER_SCHEMA}}]
    body = {"messages": [{"role": "user", "content": "Rain?"}], "tools": tools, "max_tokens": 1, "temperature": 0}
    post(services, "/v1/chat/completions", **body)
    foretold = post(services, "/v1/cache/lookup", **body)
    usage = post(services, "/v1/chat/completions", **body)["usage"]
    details = usage["prompt_tokens_details"]
    assert details.pop("miss_reason") is None and details["cached_tokens"] > 0
    assert foretold == {"prompt_tokens": usage["prompt_tokens"], **details}
    async with AsyncClient(services.door.address, api_key="default-key") as client:
        assert (await client.look_up_cache(body["messages"], tools=tools)).cached_tokens == details["cached_tokens"]

    assert post(services, "/v1/cache/lookup", **body, cache_salt="other")["cached_tokens"] == 0
    assert post(services, "/v1/cache/lookup", "other-key", **body)["cached_tokens"] == 0
    flush(services, "all")
    for key, reason in {"other-key": "new", "default-key": "evicted"}.items():
        usage = post(services, "/v1/chat/completions", key, **body)["usage"]
        assert usage["prompt_tokens_details"]["miss_reason"] == reason


@pytest.mark.parametrize(
    ("key", "body", "status", "words"),
    [
        ("default-key", {}, 400, "one of prompt and messages"),
        ("default-key", {"prompt": "a", "messages": [{"role": "user"}]}, 400, "one of prompt and messages"),
        ("default-key", {"prompt": ["a", "b"]}, 400, "one prompt"),
        ("default-key", {"prompt": []}, 400, "prompt"),
        ("default-key", {"prompt": "a", "thinking_budget": -5}, 400, "thinking_budget"),
        ("default-key", {"prompt": [5] * 100_000}, 400, "maximum context length"),
        ("default-key", {"prompt": "a", "model": "another"}, 404, "another"),
        ("wrong-key", {"prompt": "a"}, 401, "key"),
    ],
)
def test_a_bad_look_up_is_refused_by_name(services, key, body, status, words):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        post(services, "/v1/cache/lookup", key, **body)
    with refusal.value as reply:
        assert reply.code == status and words in json.load(reply)["error"]["message"]
