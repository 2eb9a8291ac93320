"""Leaks, hangs, restarts and health, with real processes. Between services they speak TLS."""

import contextlib
import http.client
import itertools
import json
import os
import socket
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest

from kvrelay import Client
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.rpc.settings import ServerSettings
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.certificates import Authority, as_flags
from tests.support.models import tiny_model
from tests.support.programs import wait_until
from tests.support.prompts import at_once, greedy, random_prompt
from tests.support.stack import Stack, http_get

POOL_TOKENS = 1024
SABOTAGED_WORKER = Path(__file__).parents[1] / "support" / "sabotaged_worker.py"
_seeds = itertools.count()


def fresh_prompt(length):
    return random_prompt(next(_seeds), length)


def order(workers, text):
    for worker in workers:
        draft = worker.orders.with_suffix(".draft")
        draft.write_text(str(text))
        draft.replace(worker.orders)


def total(processes, name, **labels):
    return sum(process.metric("kvrelay_" + name, **labels) for process in processes)


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    limits = ["--kv-cache-tokens", POOL_TOKENS, "--max-running-requests", 4, "--max-waiting-requests", 8]
    timing = ["--max-batch-tokens", 64, "--stuck-seconds", 3, "--drain-seconds", 1]
    door_args = ["--heartbeat-timeout", 3, "--max-unread-tokens", 64, "--failover-timeout", 120]
    folder = tmp_path_factory.mktemp("faults")
    tls = Authority(folder / "tls").issue()
    arguments = {
        "worker_args": [*limits, *timing, *as_flags(tls)],
        "store_args": [*as_flags(tls), "--tls-client-auth"],
        "door_args": [*door_args, "--tls-ca", tls["tls_ca"]],
    }
    stack = Stack(tiny_model(), folder, decode=2, **arguments)
    stack.tls = tls
    for worker in stack.workers:
        worker.orders = folder / f"{worker.name}.orders"
        worker.program, worker.env = ["-P", str(SABOTAGED_WORKER)], os.environ | {"ORDERS": str(worker.orders)}
    order(stack.workers, "")
    with stack:
        yield stack


@pytest.fixture
def fleet(shared_fleet):
    """Whole at the start of each test, and clean at its end."""
    for process in shared_fleet.processes:
        if not process.running:
            process.start()
    shared_fleet.wait_ready()
    try:
        yield shared_fleet
    finally:
        order(shared_fleet.workers, "")
        for process in shared_fleet.processes:
            process.thaw()
    shared_fleet.assert_clean()


@pytest.fixture
def client(fleet):
    with Client(fleet.door.address, timeout=200) as client:
        yield client


def cold(client, prompt, **options):
    """What the request gives with no cached page."""
    return greedy(client, prompt, cache_salt=f"cold-{next(_seeds)}", **options).token_ids


def wait_for_handoffs(client):
    """Until a long prompt is computed by prefill and pulled from the store."""
    wait_until(lambda: greedy(client, fresh_prompt(600), 1).usage.sources.handoff == 592, "a hand-off")


def post(fleet, path="/v1/completions", *, receive_buffer=None, **body):
    """Sends a request and reads nothing. Closing the result is a disconnect."""
    connection = http.client.HTTPConnection("127.0.0.1", fleet.door.http_port, timeout=120)
    if receive_buffer:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 500)  # the sender's buffer scales with this
        connection.sock.connect(("127.0.0.1", fleet.door.http_port))
    body = {"model": str(fleet.model), "ignore_eos": True, "temperature": 0} | body
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    return contextlib.closing(connection)


def test_workers_take_only_tls_and_the_store_only_callers_with_a_certificate(fleet, client):
    def answers(process, **tls):
        with Dialer.from_settings(ServerSettings(**tls)).channel(process.address) as channel:
            call = channel.unary_unary("/grpc.health.v1.Health/Check").future(b"", timeout=60)
            return call.code() is grpc.StatusCode.OK

    callers = [{}, {"tls_ca": fleet.tls["tls_ca"]}, fleet.tls]
    assert [answers(fleet.decodes[0], **tls) for tls in callers] == [False, True, True]
    assert [answers(fleet.store, **tls) for tls in callers] == [False, False, True]
    wait_for_handoffs(client)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("moment", ["queued", "in prefill", "pulling", "retracted", "generating"])
