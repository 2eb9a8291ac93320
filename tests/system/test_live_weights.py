"""Updates of the weights on real processes, held to transformers."""

import hashlib
import itertools
import json
import random
import shutil
import threading
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay import Client, Code, RequestError
from tests.support.models import VOCAB_SIZE, reference_logprobs, tiny_model
from tests.support.programs import wait_until
from tests.support.stack import PAGE_SIZE, Stack, http_get, http_post

GREEDY = {"temperature": 0, "ignore_eos": True}
OTHER_ROUTES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/embeddings": {"input": "Hi"},
}


def fingerprint_of(folder):
    """As docs/rollouts.md defines it."""
    digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in folder.glob("*.safetensors"))
    return "fp_" + hashlib.sha256(b"".join(digests)).hexdigest()[:12]


def prompt_of(length, seed):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


def assert_is_greedy(folder, prompt, output):
    """One pass of transformers checks every token. Of two that tie to within rounding, either will do."""
    logprobs = reference_logprobs(folder, [*prompt, *output])[len(prompt) - 1 : -1]
    assert (logprobs.max(-1).values - logprobs[range(len(output)), list(output)]).max() < 1e-4


@pytest.fixture(scope="module")
def checkpoints():
    """By fingerprint. The workers start on the first."""
    return {fingerprint_of(folder): folder for folder in (tiny_model(seed=seed) for seed in range(6))}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, checkpoints):
    folder = tmp_path_factory.mktemp("live")
    stack = Stack(tiny_model(), folder, decode=2, door_args=["--prefill-threshold", 48])
    stack.decodes[1].args += ["--tp-size", "2"]
    with stack:
        yield stack


@pytest.fixture
def client(fleet):
    with Client(fleet.door.address) as client:
        yield client


def status(door):
    return json.loads(http_get(f"{door.http_url}/admin/status"))


def statuses(door):
    return {worker["address"]: worker for worker in status(door)["workers"]}


