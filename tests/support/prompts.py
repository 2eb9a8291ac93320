"""Seeded prompts, and requests that compare with transformers."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.support.models import VOCAB_SIZE


def random_prompt(seed, length, vocab_size=VOCAB_SIZE):
    rng = random.Random(seed)
    return [rng.randrange(3, vocab_size) for _ in range(length)]


def greedy(client, prompt, max_tokens=8, **options):
    return client.generate(prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True, **options)


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))
