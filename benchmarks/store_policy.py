"""The arena's hit rate on a trace: JSON lines with `input_length`, and `hash_ids` for each 512-token prefix block.

python -m benchmarks.store_policy mooncake_conversation.jsonl [--blocks 3000 10000]
"""

import argparse
import json
from pathlib import Path

from kvrelay.services.cache_store.arena import ALIGNMENT, Arena
from kvrelay.services.cache_store.memory_tier import MemoryTier
from kvrelay.services.cache_store.metrics import Counts

BLOCK_TOKENS = 512

Trace = list[tuple[int, list[bytes]]]  # Each request has its number of tokens, and its keys.


def read_trace(path: Path) -> Trace:
    rows = (json.loads(line) for line in path.read_text().splitlines() if line.strip())
    return [(row["input_length"], [block.to_bytes(32, "big") for block in row["hash_ids"]]) for row in rows]


def hit_rate(trace: Trace, num_blocks: int) -> float:
    """The share of input tokens found. Blocks are read and written one at a time, heads first."""
    memory = MemoryTier(Arena(num_blocks * ALIGNMENT), Counts())
    hit_tokens = 0
    for num_tokens, keys in trace:
        hits = next((index for index, key in enumerate(keys) if not memory.pages.touch(key)), len(keys))
        hit_tokens += min(hits * BLOCK_TOKENS, num_tokens)
        for key, parent in zip(keys[hits:], [None, *keys][hits:], strict=False):
            if page := memory.reserve(key, parent, ALIGNMENT):
                memory.publish(page)
                memory.release(page)
    return hit_tokens / sum(num_tokens for num_tokens, _ in trace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--blocks", type=int, nargs="+", help="the arena's sizes [3,000, 10,000 and room for all]")
    flags = parser.parse_args()
    trace = read_trace(flags.trace)
    for num_blocks in flags.blocks or (3000, 10_000, len({key for _, keys in trace for key in keys})):
        print(f"{num_blocks:>9,} blocks  {hit_rate(trace, num_blocks):6.1%}")


if __name__ == "__main__":
    main()