def test_a_disconnect_leaks_nothing_and_stops_the_work(fleet, client, moment, stream):
    retractions = total(fleet.decodes, "retractions_total")
    count, length, has_come = {
        "queued": (10, 20, lambda: total(fleet.decodes, "num_requests_waiting") >= 2),
        "in prefill": (1, 700, lambda: total(fleet.prefills, "num_requests_running")),
        "pulling": (1, 200, lambda: total(fleet.decodes, "queue_depth", queue="pulling")),
        "retracted": (4, 400, lambda: total(fleet.decodes, "retractions_total") > retractions),
        "generating": (1, 20, lambda: total(fleet.decodes, "num_requests_running")),
    }[moment]
    # Two of the retracted case's requests are admitted together, and outgrow a pool.
    pace, max_tokens = (0.01, 170) if moment == "retracted" else (0.2, POOL_TOKENS - length)
    wait_for_handoffs(client)
    order(fleet.workers, pace)
    if moment == "pulling":
        fleet.store.freeze()
    with contextlib.ExitStack() as connections:
        for _ in range(count):
            prompt = fresh_prompt(length)
            connections.enter_context(post(fleet, prompt=prompt, max_tokens=max_tokens, stream=stream))
        wait_until(has_come, f"a request to be {moment}")
        order(fleet.workers, 0.2)
        made = total(fleet.decodes, "generation_tokens_total")
    fleet.store.thaw()
    fleet.assert_clean()
    assert total(fleet.decodes, "generation_tokens_total") - made <= count * 20  # steps, of 0.2 s each
    order(fleet.workers, "")
    assert greedy(client, prompt).token_ids == cold(client, prompt)


