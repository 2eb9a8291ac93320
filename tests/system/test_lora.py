"""Adapters through real services: two front doors, a prefill worker, and two decode workers of which one is sharded."""

import json
import shutil
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.adapters import write_adapter
from kvrelay import Client, Code, RequestError
from kvrelay.shared.lora.source import WEIGHTS_FILE
from tests.support.adapters import RECIPES, Peft
from tests.support.models import tiny_model
from tests.support.programs import wait_until
from tests.support.stack import Stack, http_get
from tests.support.steps import random_tokens

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def peft(tmp_path_factory):
    return Peft(tiny_model(), tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def fleet(peft, tmp_path_factory):
    flags = ["--lora", f"everywhere={peft.folders['everywhere']}"]
    slots = ["--max-loras", 3, "--max-lora-rank", 40]
    stack = Stack(tiny_model(), tmp_path_factory.mktemp("lora"), decode=2, worker_args=slots, door_args=flags)
    stack.decodes[1].args += ["--tp-size", "2"]
    stack.other_door = stack.add_door([], stack.decodes[1:])
    stack.other_door.args = [arg for arg in stack.other_door.args if arg not in flags]
    with stack, Client(stack.door.address) as stack.client, Client(stack.other_door.address) as stack.other_client:
        stack.other_door.wait_ready()
        for name in ("attention", "patterns"):
            stack.client.load_adapter(name, peft.folders[name])
        yield stack


def post(door, path, **body):
    request = urllib.request.Request(door.http_url + path, json.dumps(body).encode())
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, json.load(reply)


def names(client):
    return [adapter.name for adapter in client.list_adapters()]


def host_bytes(fleet):
    return [worker.metric("kvrelay_adapter_host_bytes") for worker in (*fleet.prefills, *fleet.decodes)]


def rest_of(stream):
    return [token for part in stream for token in part.token_ids]


@pytest.mark.parametrize("door", ["client", "other_client"])
def test_three_adapters_and_the_base_model_at_once_match_peft(fleet, peft, door):
    client = getattr(fleet, door)
    wait_until(lambda: len(names(client)) == 3, "the front door to learn of the adapters")
    (prompt,) = random_tokens([600], seed=len(door))
    streams = {name: client.stream(prompt, model=name or "", max_tokens=30, **GREEDY) for name in (*RECIPES, None)}
    with ThreadPoolExecutor(4) as pool:
        outputs = dict(zip(streams, pool.map(rest_of, streams.values()), strict=True))
    for name, output in outputs.items():
        peft.assert_greedy(name, prompt, output)
    assert len(set(map(tuple, outputs.values()))) == 4
    if door == "client":  # the other front door has no prefill worker
        assert sum(worker.metric("kvrelay_prompt_tokens_total", source="handoff") for worker in fleet.decodes)
    fleet.assert_clean()


def test_embeddings_use_the_adapter(fleet, peft):
    (prompt,) = random_tokens([20])
    expected = peft.run("patterns", prompt).hidden_states[-1][0, -1].numpy()
    (found,) = np.array(fleet.client.embed([prompt], model="patterns"))
    assert np.allclose(found / np.linalg.norm(found), expected / np.linalg.norm(expected), atol=1e-4)


def test_another_adapter_under_the_same_name_hits_no_page(fleet, peft):
    (prompt,) = random_tokens([100], seed=1)
    cached = []
    for name in ("attention", "patterns", "attention"):
        assert post(fleet.door, "/v1/load_lora_adapter", lora_name="x", lora_path=str(peft.folders[name]))[0] == 200
        body = {"model": "x", "prompt": prompt, "max_tokens": 8, "return_token_ids": True, **GREEDY}
        _, reply = post(fleet.door, "/v1/completions", **body)
        peft.assert_greedy(name, prompt, reply["choices"][0]["token_ids"])
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
        fleet.assert_clean()
    assert cached == [0, 0, 96]
    cards = json.loads(http_get(fleet.door.http_url + "/v1/models"))["data"]
    assert (cards[-1]["id"], cards[-1]["parent"]) == ("x", cards[0]["id"])
    assert [post(fleet.door, "/v1/unload_lora_adapter", lora_name="x")[0] for _ in range(2)] == [200, 404]
    assert post(fleet.door, "/v1/completions", **body)[0] == 404


def test_unloading_waits_for_no_request_and_frees_the_weights_after_the_last(fleet, tmp_path):
    client, before = fleet.client, host_bytes(fleet)
    client.load_adapter("brief", folder := write_adapter(tiny_model(), tmp_path / "brief", 4, 0))
    shutil.rmtree(folder)
    assert len(client.sample("Hello", 3, model="brief", max_tokens=4)) == 3
    cancelled, running = (client.stream("Hello", n, model="brief", max_tokens=4000, **GREEDY) for n in (3, 1))
    next(cancelled)
    cancelled.close()
    next(running)
    client.unload_adapter("brief")
    with pytest.raises(RequestError, match="'brief' is not served"):
        client.generate("Hello", model="brief")
    assert sum(host_bytes(fleet)) > sum(before)
    assert next(running).token_ids
    running.close()
    wait_until(lambda: host_bytes(fleet) == before, "the weights to be freed")
    fleet.assert_clean()


def test_what_cannot_be_served_is_refused_when_it_is_loaded(fleet, peft, tmp_path):
    wide, unmatched = (write_adapter(tiny_model(), tmp_path / str(rank), rank, 0) for rank in (41, 2))
    weights = unmatched / WEIGHTS_FILE
    weights.write_bytes(weights.read_bytes().replace(b"_proj", b"_fake"))
    for name, path, code, reason in [
        ("bad", wide, Code.INVALID_ARGUMENT, "--max-lora-rank is 40"),
        ("bad", unmatched, Code.INVALID_ARGUMENT, "matches no module"),
        ("bad", tmp_path / "missing", Code.NOT_FOUND, "is not a folder"),
        ("bad", "", Code.INVALID_ARGUMENT, "path must be"),
        ("two\nlines", wide, Code.INVALID_ARGUMENT, "name must be"),
        (str(tiny_model()), wide, Code.INVALID_ARGUMENT, "base model"),
    ]:
        with pytest.raises(RequestError, match=reason) as caught:
            fleet.client.load_adapter(name, path)
        assert caught.value.code is code
    for name in ("attention", "patterns"):
        fleet.client.load_adapter(name, peft.folders[name], pinned=True)
    with pytest.raises(RequestError, match="may not take all 3"):
        fleet.client.load_adapter("bad", peft.folders["everywhere"], pinned=True)
    assert names(fleet.client) == list(RECIPES)


def test_adapters_outlive_a_worker_and_a_front_door(fleet, peft):
    """Last, since it does harm."""
    client, (plain, sharded), (prompt,) = fleet.client, fleet.decodes, random_tokens([40], seed=2)
    fleet.other_client.unload_adapter("everywhere")
    wait_until(lambda: "everywhere" not in names(client), "the other front door's change")
    started = []
    while not sharded.metric("kvrelay_num_requests_running"):
        name, own = ("attention", "patterns")[len(started) % 2], [len(started), *prompt]
        stream = client.stream(own, model=name, max_tokens=300, **GREEDY)
        started.append((name, own, next(stream).token_ids, stream))
    sharded.kill()
    for name, own, head, stream in started:
        peft.assert_greedy(name, own, head + rest_of(stream))
    assert fleet.door.metric("kvrelay_failovers_total")

    adapters = client.list_adapters()
    for process in (fleet.door, plain):  # only the prefill worker can tell them of the adapters
        process.kill()
        process.start()
    fleet.door.wait_ready()
    with Client(fleet.door.address) as client:
        assert client.list_adapters() == adapters  # its --lora flag has not undone the unloading
        peft.assert_greedy(
            "patterns", prompt, client.generate(prompt, model="patterns", **GREEDY, max_tokens=8).token_ids
        )
