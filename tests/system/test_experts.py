"""Packed experts through all four services, whole among two ranks, and what the workers say of their routing."""

import pytest

from kvrelay import Client
from kvrelay.shared.request import TokenSources
from tests.support.adapters import RECIPES, Peft
from tests.support.models import reference_greedy
from tests.support.mxfp4_models import mxfp4_model
from tests.support.prompts import greedy, random_prompt
from tests.support.quantized_models import quantized_model
from tests.support.stack import Stack

PROMPT = random_prompt(0, 601)


def test_gpt_oss_in_mxfp4_hands_over_to_ranks_of_whole_experts(tmp_path):
    model = mxfp4_model()
    stack = Stack(model.folder, tmp_path)
    decode = stack.decodes[0]
    decode.args += ["--tp-size", "2", "--expert-parallel"]
    with stack, Client(stack.door.address) as client:
        assert decode.metric("kvrelay_expert_runs_total") == 0  # Warming up does not count.
        answer = greedy(client, PROMPT, 20)
        assert answer.token_ids == reference_greedy(model.dequantized, PROMPT, 20)
        assert answer.usage.sources == TokenSources(handoff=592, computed=9)
        stack.assert_clean()

        # A prefill worker stops at the last layer's KV, so only the first layer's experts run.
        prefill = stack.prefills[0]
        assert sum(prefill.metric("kvrelay_expert_tokens_total", expert=str(n)) for n in range(6)) == 592 * 2
        assert 1 < prefill.metric("kvrelay_expert_imbalance", layer="0") < 3
        runs, touched = prefill.metric("kvrelay_expert_runs_total"), prefill.metric("kvrelay_experts_touched_total")
        assert touched == 6 * runs == pytest.approx(prefill.metric("kvrelay_experts_touched_if_uniform_total"))
        assert len(decode.samples("kvrelay_expert_tokens_total")) == 3
        assert decode.metric("kvrelay_expert_runs_total") == 2 * 20


@pytest.mark.parametrize("spelling", ["fp8-block", pytest.param("gptq", marks=pytest.mark.large)])
def test_quantized_experts_with_an_adapter_on_the_shared_one(tmp_path, spelling):
    model = quantized_model(spelling, "qwen2_moe", moe_intermediate_size=128, shared_expert_intermediate_size=256)
    # PEFT takes a bare `up_proj` to mean the routed experts' too.
    targets = [f"shared_expert.{name}_proj" for name in ("gate", "up", "down")]
    recipe = RECIPES["everywhere"] | {"target_modules": targets}
    peft = Peft(model.dequantized, tmp_path / "adapters", {"tuned": recipe})
    stack = Stack(model.folder, tmp_path, door_args=["--lora", f"tuned={peft.folders['tuned']}"])
    stack.decodes[0].args += ["--tp-size", "2"]
    with stack, Client(stack.door.address) as client:
        expected = reference_greedy(model.dequantized, PROMPT, 20)
        assert greedy(client, PROMPT, 20).token_ids == expected
        adapted = reference_greedy(peft.merged(tmp_path / "merged"), PROMPT, 20)
        assert greedy(client, PROMPT, 20, model="tuned").token_ids == adapted != expected
        stack.assert_clean()
