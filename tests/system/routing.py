"""Cache-aware routing against round-robin, on chats that overflow one pool: `python -m tests.system.routing`."""

import random
import tempfile

from kvrelay import Client
from tests.support.models import tiny_model
from tests.support.programs import wait_until
from tests.support.prompts import random_prompt
from tests.support.stack import Stack

NUM_WORKERS, POOL_TOKENS = 4, 2048
NUM_CHATS, NUM_TURNS, CONCURRENCY = 20, 6, 8
SYSTEM_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 32, 40, 8  # the histories come to 6,400 tokens


def device_hit_rate(address, salt):
    """Chats take their turns in a seeded random order, so that round-robin does not fall into step with them.

    Turns go in batches, one after another. If each were sent as another ended, the machine's timing would choose the
    order, and with it how often round-robin happens to send a chat back to the same worker.
    """
    rng = random.Random(0)
    waiting = [random_prompt(0, SYSTEM_TOKENS) for _ in range(NUM_CHATS)]
    usages = []
    with Client(address) as client:
        while waiting:
            rng.shuffle(waiting)
            chats, waiting = waiting[:CONCURRENCY], waiting[CONCURRENCY:]
            prompts = [history + random_prompt(rng.random(), QUESTION_TOKENS) for history in chats]
            answers = client.generate_batch(prompts, max_tokens=ANSWER_TOKENS, ignore_eos=True, cache_salt=salt)
            for prompt, answer in zip(prompts, answers, strict=True):
                usages.append(answer.usage)
                history = prompt + answer.token_ids
                if len(history) < SYSTEM_TOKENS + NUM_TURNS * (QUESTION_TOKENS + ANSWER_TOKENS):
                    waiting.append(history)
    return sum(usage.sources.device for usage in usages) / sum(usage.prompt_tokens for usage in usages)


def compare(folder):
    """Each policy's share of prompt tokens that the chosen worker had in its own pool."""
    stack = Stack(tiny_model(), folder, prefill=0, decode=NUM_WORKERS, worker_args=["--kv-cache-tokens", POOL_TOKENS])
    doors = {"cache_aware": stack.door, "round_robin": stack.add_door([], stack.decodes, "--routing", "round_robin")}
    with stack:
        other = doors["round_robin"].wait_ready()
        wait_until(lambda: other.metric("kvrelay_workers", state="ready") == NUM_WORKERS, "the workers to join")
        return {policy: device_hit_rate(door.address, policy) for policy, door in doors.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rates = compare(scratch)
    for policy, rate in rates.items():
        print(f"{policy}: {rate:.1%} of prompt tokens were on the device")
    print(f"ratio: {rates['cache_aware'] / rates['round_robin']:.2f}")
