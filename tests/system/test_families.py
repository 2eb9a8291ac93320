"""Each family through all four services, against transformers."""

import pytest

from kvrelay import Client
from kvrelay.shared.request import TokenSources
from tests.support.adapters import RECIPES, Peft
from tests.support.models import FAMILIES, UNEQUAL_GROUPS, reference_greedy, tiny_model
from tests.support.prompts import greedy, random_prompt
from tests.support.stack import Stack, flush_devices

# These also run on two ranks. The others' shards are checked without services, in test_loading.
ON_TWO_RANKS = {"qwen3_moe", "mixtral", "granite_moe", "gemma3"}


@pytest.mark.parametrize("family", FAMILIES)
def test_cold_from_the_store_with_drafts_and_with_an_adapter(tmp_path, family):
    model = tiny_model(family, **UNEQUAL_GROUPS if family == "gemma3" else {})
    peft = Peft(
        model, tmp_path / "adapters", {"attention": RECIPES["attention"] | {"target_modules": r".*\.[qkvo]_proj"}}
    )
    prompt = random_prompt(0, 601)
    expected = reference_greedy(model, prompt, 20)
    stack = Stack(model, tmp_path, door_args=["--lora", f"tuned={peft.folders['attention']}"])
    stack.decodes[0].args += ["--speculative", "ngram", "--tp-size", "2" if family in ON_TWO_RANKS else "1"]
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
        logprobs = peft.logprobs(None, prompt[:40] + drafted)[39:-1]
        assert drafted == (70 + logprobs[:, 70:72].argmax(-1)).tolist()
        assert stack.decodes[0].metric("kvrelay_draft_tokens_total") > 0

        adapted = greedy(client, prompt, 20, model="tuned").token_ids
        peft.assert_greedy("attention", prompt, adapted)
        assert adapted != expected
        stack.assert_clean()
