"""The tiers, with real processes. Every miss is checked beside the hit that shows the test could have had one."""

import contextlib
import os
import random
import shutil
from types import SimpleNamespace

import pytest

from kvrelay import Client
from kvrelay.services.cache_store.backends.base import parent_in
from kvrelay.shared.cache.keys import tenant_marker
from kvrelay.shared.request import TokenSources
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.v1.cache_store_pb2 import FlushTierRequest
from kvrelay.v1.cache_store_pb2_grpc import CacheStoreServiceStub
from kvrelay.v1.worker_pb2 import FlushDeviceRequest
from kvrelay.v1.worker_pb2_grpc import WorkerServiceStub
from tests.support.models import reference_greedy, tiny_model
from tests.support.programs import wait_until
from tests.support.prompts import at_once, greedy, random_prompt
from tests.support.redis import DistantRedis, RedisServer
from tests.support.stack import PAGE_SIZE, Stack

LONG = 40 * PAGE_SIZE + 1  # enough to go through prefill
STALL_SECONDS = 5  # the most that a stalled backend may cost a request


def checked(door, prompt, **options):
    """An answer whose tokens are transformers'."""
    with Client(door.address) as client:
        answer = greedy(client, prompt, **options)
    assert answer.token_ids == reference_greedy(tiny_model(), prompt, 8)
    return answer


def check(door, prompt, **options):
    """Where such an answer's KV came from."""
    return checked(door, prompt, **options).usage.sources


def leave_only_the_backend(stack):
    stack.assert_clean()
    for worker in stack.workers:
        with Dialer().channel(worker.address) as channel:
            WorkerServiceStub(channel).FlushDevice(FlushDeviceRequest())
    with Dialer().channel(stack.store.address) as channel:
        CacheStoreServiceStub(channel).FlushTier(FlushTierRequest(tier="STORE_TIER_MEMORY"))


def restart(stack, between):
    processes = [stack.door, *stack.prefills, *stack.decodes, stack.store]
    assert [process.stop() for process in processes] == [0] * len(processes)
    between()
    stack.store.start().wait_ready()
    for worker in (*stack.prefills, *stack.decodes):
        worker.env = {**os.environ, "PYTHONHASHSEED": str(random.randrange(1, 2**31))}
        worker.start()
    stack.door.start()
    stack.wait_ready()


def page_files(stack):
    return {path for path in (stack.folder / "pages").rglob("*") if path.is_file() and len(path.name) >= 60}


def heads_first(paths):
    """One chain's files in order, by the parents that their envelopes name."""
    child_of = {parent_in(path.read_bytes()): path for path in paths}
    ordered = [child_of[tenant_marker("")]]
    while child := child_of.get(bytes.fromhex(ordered[-1].stem)):
        ordered.append(child)
    return ordered


