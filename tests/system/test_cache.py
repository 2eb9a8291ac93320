"""The tiers, with real processes. Every miss is checked beside the hit that shows the test could have had one."""

import contextlib
import os
import random
import shutil

import pytest

from kvrelay import Client
from kvrelay.shared.request import TokenSources
from tests.support.models import reference_greedy, tiny_model
from tests.support.programs import wait_until
from tests.support.prompts import at_once, greedy, random_prompt
from tests.support.redis import RedisServer
from tests.support.stack import PAGE_SIZE, Stack

PATIENT = ["--prefetch-policy", "wait_complete"]  # on a loaded machine, the default may rightly prefer to compute
LONG = 40 * PAGE_SIZE + 1  # enough to go through prefill


def check(door, prompt, model=None, **options):
    """Asserts that the tokens are transformers', and says where the prompt's KV came from."""
    with Client(door.address) as client:
        answer = greedy(client, prompt, **options)
    assert answer.token_ids == reference_greedy(model or tiny_model(), prompt, 8)
    return answer.usage.sources


def restart(stack, *worker_args, between=lambda: None):
    processes = [stack.door, *stack.prefills, *stack.decodes, stack.store]
    assert [process.stop() for process in processes] == [0] * len(processes)
    between()
    stack.store.start().wait_ready()
    for worker in (*stack.prefills, *stack.decodes):
        worker.env = {**os.environ, "PYTHONHASHSEED": str(random.randrange(1, 2**31))}
        worker.start(*worker_args)
    stack.door.start()
    stack.wait_ready()


def page_files(stack):
    return {path for path in (stack.folder / "pages").rglob("*") if path.is_file() and len(path.name) >= 60}


def test_pages_outlive_every_process_and_damaged_ones_are_written_afresh(tmp_path):
    sound, cut, flipped = (random_prompt(seed, LONG) for seed in range(3))
    with Stack(tiny_model(), tmp_path, worker_args=PATIENT) as stack:
        files = {}
        for name, prompt in {"sound": sound, "cut": cut, "flipped": flipped}.items():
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

        restart(stack, between=damage)
        assert check(stack.door, sound) == TokenSources(backend=LONG - 1, computed=1)
        assert check(stack.door, sound, cache_salt="another").cached == 0
        assert [check(stack.door, prompt).cached for prompt in (cut, flipped)] == [0, 0]
        assert stack.decodes[0].metric("kvrelay_pages_pulled_total", result="damaged") >= 1
        stack.assert_clean()
        restart(stack)
        assert [check(stack.door, prompt).backend for prompt in (cut, flipped)] == [LONG - 1] * 2


def test_other_weights_under_the_same_name_and_other_dtypes_never_hit(tmp_path):
    model, prompt = shutil.copytree(tiny_model(), tmp_path / "model"), random_prompt(0, 100)
    with Stack(model, tmp_path, prefill=0, worker_args=[*PATIENT, "--dtype", "bfloat16"]) as stack:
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
        assert cached_after_restart() == 96
        shutil.copy(tiny_model(seed=1) / "model.safetensors", model)
        assert cached_after_restart() == 0


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """Two stores on one Redis. Yields the stack, Redis, and front doors for: one host, the other, and across."""
    folder = tmp_path_factory.mktemp("hosts")
    with RedisServer(folder) as redis:
        stack = Stack(tiny_model(), folder, backend=redis.url, worker_args=PATIENT)
        far_store = stack.add_store("--memory-bytes", "2MiB")
        far_decode = stack.add_worker("decode", "--store", far_store.address)
        far = stack.add_door([], [far_decode], "--store", far_store.address)
        across = stack.add_door(stack.prefills, [far_decode], "--cross-store-handoff", "always")
        with stack:
            for process in stack.processes:
                process.wait_ready()
            wait_until(lambda: across.metric("kvrelay_workers", state="ready") == 2, "both workers to join")
            yield stack, redis, stack.door, far, across


def test_two_stores_hit_each_others_pages_and_a_chat_goes_on_anywhere(hosts):
    stack, _, near, far, _ = hosts
    for seed, (first, second) in enumerate([(near, far), (far, near)]):
        prompt = random_prompt(10 + seed, 60)
        with Client(first.address) as client:
            history = prompt + greedy(client, prompt, 40).token_ids
        stack.assert_clean()
        assert check(second, history) == TokenSources(backend=96, computed=4)


def test_a_hand_off_crosses_two_stores(hosts):
    *_, across = hosts
    assert check(across, random_prompt(20, LONG)) == TokenSources(handoff=LONG - 1, computed=1)


def test_keys_deleted_from_redis_shorten_the_hit(hosts):
    stack, redis, near, far, _ = hosts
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
    stack, redis, near, far, _ = hosts
    prompts = [random_prompt(30 + seed, 2000) for seed in range(8)]  # 24 MB of pages
    with memory_limit(redis, "20mb"), Client(near.address) as first, Client(far.address) as second:
        cold = at_once(lambda prompt: greedy(first, prompt), prompts)
        stack.assert_clean()
        warm = at_once(lambda prompt: greedy(second, prompt), prompts)
    assert [answer.token_ids for answer in warm] == [answer.token_ids for answer in cold]
    assert redis.client.info()["evicted_keys"] > 0
    assert sum(answer.usage.cached_tokens for answer in warm) < 8 * 1984


def test_a_frozen_redis_costs_a_miss_and_is_used_again_when_it_wakes(hosts):
    stack, redis, near, far, _ = hosts
    lost, kept = random_prompt(40, 100), random_prompt(41, 100)
    for prompt in (lost, kept):
        check(near, prompt)
    stack.assert_clean()
    redis.freeze()
    try:
        assert check(far, lost).cached == 0
    finally:
        redis.thaw()
    stores = [process for process in stack.processes if process.service == "cache-store"]
    wait_until(lambda: all(store.metric("kvrelay_store_backend_up") for store in stores), "the breaker to close")
    assert check(far, kept).backend == 96
