"""Each family through all four services, against transformers."""

import pytest

from kvrelay import Client
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.source import resolve_model
from kvrelay.shared.request import TokenSources
from tests.support.adapters import RECIPES, Peft
from tests.support.models import FAMILIES, UNEQUAL_GROUPS, reference_greedy, reference_logprobs, tiny_model
from tests.support.programs import wait_until
from tests.support.prompts import greedy, random_prompt
from tests.support.stack import PAGE_SIZE, Stack, flush_devices

# These keep the plain pages of Llama, which the other system tests take through preemption, deaths and restarts.
LIKE_LLAMA = {"llama", "qwen2", "qwen3", "mistral", "granite", "qwen3_moe", "mixtral", "granite_moe"}
# These run on one rank. Their shards are checked without services, in test_loading.
ON_ONE_RANK = {"llama", "qwen2", "qwen3", "mistral", "granite"}
REAL_GPT2 = "openai-community/gpt2"
ADAPTED = r".*\.([qkvo]_proj|linear_attn\.(in|out)_proj\w*)"


def assert_greedy(model, prompt, output):
    logprobs = reference_logprobs(model, prompt + output)[len(prompt) - 1 : -1]
    assert (logprobs.max(-1).values - logprobs[range(len(output)), output]).max() < 1e-3  # rounding may break a tie


def check_preemption(stack, client):
    """The requests all start, and the pool cannot hold them to their ends. With windows, that takes more of them."""
    layout = load_config(stack.model).cache_layout("float32", PAGE_SIZE, num_ranks=2)
    num_slabs, at_the_end = layout.pages_for(640) * layout.num_tables, layout.kv_slabs_for(layout.pages_for(380))
    prompts = [random_prompt(2 + index, 260) for index in range(int(num_slabs / at_the_end) + 1)]
    answers = client.generate_batch(prompts, max_tokens=120, temperature=0, ignore_eos=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(stack.model, prompt, answer.token_ids)
    assert stack.decodes[0].metric("kvrelay_retractions_total") > 0


def check_death_and_restart(stack, client, stored_prompt):
    """The store restarts too, and the worker comes back on one rank. So it reads from disk what two ranks wrote."""
    prompt, output, [decode] = random_prompt(99, 100), [], stack.decodes
    for part in client.stream(prompt, max_tokens=120, temperature=0, ignore_eos=True):
        if len(output) < 20 <= len(output) + len(part.token_ids):
            decode.kill()
            stack.store.stop()
            stack.store.start().wait_ready()
            decode.start("--tp-size", 1)
        output += part.token_ids
    assert len(output) == 120 and stack.door.metric("kvrelay_failovers_total", reason="lost") == 1
    assert (part.usage.cached_tokens, part.usage.miss_reason) == (0, "new")  # The second worker's hit is not reported.
    assert_greedy(stack.model, prompt, output)

    stack.prefills[0].kill()  # It could serve the prompt from its own pool.
    # Until the front door has noticed, the stored pages would count as that worker's hand-off.
    wait_until(lambda: stack.door.metric("kvrelay_workers", state="ready") == 1, "the prefill worker to be missed")
    restored = greedy(client, stored_prompt, 8)
    assert restored.usage.sources.backend == (len(stored_prompt) - 1) // PAGE_SIZE * PAGE_SIZE
    assert_greedy(stack.model, stored_prompt, restored.token_ids)


# GPT-2 stands for the long tail, which takes no adapters.
@pytest.mark.parametrize("family", [*FAMILIES, "gpt2", pytest.param(REAL_GPT2, marks=pytest.mark.large)])
def test_every_path_of_a_request_gives_transformers_tokens(tmp_path, family):
    if family == REAL_GPT2:
        model = resolve_model(REAL_GPT2, None, weights=True)
    else:
        model = tiny_model(family, **UNEQUAL_GROUPS if family == "gemma3" else {})
    recipes = {"attention": RECIPES["attention"] | {"target_modules": ADAPTED}}
    peft = Peft(model, tmp_path / "adapters", recipes) if family in FAMILIES else None
    prompt = random_prompt(0, 601)
    expected = reference_greedy(model, prompt, 20)
    adapters = ["--lora", f"tuned={peft.folders['attention']}"] if peft else []
    stack = Stack(model, tmp_path, door_args=[*adapters, "--failover-timeout", 240])
    stack.decodes[0].args += ["--speculative", "ngram", "--tp-size", "1" if family in ON_ONE_RANK else "2"]
    if family not in LIKE_LLAMA:
        stack.decodes[0].args += ["--kv-cache-tokens", "640"]
    with stack, Client(stack.door.address) as client:
        cold = greedy(client, prompt, 20)
        assert (cold.token_ids, cold.usage.sources) == (expected, TokenSources(handoff=592, computed=9))

        stack.assert_clean()
        flush_devices(stack)
        next_turn = [*prompt, *expected, *random_prompt(1, 5)]
        warm = greedy(client, next_turn, 8)
        assert (warm.token_ids, warm.usage.sources.memory) == (reference_greedy(model, next_turn, 8), 608)

        # Only two tokens are likely, so drafts are made, and the model's own logits decide which pass.
        bias = dict.fromkeys((70, 71), 100)
        drafted = greedy(client, prompt[:40], 60, logit_bias=bias).token_ids
        logprobs = reference_logprobs(model, prompt[:40] + drafted)[39:-1]
        assert drafted == (70 + logprobs[:, 70:72].argmax(-1)).tolist()
        assert stack.decodes[0].metric("kvrelay_draft_tokens_total") > 0

        if peft:
            adapted = greedy(client, prompt, 20, model="tuned").token_ids
            peft.assert_greedy("attention", prompt, adapted)
            assert adapted != expected

        if family not in LIKE_LLAMA:
            check_preemption(stack, client)
            check_death_and_restart(stack, client, prompt)
        stack.assert_clean()