def test_pages_outlive_every_process_and_damaged_ones_are_written_afresh(tmp_path):
    sound, cut, flipped, tangled = (random_prompt(seed, LONG) for seed in range(4))
    with Stack(tiny_model(), tmp_path) as stack:
        files = {}
        for name, prompt in {"sound": sound, "cut": cut, "flipped": flipped, "tangled": tangled}.items():
            before = page_files(stack)
            assert check(stack.door, prompt) == TokenSources(handoff=LONG - 1, computed=1)
            stack.assert_clean()
            files[name] = page_files(stack) - before
            assert len(files[name]) == 40

        def damage():
            for path in files["cut"]:
                os.truncate(path, path.stat().st_size // 2)
            for path in files["flipped"]:
                path.write_bytes(path.read_bytes()[:-4] + b"junk")
            # Two early files are swapped, and more damage hides behind sound pages.
            paths = heads_first(files["tangled"])
            first, second = paths[0].read_bytes(), paths[1].read_bytes()
            paths[0].write_bytes(second)
            paths[1].write_bytes(first)
            paths[10].write_bytes(paths[10].read_bytes()[:-4] + b"junk")

        restart(stack, between=damage)
        assert check(stack.door, sound) == TokenSources(backend=LONG - 1, computed=1)
        assert check(stack.door, sound, cache_salt="another").cached == 0
        assert [check(stack.door, prompt).cached for prompt in (cut, flipped, tangled)] == [0, 0, 0]
        assert stack.decodes[0].metric("kvrelay_pages_pulled_total", result="damaged") >= 1
        leave_only_the_backend(stack)
        assert [check(stack.door, prompt).backend for prompt in (cut, flipped, tangled)] == [LONG - 1] * 3


def test_other_weights_under_the_same_name_other_dtypes_and_no_prefix_cache_never_hit(tmp_path):
    model, prompt = shutil.copytree(tiny_model(), tmp_path / "model"), random_prompt(0, 100)
    with Stack(model, tmp_path, prefill=0, worker_args=["--dtype", "bfloat16"]) as stack:
        [worker] = stack.decodes

        def cached_after_restart(*args):
            assert worker.stop() == 0
            worker.start(*args)
            stack.wait_ready()
            return cached()

        def cached():
            with Client(stack.door.address) as client:
                return greedy(client, prompt).usage.cached_tokens

        assert cached() == 0
        assert cached_after_restart("--dtype", "float16") == 0  # pages of the same size
        assert cached_after_restart("--no-prefix-cache") == cached() == 0
        assert cached_after_restart() == 96
        shutil.copy(tiny_model(seed=1) / "model.safetensors", model)
        assert cached_after_restart() == 0


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Two stores that share only a Redis, with front doors for one host (`near`), the other (`far`), and `across`."""
    folder = tmp_path_factory.mktemp("hosts")
    with RedisServer(folder) as redis, DistantRedis(redis) as far_redis:
        stack = Stack(tiny_model(), folder, backend=redis.url)
        far_store = stack.add_store("--memory-bytes", "2MiB", "--backend", far_redis.url, "--no-peer-transfer")
        far_decode = stack.add_worker("decode", "--store", far_store.address)
        far = stack.add_door([], [far_decode], "--store", far_store.address)
        across = stack.add_door(stack.prefills, [far_decode], "--cross-store-handoff", "always")
        with stack:
            for process in stack.processes:
                process.wait_ready()
            wait_until(lambda: across.metric("kvrelay_workers", state="ready") == 2, "both workers to join")
            doors = {"near": stack.door, "far": far, "across": across}
            yield SimpleNamespace(
                stack=stack, redis=redis, far_redis=far_redis, far_store=far_store, far_decode=far_decode, **doors
            )


def test_two_stores_hit_each_others_pages_and_a_chat_goes_on_anywhere(hosts):
    stack, near, far = hosts.stack, hosts.near, hosts.far
    for seed, (first, second) in enumerate([(near, far), (far, near)]):
        prompt = random_prompt(10 + seed, 60)
        with Client(first.address) as client:
            history = prompt + greedy(client, prompt, 40).token_ids
        stack.assert_clean()
        assert check(second, history) == TokenSources(backend=96, computed=4)


def test_a_hand_off_crosses_two_stores(hosts):
    assert check(hosts.across, random_prompt(20, LONG)) == TokenSources(handoff=LONG - 1, computed=1)


def test_keys_deleted_from_redis_shorten_the_hit(hosts):
    stack, redis, near, far = hosts.stack, hosts.redis, hosts.near, hosts.far
    stack.assert_clean()
    prompt, before = random_prompt(21, LONG), set(redis.page_names())
    check(near, prompt)
    stack.assert_clean()
    redis.client.delete(*random.Random(0).sample(sorted(set(redis.page_names()) - before), 3))
    assert check(far, prompt).backend <= 37 * PAGE_SIZE


@contextlib.contextmanager
def memory_limit(redis, limit):
    redis.client.config_set("maxmemory-policy", "allkeys-lru")
    redis.client.config_set("maxmemory", limit)
    yield
    redis.client.config_set("maxmemory", 0)


def test_a_redis_that_evicts_under_churn_changes_no_token(hosts):
    stack, redis, near, far = hosts.stack, hosts.redis, hosts.near, hosts.far
    prompts = [random_prompt(30 + seed, 2000) for seed in range(8)]  # 24 MB of pages
    with memory_limit(redis, "20mb"), Client(near.address) as first, Client(far.address) as second:
        cold = at_once(lambda prompt: greedy(first, prompt), prompts)
        stack.assert_clean()
        warm = at_once(lambda prompt: greedy(second, prompt), prompts)
    assert [answer.token_ids for answer in warm] == [answer.token_ids for answer in cold]
    assert redis.client.info()["evicted_keys"] > 0
    assert sum(answer.usage.cached_tokens for answer in warm) < 8 * 1984


def test_a_frozen_redis_costs_a_miss_and_is_used_again_when_it_wakes(hosts):
    stack, redis, near, far = hosts.stack, hosts.redis, hosts.near, hosts.far
    lost, kept = random_prompt(40, 100), random_prompt(41, 100)
    for prompt in (lost, kept):
        check(near, prompt)
    stack.assert_clean()
    redis.freeze()
    try:
        answer = checked(far, lost)
    finally:
        redis.thaw()
    assert answer.usage.cached_tokens == 0
    assert answer.timing.pull < STALL_SECONDS
    stores = [process for process in stack.processes if process.service == "cache-store"]
    wait_until(lambda: all(store.metric("kvrelay_store_backend_up") for store in stores), "the breaker to close")
    assert check(far, kept).backend == 96


def test_a_redis_that_takes_half_a_second_a_call_is_waited_for_only_within_the_slack(hosts):
    worker, prompts = hosts.far_decode, [random_prompt(50 + seed, LONG) for seed in range(2)]
    for prompt in prompts:
        check(hosts.near, prompt)
    hosts.stack.assert_clean()
    hosts.far_redis.delay = 0.5
    try:
        assert check(hosts.far, prompts[0]).backend == LONG - 1  # a stack's workers have plenty of slack
        assert worker.stop() == 0
        worker.start("--prefetch-slack", 0.15).wait_ready()  # it has served no prompt to learn its own speed from
        hosts.far.wait_ready()
        hasty = checked(hosts.far, prompts[1])
    finally:
        hosts.far_redis.delay = 0
    assert hasty.usage.cached_tokens == 0
    assert hasty.timing.pull < STALL_SECONDS
    hosts.stack.assert_clean()
