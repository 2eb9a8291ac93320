"""Hidden states, prompts as embeddings and logits processors, through all four services and against transformers."""

import base64
import io
import json
import os
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from openai import OpenAI

from kvrelay import Client
from kvrelay.shared.errors import RequestError
from tests.support import logits_processors
from tests.support.models import reference_greedy, reference_logprobs, reference_model, tiny_model
from tests.support.prompts import random_prompt
from tests.support.stack import PAGE_SIZE, Stack, http_post

GREEDY = {"temperature": 0, "ignore_eos": True}
COUNTING = {"name": "counting", "args": {"period": 3}}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Gemma 3 scales its embeddings, and has a window. Steps are small, and there are drafts."""
    folder = tmp_path_factory.mktemp("rollouts")
    worker_args = ["--max-batch-tokens", 48, "--speculative", "ngram"]
    stack = Stack(
        tiny_model("gemma3"), folder, decode=2, worker_args=worker_args, door_args=["--prefill-threshold", 32]
    )
    paths = [str(logits_processors.install(folder)), os.getcwd(), os.environ.get("PYTHONPATH", "")]
    for worker in stack.decodes:
        worker.env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with stack:
        yield stack
        stack.assert_clean()


@pytest.fixture(scope="module")
def client(stack):
    with Client(stack.door.address) as client:
        yield client


def complete(stack, **body):
    return http_post(f"{stack.door.http_url}/v1/completions", GREEDY | {"return_token_ids": True} | body)


def refusal(stack, **body):
    with pytest.raises(urllib.error.HTTPError) as caught:
        complete(stack, **body)
    with caught.value as response:
        assert response.status == 400
        return json.load(response)["error"]["message"]


def reference_states(stack, token_ids):
    with torch.no_grad():
        return reference_model(stack.model).model(torch.tensor([token_ids])).last_hidden_state[0].numpy()


def assert_states(found, expected):
    np.testing.assert_allclose(np.array(found), expected, atol=2e-4)


def random_rows(seed, length):
    return torch.randn(length, 96, generator=torch.Generator().manual_seed(seed))


def reference_from_rows(stack, rows, max_tokens):
    options = {"max_new_tokens": max_tokens, "do_sample": False, "eos_token_id": None}
    return reference_model(stack.model).generate(inputs_embeds=rows[None].float(), **options)[0].tolist()


def as_base64(data):
    return base64.b64encode(data).decode()


def test_hidden_states_equal_transformers(stack, client):
    prompt = random_prompt(0, 130)
    wanted = {"return_hidden_states": True, "return_prompt_hidden_states": True}
    client.generate(prompt, max_tokens=1)  # A cached prompt is computed again.
    for answer in client.sample(prompt, 2, max_tokens=6, seed=1, ignore_eos=True, prompt_logprobs=0, **wanted):
        expected = reference_states(stack, prompt + answer.token_ids[:-1])
        assert_states(answer.prompt_hidden_states, expected[:130])
        assert_states(answer.hidden_states, expected[129:])
        assert len(answer.prompt_logprobs) == 129

    [choice] = complete(stack, prompt=prompt * 2, max_tokens=0, return_prompt_hidden_states=True)["choices"]
    assert_states(choice["prompt_hidden_states"], reference_states(stack, prompt * 2))
    reply = complete(stack, prompt=prompt, max_tokens=4, return_hidden_states=True)
    [choice] = reply["choices"]
    assert_states(choice["hidden_states"], reference_states(stack, prompt + choice["token_ids"][:-1])[129:])
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 128 and "prompt_hidden_states" not in choice
    assert not client.generate(prompt, max_tokens=1).hidden_states


def test_a_streamed_chat_has_a_state_for_each_token_up_to_its_stop_string(stack):
    extra = {"return_hidden_states": True, "return_token_ids": True, "ignore_eos": True}
    options = {"model": "", "messages": [{"role": "user", "content": "Hello"}], "temperature": 0, "max_tokens": 12}
    with OpenAI(base_url=f"{stack.door.http_url}/v1", api_key="none") as openai:
        whole = openai.chat.completions.create(**options, extra_body=extra)
        stop = next(each for each in whole.choices[0].message.content[4:] if each.isascii())
        choices = [
            each.choices[0]
            for each in openai.chat.completions.create(**options, stop=stop, stream=True, extra_body=extra)
        ]
    token_ids = [token for choice in choices for token in choice.token_ids]
    assert len(token_ids) < 12
    expected = reference_states(stack, whole.prompt_token_ids + token_ids[:-1])[-len(token_ids) :]
    assert_states([row for choice in choices for row in choice.hidden_states], expected)


def test_the_states_of_accepted_drafts_are_returned_and_not_those_of_rejected_ones(stack, client):
    def drafts(result):
        return sum(worker.metric("kvrelay_draft_tokens_total", result=result) for worker in stack.decodes)

    prompt, before = random_prompt(1, 9), (drafts("accepted"), drafts("rejected"))
    answer = client.generate(
        prompt, max_tokens=60, allowed_token_ids=[7, 8], seed=0, temperature=9, return_hidden_states=True
    )
    assert_states(answer.hidden_states, reference_states(stack, prompt + answer.token_ids[:-1])[8:])
    assert drafts("accepted") > before[0] and drafts("rejected") > before[1]


def test_too_many_hidden_states_are_refused_before_they_are_computed(stack):
    assert "hidden states" in refusal(stack, prompt=[5] * 1000, n=128, return_prompt_hidden_states=True)
    assert "is not streamed" in refusal(stack, prompt=[5], n=128, max_tokens=4000, return_hidden_states=True)


def test_embeddings_give_transformers_tokens_and_their_content_decides_the_hit(stack, client):
    rows = random_rows(0, 100)
    first = client.generate(rows, max_tokens=8, **GREEDY)
    assert first.token_ids == reference_from_rows(stack, rows, 8)
    assert first.usage.cached_tokens == 0 and first.usage.sources.handoff == 96

    changed = rows.clone()
    changed[70, 3] += 1
    for given, num_cached in [(rows, 96), (changed, 4 * PAGE_SIZE), (random_rows(1, 100), 0)]:
        reply = complete(stack, prompt_embeds=as_base64(given.numpy().tobytes()), max_tokens=8)
        assert reply["choices"][0]["token_ids"] == reference_from_rows(stack, given, 8)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == num_cached
    assert client.look_up_cache(changed.tolist()).cached_tokens == 96


def test_a_batch_of_safetensors_files_in_any_dtype_and_with_truncation(stack):
    given = [random_rows(2, 1).half(), random_rows(3, 40).bfloat16()[None], random_rows(4, 7)]
    files = [as_base64(safetensors.torch.save({"any name": rows}, {"format": "pt"})) for rows in given]
    reply = complete(stack, prompt="", prompt_embeds=files, max_tokens=4, truncate_prompt_tokens=21)
    expected = [reference_from_rows(stack, rows.view(-1, 96)[-21:], 4) for rows in given]
    assert [choice["token_ids"] for choice in reply["choices"]] == expected


def test_bad_embeddings_are_refused_with_the_cause(stack, client):
    rows, pickled = random_rows(0, 3), io.BytesIO()
    torch.save(rows, pickled)
    good = as_base64(rows.numpy().tobytes())
    assert "is a pickle" in refusal(stack, prompt_embeds=as_base64(pickled.getvalue()))
    assert "neither a prompt nor echo" in refusal(stack, prompt_embeds=good, prompt="Hello")
    assert "no tokens to give the logprobs of" in refusal(stack, prompt_embeds=good, prompt_logprobs=1)
    assert "maximum context length" in refusal(stack, prompt_embeds=as_base64(bytes(4 * 96 * 4097)))
    with pytest.raises(RequestError, match=r"has the shape \[6, 48\], and must have \[tokens, 96\]"):
        client.generate(rows.view(6, 48).numpy())


def test_a_processor_gives_the_tokens_of_transformers_own_and_leaves_the_logprobs(stack, client):
    prompt = random_prompt(2, 200)
    options = {"max_new_tokens": 30, "do_sample": False, "eos_token_id": None, "no_repeat_ngram_size": 1}
    ids = torch.tensor([prompt])
    expected = (
        reference_model(stack.model).generate(ids, attention_mask=torch.ones_like(ids), **options)[0, 200:].tolist()
    )
    assert expected != reference_greedy(stack.model, prompt, 30)
    answer = client.generate(prompt, max_tokens=30, logprobs=0, logits_processors=["no_repeats"], **GREEDY)
    assert answer.token_ids == expected
    logprobs = reference_logprobs(stack.model, prompt + expected)[range(199, 229), expected]
    assert [each.logprob for each in answer.logprobs] == pytest.approx(logprobs.tolist(), abs=2e-4)
    [choice] = complete(stack, prompt=prompt, max_tokens=30, logits_processors=["no_repeats"])["choices"]
    assert choice["token_ids"] == expected


def test_processors_run_in_order_and_see_each_position_once_though_the_output_invites_drafts(stack):
    bans_repeats = {"name": "no_repeats", "args": {"size": 30}}
    [choice] = complete(stack, prompt=[5], max_tokens=33, logits_processors=[COUNTING, bans_repeats])["choices"]
    assert choice["token_ids"][:32] == ([10, 11, 12] * 11)[:32] and choice["token_ids"][32] != 12


def test_an_unknown_name_and_bad_arguments_are_refused(stack):
    def refused(*processors, **more):
        return refusal(stack, prompt=[5], logits_processors=processors, **more)

    assert "'os.system' is not installed; installed: counting, dying, misbehaving, no_repeats" in refused(
        "os.system", stream=True
    )
    assert "size must be positive" in refused({"name": "no_repeats", "args": {"size": 0}})
    assert "unexpected keyword argument 'colour'" in refused({"name": "no_repeats", "args": {"colour": 0}})
    assert "logits_processors[0].size is not supported" in refused({"name": "no_repeats", "size": 2})
    assert "qualname" in refused({"qualname": "os.system", "name": "counting"})


def test_a_processor_that_fails_ends_only_its_own_request(stack, client):
    prompt = random_prompt(3, 40)
    causes = {"raises": "KeyError", "exits": "SystemExit", "nothing": "not NoneType", "short": "not shape"}
    causes |= {"nan": "NaN", "bans all": "no token"}
    with ThreadPoolExecutor(2) as pool:
        neighbours = [pool.submit(client.generate, prompt, max_tokens=100, **GREEDY) for _ in range(2)]
        for how, cause in causes.items():
            assert cause in refusal(
                stack, prompt=prompt, logits_processors=[{"name": "misbehaving", "args": {"how": how}}]
            )
    expected = reference_greedy(stack.model, prompt, 100)
    assert [each.result().token_ids for each in neighbours] == [expected] * 2
    assert client.generate(prompt, max_tokens=1).usage.sources.device == 32


def test_all_three_survive_the_loss_of_their_worker(stack, client):
    rows, count = random_rows(5, 20), 60
    processors = [COUNTING, {"name": "dying", "args": {"marker": str(stack.folder / "died")}}]
    wanted = {"return_hidden_states": True, "return_prompt_hidden_states": True, "logits_processors": processors}
    deltas = list(client.stream(rows, max_tokens=count, **wanted, **GREEDY))
    assert stack.door.metric("kvrelay_failovers_total")

    token_ids, model = [token for delta in deltas for token in delta.token_ids], reference_model(stack.model).model
    assert token_ids == [10, 11, 12] * (count // 3)
    with torch.no_grad():
        embedded = torch.cat([rows, model.embed_tokens(torch.tensor(token_ids[:-1]))])
        expected = model(inputs_embeds=embedded[None]).last_hidden_state[0].numpy()
    assert_states([row for delta in deltas for row in delta.prompt_hidden_states], expected[:20])
    assert_states([row for delta in deltas for row in delta.hidden_states], expected[19:])
