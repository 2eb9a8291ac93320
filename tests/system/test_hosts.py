"""Real workers on two stores that are peers, with prefill alone on the far one."""

from types import SimpleNamespace

import pytest

from kvrelay import Client
from tests.support.models import tiny_model
from tests.support.programs import wait_until
from tests.support.prompts import greedy, random_prompt
from tests.support.proxy import proxy_data_port
from tests.support.stack import Stack, http_post
from tests.system.slow_link import add_far_host, follow_link, join, steps_until


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    stack = Stack(tiny_model(), tmp_path_factory.mktemp("hosts"), prefill=0)
    far_store, prefill = add_far_host(stack)
    join(stack, prefill, "--peer-slack", "0.3", "--peer-retry-seconds", "3")
    second_door = stack.add_door([prefill], stack.decodes)
    with proxy_data_port(far_store) as link, stack:
        second_door.wait_ready()
        wait_until(lambda: second_door.metric("kvrelay_workers", state="ready") == 2, "both workers to join")
        steps_until(stack, lambda step: step.crossed)
        yield SimpleNamespace(stack=stack, link=link, second_door=second_door)


@pytest.mark.parametrize("length", [100, 900])  # The longer one goes through prefill, which finds it stored.
def test_a_prompt_hits_on_another_host_through_a_front_door_that_never_saw_it(hosts, length):
    stored, unknown = random_prompt(length, length), random_prompt(-length - 1, length)
    http_post(f"{hosts.stack.door.http_url}/admin/warm", {"prompt": stored})
    with Client(hosts.second_door.address) as client:
        assert [client.look_up_cache(prompt).sources.memory for prompt in (stored, unknown)] == [length - 4, 0]
        assert greedy(client, stored).usage.sources.memory == length - 4
        assert greedy(client, unknown).usage.cached_tokens == 0


def test_a_prompt_is_pinned_though_the_stores_have_no_common_backend(hosts):
    pinned = http_post(f"{hosts.stack.door.http_url}/admin/pin", {"prompt": random_prompt(1, 100), "seconds": 60})
    assert pinned["pinned_tokens"] == 96


def test_the_router_turns_to_recomputing_while_the_link_is_slow(hosts):
    def set_rate(bytes_per_second):
        hosts.link.bytes_per_second = bytes_per_second

    steps = dict(follow_link(hosts.stack, set_rate))
    assert steps["fast"][-1].crossed and steps["slow"][-1].recomputed and steps["fast again"][-1].crossed
    hosts.stack.assert_clean()
