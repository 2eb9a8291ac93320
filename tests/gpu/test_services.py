"""All four services on CUDA, with Triton kernels, graphs and the pinned arena, against transformers on the CPU."""

import json
import time

import pytest

from benchmarks import gpu
from kvrelay import Client
from tests.support.models import UNEQUAL_GROUPS, reference_greedy, reference_logprobs, tiny_model
from tests.support.programs import wait_until
from tests.support.prompts import at_once, greedy, random_prompt
from tests.support.stack import Stack, flush_devices

pytestmark = pytest.mark.gpu

PAGE = 64
LENGTHS = [1, PAGE - 1, PAGE, PAGE + 1, 2000]
# In bfloat16, for logprobs that span about 20 nats: the mean and the largest difference from float32.
MEAN_TOLERANCE, MAX_TOLERANCE = 0.15, 1.0


def model():
    return tiny_model(hidden_size=256, head_dim=128, num_attention_heads=4, num_key_value_heads=2)


def on_cuda(folder, dtype, *args, served=None):
    worker_args = [
        "--device",
        "cuda",
        "--dtype",
        dtype,
        "--page-size",
        PAGE,
        "--prefetch-policy",
        "wait_complete",
        *args,
    ]
    return Stack(served or model(), folder, worker_args=worker_args)


def test_float32_tokens_equal_transformers_under_memory_pressure_and_with_drafts(tmp_path):
    prompts = [random_prompt(seed, length) for seed, length in enumerate((LENGTHS * 4)[:16])]
    expected = [reference_greedy(model(), prompt, 70) for prompt in prompts]
    args = ["--kv-cache-tokens", 2560, "--speculative", "ngram"]
    with on_cuda(tmp_path, "float32", *args) as stack, Client(stack.door.address) as client:
        for _ in ("cold", "from the store"):
            answers = at_once(lambda prompt: greedy(client, prompt, 70), prompts)
            assert [answer.token_ids for answer in answers] == expected
        assert stack.decodes[0].metric("kvrelay_prompt_tokens_total", source="handoff") >= 1984
        assert stack.decodes[0].metric("kvrelay_prompt_tokens_total", source="memory") >= 1984
        assert client.generate("Count.", max_tokens=200, regex="(abcd efgh ){12}").text == "abcd efgh " * 12
        assert stack.decodes[0].metric("kvrelay_draft_tokens_total", result="accepted") > 0
        stack.assert_clean()


@pytest.mark.parametrize(
    ("family", "shape"), [("gemma3", UNEQUAL_GROUPS), ("qwen3_moe", {})], ids=["windows", "experts"]
)
def test_float32_tokens_equal_transformers_handed_over_and_from_the_store(tmp_path, family, shape):
    served = tiny_model(family, **shape)
    prompts = [random_prompt(seed, length) for seed, length in enumerate(LENGTHS)]
    expected = [reference_greedy(served, prompt, 70) for prompt in prompts]
    with on_cuda(tmp_path, "float32", served=served) as stack, Client(stack.door.address) as client:
        for source in ("handoff", "memory"):
            answers = at_once(lambda prompt: greedy(client, prompt, 70), prompts)
            assert [answer.token_ids for answer in answers] == expected
            assert getattr(answers[-1].usage.sources, source) == 1984
            stack.assert_clean()
            flush_devices(stack)


def test_bfloat16_logprobs_are_near_transformers_and_workers_take_up_a_new_arena(tmp_path):
    def errors(client, prompts):
        for prompt, answer in zip(
            prompts, at_once(lambda each: greedy(client, each, 40, logprobs=0), prompts), strict=True
        ):
            reference = reference_logprobs(model(), prompt + answer.token_ids)[len(prompt) - 1 : -1]
            assert answer.usage.sources.handoff == (1984 if len(prompt) == 2000 else 0)
            yield from (
                abs(s.logprob - float(row[s.token_id])) for s, row in zip(answer.logprobs, reference, strict=True)
            )

    with on_cuda(tmp_path, "bfloat16") as stack, Client(stack.door.address) as client:
        found = list(errors(client, [random_prompt(seed, length) for seed, length in enumerate(LENGTHS * 3)]))
        stack.store.kill()
        stack.store.start().wait_ready()
        for worker in (*stack.prefills, *stack.decodes):
            wait_until(lambda worker=worker: worker.log_text().count("shared arena") == 2, "the new arena")
        time.sleep(1)  # for a heartbeat to tell the front door of the new store
        found += errors(client, [random_prompt(99, 2000)])
        scored = client.generate(prompt := random_prompt(7, 300), max_tokens=0, prompt_logprobs=0).prompt_logprobs
        reference = reference_logprobs(model(), prompt)
        found += [abs(s.logprob - float(row[s.token_id])) for s, row in zip(scored, reference, strict=False)]
        assert len(client.embed([prompt])[0]) == 256
        assert stack.decodes[0].log_text().count("arena pinned") == 2
    print(f"logprob error: mean {sum(found) / len(found):.4f}, largest {max(found):.4f}, of {len(found)}")
    assert sum(found) / len(found) < MEAN_TOLERANCE and max(found) < MAX_TOLERANCE


@pytest.mark.timeout(900)
def test_four_services_serve_the_mixed_workload_on_the_8b_shape(tmp_path):
    assert gpu.main(["8b mixed:1 --prefill-workers 1", "--out", str(tmp_path / "gpu.json")]) == 0
    [row] = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert row["runs"][0]["output_tokens"] == 133_966
