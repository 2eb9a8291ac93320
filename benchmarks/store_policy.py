"""The arena's hit rate on a trace, beside what a front door would predict from a sample of its pages.

python -m benchmarks.store_policy mooncake_conversation.jsonl [--blocks 3000 10000] [--seeds 5]

A trace is JSON lines in Mooncake's format, with an id for each 512-token block of a prompt's prefix. The command fails
if a prediction is more than two points off.
"""

import argparse
import functools
import hashlib
import math
import sys
from collections.abc import Sequence

from kvrelay.bench.trace import BLOCK_TOKENS, TraceLine, read_trace
from kvrelay.services.cache_store.arena import ALIGNMENT, Arena
from kvrelay.services.cache_store.memory_tier import MemoryTier
from kvrelay.services.cache_store.metrics import Counts
from kvrelay.services.tokenizer.admin.reuse import MAX_SAMPLES, ROOM_FACTORS, HitRatePredictor
from kvrelay.shared.cache.keys import KEY_BYTES
from kvrelay.shared.errors import StartupError
from kvrelay.v1.worker_pb2 import PageUse

TOLERANCE = 0.02

_PAGE_SIZE = 64  # The predictor sees pages of the default size, so it samples as sparsely as in a server.
_PAGES_PER_BLOCK = BLOCK_TOKENS // _PAGE_SIZE


def replay(trace: Sequence[TraceLine], num_blocks: int) -> float:
    """The share of input tokens found in a real memory tier. Blocks are read and written one at a time, heads first."""
    memory = MemoryTier(Arena(num_blocks * ALIGNMENT), Counts())
    hit_tokens = 0
    for line in trace:
        keys = [str(block).encode() for block in line.hash_ids]
        hits = next((index for index, key in enumerate(keys) if not memory.pages.touch(key)), len(keys))
        hit_tokens += min(hits * BLOCK_TOKENS, line.input_length)
        for key, parent in zip(keys[hits:], [None, *keys][hits:], strict=False):
            if page := memory.reserve(key, parent, ALIGNMENT):
                memory.publish(page)
                memory.release(page)
    return hit_tokens / sum(line.input_length for line in trace)


def predict(trace: Sequence[TraceLine], num_blocks: int, seed: int, max_samples: int = MAX_SAMPLES) -> HitRatePredictor:
    """A predictor that has seen the trace, and whose room is `num_blocks`. The seed decides which pages it samples."""
    predictor = HitRatePredictor(max_samples)
    predictor.set_room(num_blocks * ALIGNMENT)
    for line in trace:
        blocks = (hashlib.shake_128(f"{seed}/{block}".encode()) for block in line.hash_ids)
        use = PageUse(
            keys=b"".join(block.digest(_PAGES_PER_BLOCK * KEY_BYTES) for block in blocks),
            page_bytes=ALIGNMENT // _PAGES_PER_BLOCK,
            page_size=_PAGE_SIZE,
            prompt_tokens=line.input_length,
            num_reusable=min(line.input_length // _PAGE_SIZE, len(line.hash_ids) * _PAGES_PER_BLOCK),
        )
        predictor.observe(use)
    return predictor


def compare(trace: Sequence[TraceLine], base_sizes: Sequence[int], num_seeds: int) -> float:
    """Prints a row for each size, with the worst seed's prediction. Returns the largest error."""
    all_blocks = len({block for line in trace for block in line.hash_ids})
    replayed_at = functools.cache(functools.partial(replay, trace))
    errors = []
    print(f"{'base':>8} {'room':>9} {'blocks':>8} {'sampled':>8} {'replayed':>9} {'predicted':>10} {'points':>7}")
    for base in base_sizes:
        predictors = [predict(trace, base, seed) for seed in range(num_seeds)]
        for factor in (*ROOM_FACTORS, math.inf):
            is_unlimited = factor == math.inf
            num_blocks = int(min(factor * base, all_blocks))
            replayed = replayed_at(num_blocks)
            predicted = max((each.hit_ratio(factor) for each in predictors), key=lambda ratio: abs(ratio - replayed))
            errors.append(abs(predicted - replayed))
            room = "unlimited" if is_unlimited else f"{factor:g}x"
            sampler = predictors[0].unlimited if is_unlimited else predictors[0].bounded
            rates = f"{sampler.rate:8.1%} {replayed:9.1%} {predicted:10.1%} {100 * (predicted - replayed):+7.2f}"
            print(f"{base:8,} {room:>9} {num_blocks:8,} {rates}", flush=True)
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--blocks", type=int, nargs="+", default=[3000, 10_000], help="the arena's base sizes")
    parser.add_argument("--seeds", type=int, default=1, help="how many samples to try; the worst is shown")
    flags = parser.parse_args()
    if min(flags.blocks) < 2 or flags.seeds < 1:
        parser.error("--blocks must be at least 2, and --seeds at least 1")
    try:
        error = compare(read_trace(flags.trace), flags.blocks, flags.seeds)
    except StartupError as failure:
        parser.error(str(failure))
    if error > TOLERANCE:
        sys.exit(f"a prediction is {100 * error:.1f} points off")


if __name__ == "__main__":
    main()
