"""What a request can ask beyond tokens, and what can happen to a snapshot, on a hybrid through all four services."""

import json
import re
import urllib.request

import pytest
import torch

from kvrelay import Client
from kvrelay.shared.models.config import load_config
from tests.support.models import reference_greedy, reference_logprobs, reference_model, tiny_model
from tests.support.programs import wait_until
from tests.support.prompts import greedy, random_prompt
from tests.support.stack import PAGE_SIZE, Stack


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    with Stack(tiny_model("qwen3_5"), tmp_path_factory.mktemp("hybrid")) as stack:
        yield stack


@pytest.fixture
def client(hybrid):
    with Client(hybrid.door.address) as client:
        yield client
    hybrid.assert_clean()


def admin(stack, call, **body):
    stack.assert_clean()
    url, headers = f"{stack.door.http_url}/admin/{call}", {"Content-Type": "application/json"}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=60) as response:
        return json.load(response)


def checked_usage(stack, client, prompt):
    answer = greedy(client, prompt, 4)
    assert answer.token_ids == reference_greedy(stack.model, prompt, 4)
    return answer.usage


def checked_sources(stack, client, prompt):
    """A look-up must have foretold them."""
    foretold = client.look_up_cache(prompt).sources
    sources = checked_usage(stack, client, prompt).sources
    assert (foretold.device, foretold.memory, foretold.backend) == (sources.device, sources.memory, sources.backend)
    return sources


def test_a_next_turn_without_the_thinking_hits_also_after_a_prefill_worker(hybrid, client):
    prompt = random_prompt(0, 37 * PAGE_SIZE + 2)  # Its last five tokens open the thinking, and cross an edge.
    assert greedy(client, prompt, 40).usage.sources.handoff
    admin(hybrid, "flush", tier="device")
    assert checked_sources(hybrid, client, prompt[:-5] + random_prompt(1, 30)).memory == 36 * PAGE_SIZE


def test_a_system_prompt_hits_at_its_third_use_through_a_prefill_worker_and_the_store(hybrid, client):
    system, found = random_prompt(2, 5 * PAGE_SIZE + 3), []
    for question in range(3):
        found.append(checked_usage(hybrid, client, system + random_prompt(10 + question, 600)))
        admin(hybrid, "flush", tier="device")
    assert all(usage.sources.handoff for usage in found)
    outcomes = [(usage.cached_tokens, usage.miss_reason) for usage in found]
    assert outcomes == [(0, "new"), (0, "state"), (5 * PAGE_SIZE, "new")]
    assert hybrid.prefills[0].metric("kvrelay_state_miss_tokens_total") == 5 * PAGE_SIZE


def test_a_damaged_snapshot_gives_a_shorter_hit_and_the_same_tokens(hybrid, client):
    admin(hybrid, "flush", tier="all")
    prompt = random_prompt(3, 3 * PAGE_SIZE)
    greedy(client, prompt[: 2 * PAGE_SIZE], 1)
    size = load_config(hybrid.model).cache_layout("float32", PAGE_SIZE).checkpoint.format.page_bytes

    def snapshots():
        return [path for path in hybrid.folder.rglob("*.page") if path.stat().st_size > size]

    wait_until(lambda: len(snapshots()) == 2, "the snapshots of the first two pages to be on disk")
    sound = set(snapshots())
    history = prompt + greedy(client, prompt, 70).token_ids
    wait_until(lambda: len(snapshots()) == 4, "the snapshots of the output's last two pages to be on disk")
    for path in set(snapshots()) - sound:
        content = bytearray(path.read_bytes())
        content[-100] ^= 1
        path.write_bytes(content)
    for tier in ("device", "memory"):
        admin(hybrid, "flush", tier=tier)
    usage = checked_usage(hybrid, client, history)
    assert (usage.cached_tokens, usage.miss_reason) == (2 * PAGE_SIZE, "damaged")
    assert hybrid.decodes[0].metric("kvrelay_pages_pulled_total", result="damaged") == 2


def test_a_pin_holds_the_snapshot_too(hybrid, client):
    prefix = random_prompt(4, 6 * PAGE_SIZE)
    assert admin(hybrid, "pin", prompt=prefix, seconds=600)["pinned_tokens"] == len(prefix)
    admin(hybrid, "flush", tier="all")
    assert checked_sources(hybrid, client, prefix + random_prompt(5, 20)).memory == len(prefix)
    admin(hybrid, "flush", tier="all")
    assert checked_sources(hybrid, client, prefix).memory == len(prefix) - PAGE_SIZE  # Its last token is computed.
    admin(hybrid, "pin", prompt=prefix, seconds=0)
    admin(hybrid, "flush", tier="all")
    assert not checked_sources(hybrid, client, prefix).cached


def test_choices_under_a_grammar_each_have_a_state_of_their_own(hybrid, client):
    prompt, pattern = random_prompt(6, 100), "[a-z]{60}"
    choices = client.sample(prompt, 3, max_tokens=80, seed=1, regex=pattern, logprobs=0)
    assert len({choice.text for choice in choices}) == 3
    for choice in choices:
        assert re.fullmatch(pattern, choice.text)
        expected = reference_logprobs(hybrid.model, prompt + choice.token_ids)[len(prompt) - 1 :]
        for row, token_id, found in zip(expected, choice.token_ids, choice.logprobs, strict=False):
            assert found.logprob == pytest.approx(row[token_id].item(), abs=1e-3)


def test_prompt_logprobs_and_embeddings_match_transformers(hybrid, client):
    prompt = random_prompt(7, 550)  # It takes two steps.
    scores = [score.logprob for score in greedy(client, prompt, prompt_logprobs=0).prompt_logprobs]
    expected = reference_logprobs(hybrid.model, prompt)[range(len(prompt) - 1), prompt[1:]]
    assert scores == pytest.approx(expected.tolist(), abs=1e-3)
    with torch.no_grad():
        state = reference_model(hybrid.model).model(torch.tensor([prompt])).last_hidden_state[0, -1]
    assert client.embed([prompt])[0] == pytest.approx((state / state.norm()).tolist(), abs=1e-4)
