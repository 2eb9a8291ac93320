"""`--deterministic` through real processes."""

from kvrelay import Client
from tests.support.models import tiny_model
from tests.support.programs import wait_until
from tests.support.prompts import at_once, random_prompt
from tests.support.stack import Stack


def test_a_hand_off_changes_no_bit_and_a_worker_without_the_flag_is_left_out(tmp_path):
    stack = Stack(tiny_model(), tmp_path, worker_args=["--deterministic"], door_args=["--prefill-threshold", 32])
    usual = stack.add_worker("decode", "--no-deterministic")
    stack.door.args += ["--decode", usual.address]
    prompt, options = random_prompt(0, 40), {"max_tokens": 6, "seed": 1, "top_p": 0.9, "logprobs": 3}
    with stack, Client(stack.door.address) as client:
        wait_until(lambda: "deterministic is False" in stack.door.log_text(), "the refusal")
        handed_over = client.generate(prompt, **options)
        # A request for its prompt's logprobs is computed whole by the decode worker.
        scored = at_once(lambda salt: client.generate(prompt, cache_salt=salt, prompt_logprobs=2, **options), "ab")
    assert (handed_over.usage.sources.handoff, scored[0].usage.sources.computed) == (32, 40)
    assert handed_over.logprobs == scored[0].logprobs == scored[1].logprobs != []
    assert scored[0].prompt_logprobs == scored[1].prompt_logprobs != []