def stream_over_http(door, prompt, max_tokens):
    """Each choice's tokens, and the fingerprints of all events."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "n": 2, "stream": True, "return_token_ids": True, **GREEDY}
    request = urllib.request.Request(f"{door.http_url}/v1/completions", json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    outputs = [[], []]
    for choice in itertools.chain.from_iterable(event["choices"] for event in events):
        outputs[choice["index"]] += choice["token_ids"]
    return outputs, {event["system_fingerprint"] for event in events}


def test_ten_updates_under_load_fail_no_request_and_each_reply_is_that_of_its_fingerprint(fleet, client, checkpoints):
    prompts = [prompt_of(length, seed) for seed, length in enumerate((5, 20, 70, 70, 130, 130))]
    replies, stop, names = Counter(), threading.Event(), list(checkpoints)

    def over_http(prompt):
        return stream_over_http(fleet.door, prompt, 24)

    def over_grpc(prompt):
        parts = list(client.stream(prompt, max_tokens=24, **GREEDY))
        return [[token for part in parts for token in part.token_ids]], {part.system_fingerprint for part in parts}

    def as_batch(prompt):
        answers = client.generate_batch([prompt] * 3, max_tokens=24, **GREEDY)
        return [each.token_ids for each in answers], {each.system_fingerprint for each in answers}

    def keep_asking(ask):
        seen = Counter()
        for prompt in itertools.cycle(prompts):
            outputs, (name,) = ask(prompt)
            seen.update((name, tuple(prompt), tuple(output)) for output in outputs)
            if stop.wait(0.05):
                return seen

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(keep_asking, ask) for ask in (over_http, over_grpc, as_batch)]
        try:
            for name in names[1:] + names[:1] + names[1:5]:
                updated = client.update_weights(checkpoints[name])
                assert (updated.system_fingerprint, len(updated.workers), updated.pending_workers) == (name, 3, [])
                target = "" if name == names[0] else name  # Going back to the workers' own weights ends the update.
                wait_until(lambda target=target: status(fleet.door).get("target_fingerprint", "") == target, "a target")
                answer = client.generate(prompts[4], max_tokens=24, **GREEDY)
                assert answer.system_fingerprint == name
                replies[name, tuple(prompts[4]), tuple(answer.token_ids)] += 1
        finally:
            stop.set()
        for load in loads:
            replies += load.result()

    assert {name for name, _, _ in replies} == set(names)
    assert len({output for _, prompt, output in replies if prompt == tuple(prompts[4])}) >= len(names)
    for name, prompt, output in replies:
        assert len(output) == 24
        assert_is_greedy(checkpoints[name], prompt, output)
    door = fleet.door
    assert door.metric("kvrelay_weight_updates_total", result="done") == 10
    assert door.metric("kvrelay_worker_weights", fingerprint=names[4]) == door.metric("kvrelay_worker_weights") == 3
    assert door.metric("kvrelay_handoffs_total", result="complete") and not door.metric("kvrelay_failovers_total")
    fleet.assert_clean()


def test_new_weights_miss_and_rolling_back_hits(fleet, client, checkpoints):
    old, new = list(checkpoints.values())[:2]
    prompt, cached = prompt_of(3 * PAGE_SIZE - 1, seed=100), []
    for folder in (old, new, old):
        reply = http_post(f"{fleet.door.http_url}/admin/update_weights", {"model": str(folder)})
        body = {"prompt": prompt, "max_tokens": 1, "return_token_ids": True, **GREEDY}
        answer = http_post(f"{fleet.door.http_url}/v1/completions", body)
        assert answer["system_fingerprint"] == reply["system_fingerprint"] == fingerprint_of(folder)
        assert_is_greedy(folder, prompt, answer["choices"][0]["token_ids"])
        for route, other in OTHER_ROUTES.items():
            assert http_post(fleet.door.http_url + route, other)["system_fingerprint"] == fingerprint_of(folder)
        cached.append(answer["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, 0, 2 * PAGE_SIZE]


def test_a_folder_that_is_overwritten_gets_a_new_name_and_a_bad_one_changes_nothing(
    fleet, client, checkpoints, tmp_path
):
    prompt, file = prompt_of(40, seed=101), tmp_path / "model.safetensors"
    shutil.copy(tiny_model() / "config.json", tmp_path)
    for source in list(checkpoints.values())[2:4]:
        file.write_bytes((source / file.name).read_bytes())
        assert client.update_weights(tmp_path).system_fingerprint == fingerprint_of(source)
        assert_is_greedy(source, prompt, client.generate(prompt, max_tokens=8, **GREEDY).token_ids)

    before = statuses(fleet.door)
    with pytest.raises(RequestError, match="another architecture") as refusal:
        client.update_weights(tiny_model("qwen3"))
    assert refusal.value.code is Code.INVALID_ARGUMENT
    for address, worker in statuses(fleet.door).items():
        assert (worker["state"], worker["update"], worker["weights"]) == ("ready", "", str(tmp_path))
        assert worker["system_fingerprint"] == before[address]["system_fingerprint"]
    assert_is_greedy(source, prompt, client.generate(prompt, max_tokens=8, **GREEDY).token_ids)


def test_a_worker_that_restarts_serves_the_current_weights(fleet, client, checkpoints):
    name, folder = list(checkpoints.items())[5]
    returning, other = fleet.decodes
    returning.kill()
    wait_until(lambda: statuses(fleet.door)[returning.address]["state"] == "down", "the worker to be missed")
    assert client.update_weights(folder).pending_workers == [returning.address]
    other.kill()
    returning.start()
    prompt = prompt_of(10, seed=102)
    answer = client.generate(prompt, max_tokens=8, **GREEDY)  # It waits for the worker.
    assert answer.system_fingerprint == name
    assert_is_greedy(folder, prompt, answer.token_ids)
