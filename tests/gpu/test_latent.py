"""Latent attention's compiled kernels against the reference, and whole steps with GLM's heads."""

import dataclasses

import pytest
import torch

pytest.importorskip("triton")

from tests.support import latent
from tests.support.kernels import FP8, RAGGED, forbid_compiling_and_waiting
from tests.support.models import reference_logprobs, tiny_model
from tests.support.steps import Stepper, load, random_tokens

pytestmark = pytest.mark.gpu
SIZES = {"glm": latent.GLM, "deepseek, fp8": dataclasses.replace(latent.DEEPSEEK, kv_dtype=FP8)}
# No layer has experts, since rounding could change a router's choice.
GLM_HEADS = {
    "hidden_size": 640,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "head_dim": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "mlp_layer_types": ["dense", "dense"],
}


@pytest.mark.parametrize("sizes", SIZES)
def test_kernels(sizes):
    latent.check_store("cuda", torch.bfloat16, SIZES[sizes])
    latent.check_attention("cuda", torch.bfloat16, [*RAGGED, (1000, 600)], SIZES[sizes])
    assert min(latent.check_attention("cuda", torch.bfloat16, [(9000, 1), (5, 1), (8192, 9)], SIZES[sizes])) > 1


def test_a_long_prompt_beside_short_spans_neither_compiles_nor_waits(monkeypatch):
    folder = tiny_model("glm4_moe_lite", **GLM_HEADS)
    stepper = Stepper(load(folder, "cuda", torch.bfloat16), page_size=64, max_rows=4, max_batch_tokens=4096)
    stepper.forward.warm_up()
    forbid_compiling_and_waiting(stepper, monkeypatch)
    long, short = random_tokens([3301, 41])
    prompts = stepper.step([(0, long[:-1], 1), (1, short[:-1], 1)])
    decodes = stepper.step([(0, long[-1:], 1), (1, short[-1:], 1)])
    expected = torch.stack([reference_logprobs(folder, tokens)[-2:] for tokens in (long, short)], 1)
    assert (torch.stack((prompts, decodes)) - expected).abs().mean(-1).max() < 0.15