@pytest.mark.parametrize("fault", ["freeze", "kill", "freeze all"])
def test_streams_outlive_their_decode_worker(fleet, client, fault):
    sampled = {"temperature": 0.9, "seed": 7, "max_tokens": 60}
    variants = [
        {"temperature": 0, "max_tokens": 60, "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 1},
        sampled | {"ignore_eos": True, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
        sampled | {"regex": r"([a-f][0-9]){20}"},
        sampled | {"regex": r"([a-f][0-9]){16}x1y2z3", "stop": "x1y2"},
    ]
    cases = [(fresh_prompt(30), options) for options in variants for _ in range(2)]
    expected = at_once(lambda case: client.generate(case[0], cache_salt="undisturbed", **case[1]), cases)
    lost = total([fleet.door], "failovers_total", reason="lost")
    order(fleet.decodes, 0.2)
    streams = [client.stream(prompt, **options) for prompt, options in cases]
    parts = at_once(lambda stream: [next(stream), next(stream)], streams)
    if fault == "freeze all":  # so they go on where they were
        for worker in fleet.decodes:
            worker.freeze()
        wait_until(lambda: total([fleet.door], "queue_depth", queue="no_worker") == len(cases), "the streams to wait")
        for worker in fleet.decodes:
            worker.thaw()
    else:
        getattr(max(fleet.decodes, key=lambda worker: worker.metric("kvrelay_num_requests_running")), fault)()
    order(fleet.decodes, "")
    for stream, received, whole in zip(streams, parts, expected, strict=True):
        received += stream
        assert [token for part in received for token in part.token_ids] == whole.token_ids
        assert "".join(part.text for part in received) == whole.text
        assert received[-1].finish_reason == whole.finish_reason
        assert sum(len(part.logprobs) for part in received) == len(whole.logprobs)
        assert sum(len(part.prompt_logprobs) for part in received) == len(whole.prompt_logprobs)
        assert received[-1].usage.cached_tokens == 0
    assert total([fleet.door], "failovers_total", reason="lost") > lost


def test_a_stream_outlives_its_matcher_process(fleet, client):
    prompt, options = fresh_prompt(30), {"temperature": 0.9, "seed": 7, "max_tokens": 60, "regex": "([a-f][0-9]){20}"}
    expected = client.generate(prompt, **options)
    failovers = total([fleet.door], "failovers_total", reason="draining")
    order(fleet.decodes, 0.2)
    stream = client.stream(prompt, **options)
    parts = [next(stream), next(stream)]
    for worker in fleet.decodes:
        [fork_server] = psutil.Process(worker.popen.pid).children()
        for matcher_process in fork_server.children():
            matcher_process.kill()
    order(fleet.decodes, "")
    assert [token for part in (*parts, *stream) for token in part.token_ids] == expected.token_ids
    assert total([fleet.door], "failovers_total", reason="draining") > failovers


@pytest.mark.parametrize("victim", ["prefill", "store"])
def test_a_frozen_prefill_worker_or_store_costs_time_only_and_other_streams_go_on(fleet, client, victim):
    prompt, process = fresh_prompt(700), fleet.store if victim == "store" else fleet.prefills[0]
    expected = cold(client, prompt)
    wait_for_handoffs(client)
    order(fleet.workers, 0.05)
    with (
        contextlib.closing(client.stream(fresh_prompt(5), max_tokens=300, ignore_eos=True)) as bystander,
        ThreadPoolExecutor() as pool,
    ):
        next(bystander)
        answer = pool.submit(greedy, client, prompt)
        wait_until(lambda: total(fleet.prefills, "num_requests_running"), "prefill to begin")
        process.freeze()
        for _ in range(5):
            next(bystander)
        assert answer.result().token_ids == expected
    assert answer.result().usage.cached_tokens == 0
    process.thaw()
    order(fleet.workers, "")
    wait_for_handoffs(client)


def test_a_worker_that_disagrees_is_refused_by_name_and_a_killed_one_is_used_again(fleet, client):
    (prefill,) = fleet.prefills
    prompt = fresh_prompt(700)
    expected = cold(client, prompt)
    prefill.kill()
    prefill.start("--dtype", "float16", "--page-size", 32).wait_ready()
    wait_until(lambda: fleet.door.metric("kvrelay_workers", state="refused"), "the refusal")
    assert "dtype is float16, but the fleet's is float32" in fleet.door.log_text()
    assert "page_size is 32, but the fleet's is 16" in fleet.door.log_text()
    answer = greedy(client, prompt)
    assert (answer.token_ids, answer.usage.sources.computed) == (expected, 700)
    prefill.kill()
    prefill.start().wait_ready()
    wait_for_handoffs(client)


def test_a_worker_of_another_architecture_says_that_it_is_refused(fleet):
    (prefill,) = fleet.prefills
    prefill.kill()
    prefill.start("--model", tiny_model("mistral"))
    try:
        wait_until(
            lambda: "a front door refuses this worker" in prefill.log_text().rpartition("listening")[2], "it", 240
        )
        with pytest.raises(urllib.error.HTTPError) as refusal:
            http_get(f"{prefill.http_url}/health")
        with refusal.value as response:
            assert b"refused by the front door: another architecture: windows is" in response.read()
        assert "another architecture: windows is" in fleet.door.log_text()
        assert http_get(f"{prefill.http_url}/live") == "live\n"
    finally:
        prefill.kill()


def test_a_killed_store_and_front_door_recover_with_no_other_restart(fleet, client):
    order(fleet.decodes, 0.2)
    with post(fleet, prompt=fresh_prompt(20), max_tokens=1000):
        wait_until(lambda: total(fleet.decodes, "num_requests_running"), "the request to run")
        fleet.door.kill()
        fleet.assert_clean()  # a dead front door's sequences are stopped
    order(fleet.decodes, "")
    fleet.store.kill()
    fleet.store.start()
    fleet.door.start()
    fleet.wait_ready()
    with Client(fleet.door.address) as client:
        wait_for_handoffs(client)


@pytest.fixture
def occupy(fleet):
    """Slows the decode workers. Each call adds a long request, and returns when they hold all of its choices.

    The router need not split requests evenly, so a test must not count on which worker takes one.
    """
    order(fleet.decodes, 0.2)
    expected = 0
    with contextlib.ExitStack() as connections:

        def add_request(choices=1):
            nonlocal expected
            expected += choices
            connections.enter_context(post(fleet, prompt=fresh_prompt(2), max_tokens=500, ignore_eos=True, n=choices))
            wait_until(lambda: num_held(fleet) == expected, "the workers to take the request")

        yield add_request


def num_held(fleet):
    return total(fleet.decodes, "num_requests_running") + total(fleet.decodes, "num_requests_waiting")


def num_displaced(fleet):
    return total([fleet.door], "failovers_total", reason="displaced")


def test_overload_is_refused_at_once(fleet, occupy):
    for _ in range(2 * (4 + 8)):
        occupy()
    for stream in (False, True):
        with post(fleet, prompt=[5], max_tokens=1, stream=stream) as connection:
            assert connection.getresponse().status == 429


def test_a_request_that_fills_every_worker_makes_way_for_a_small_one(fleet, occupy):
    """It holds most of a queue, so the worker itself finds room for the small one, and nothing is displaced."""
    num_singles = 0
    while total(fleet.decodes, "num_requests_running") < 2 * 4:
        occupy()
        num_singles += 1
    occupy(choices=2 * (4 + 8) - num_singles)
    before = num_displaced(fleet)
    with post(fleet, prompt=[5], max_tokens=1) as small:
        wait_until(lambda: total(fleet.decodes, "num_requests_waiting") == 2 * 8 + 1, "room")
        assert num_displaced(fleet) == before
        order(fleet.decodes, "")
        assert small.getresponse().status == 200


def test_a_large_request_is_displaced_for_a_small_one_that_every_worker_refuses(fleet, occupy):
    occupy(choices=5)  # However they are split, they are large on one worker and fill at most half of its queue.
    for _ in range(2 * (4 + 8) - 5):
        occupy()
    before = num_displaced(fleet)
    with post(fleet, prompt=[5], max_tokens=1) as small:
        wait_until(lambda: num_displaced(fleet) > before, "room")
        order(fleet.decodes, "")
        assert small.getresponse().status == 200


def test_a_client_that_stops_reading_is_set_aside_and_then_gets_everything(fleet, client):
    body = {"messages": [{"role": "user", "content": "Hello"}], "logprobs": True, "top_logprobs": 20, "n": 2}
    with post(fleet, "/v1/chat/completions", receive_buffer=4096, max_tokens=500, stream=True, **body) as connection:
        wait_until(lambda: total([fleet.door], "queue_depth", queue="paused"), "the stream to be paused", 120)
        assert len(greedy(client, fresh_prompt(20)).token_ids) == 8
        lines = [line[6:] for line in connection.getresponse() if line.startswith(b"data: {")]
    choices = [choice for line in lines for choice in json.loads(line)["choices"]]
    assert sum(len((choice.get("logprobs") or {}).get("content") or ()) for choice in choices) == 2 * 500


def test_a_grpc_client_that_stops_reading_is_set_aside_too(fleet):
    sampling = pb.Sampling(max_tokens=300, temperature=0, ignore_eos=True, logprobs=20)
    request = pb.GenerateRequest(token_ids=fresh_prompt(20), sampling=sampling)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4096), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(fleet.door.address, small_window) as channel:
        call = InferenceServiceStub(channel).Generate(request, timeout=200)
        wait_until(lambda: total([fleet.door], "queue_depth", queue="paused"), "the stream to be paused", 120)
        wait_until(lambda: not total(fleet.decodes, "kv_pages", state="used"), "its pages to be let go")
        assert sum(len(reply.logprobs) for reply in call) == 300


def test_a_rolling_restart_of_all_workers_under_load_fails_no_request(fleet, client):
    prompts = [fresh_prompt(length) for length in (10, 100, 600)]
    expected = [cold(client, prompt, max_tokens=80) for prompt in prompts]
    handed_back = total([fleet.door], "failovers_total", reason="draining")
    order(fleet.decodes, 0.03)  # so that a stream outlasts a drain
    done = threading.Event()

    def load(prompt, token_ids):
        while not done.is_set():
            assert cold(client, prompt, max_tokens=80) == token_ids

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, *pair) for pair in zip(prompts, expected, strict=True)]
        try:
            for worker in fleet.workers:
                wait_until(lambda worker=worker: worker.metric("kvrelay_num_requests_running"), "it to have work")
                assert worker.stop() == 0
                worker.start()
                fleet.wait_ready()
        finally:
            done.set()
    for finished in loads:
        finished.result()
    assert total([fleet.door], "failovers_total", reason="draining") > handed_back


def test_readiness_follows_the_step_loop(fleet, client):
    (prefill,) = fleet.prefills
    wait_for_handoffs(client)
    order([prefill], 0.25)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(greedy, client, fresh_prompt(1000))  # takes longer than --stuck-seconds
        wait_until(lambda: answer.done() or not prefill.is_ready(), "the long prompt")
        assert answer.done() and answer.result().usage.sources.handoff == 992

    order(fleet.decodes, "hang")
    wait_until(lambda: not any(process.is_ready() for process in (*fleet.decodes, fleet.door)), "none to be ready")
    with pytest.raises(urllib.error.HTTPError, match="503") as stuck:
        http_get(f"{fleet.decodes[0].http_url}/live")
    stuck.value.close()
    order(fleet.decodes, "")
    fleet.wait_ready()

    order([prefill], "crash")
    assert prefill.popen.wait(60) == 1
