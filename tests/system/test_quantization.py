"""Quantized checkpoints through all four services, against transformers on the dequantized weights."""

import pytest

from kvrelay import Client
from kvrelay.shared.request import TokenSources
from tests.support.adapters import RECIPES, Peft
from tests.support.models import reference_greedy, tiny_model
from tests.support.prompts import greedy, random_prompt
from tests.support.quantized_models import WIDE, quantized_model
from tests.support.stack import Stack, flush_devices

PROMPT = random_prompt(0, 601)
# test_formats.py loads every spelling. These have each kind of weights in memory.
EACH_KIND = ["fp8-block", "gptq-act-order"]


@pytest.mark.parametrize("spelling", EACH_KIND)
def test_one_rank_hands_over_to_two(tmp_path, spelling):
    model = quantized_model(spelling, **WIDE)
    peft = Peft(model.dequantized, tmp_path / "adapters", {"tuned": RECIPES["everywhere"]})
    stack = Stack(model.folder, tmp_path, door_args=["--lora", f"tuned={peft.folders['tuned']}"])
    stack.decodes[0].args += ["--tp-size", "2"]
    with stack, Client(stack.door.address) as client:
        answer = greedy(client, PROMPT, 20)
        assert answer.token_ids == reference_greedy(model.dequantized, PROMPT, 20)
        assert answer.usage.sources == TokenSources(handoff=592, computed=9)
        peft.assert_greedy("tuned", PROMPT, greedy(client, PROMPT, 20, model="tuned").token_ids)
        stack.assert_clean()


def test_a_model_quantized_at_load_shares_no_page_with_the_float_one(tmp_path):
    floats, rounded = tiny_model(**WIDE), quantized_model("compressed-fp8-channel", **WIDE).dequantized
    stack = Stack(floats, tmp_path, worker_args=["--quantization", "fp8"])
    stack.decodes[0].args += ["--tp-size", "2"]
    with stack, Client(stack.door.address) as client:
        expected = reference_greedy(rounded, PROMPT, 20)
        assert greedy(client, PROMPT, 20).token_ids == expected != reference_greedy(floats, PROMPT, 20)
        stack.assert_clean()
        flush_devices(stack)
        assert greedy(client, PROMPT, 1).usage.sources.memory == 592
        stack.store.stop()  # It writes its pages to the backend.
    with Stack(floats, tmp_path, prefill=0) as stack, Client(stack.door.address) as client:
        answer = greedy(client, PROMPT, 20)
        assert (answer.token_ids, answer.usage.sources) == (
            reference_greedy(floats, PROMPT, 20),
            TokenSources(computed=601),
        )
