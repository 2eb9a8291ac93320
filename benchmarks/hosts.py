"""Whether four hosts' arenas act as one cache: `python -m benchmarks.hosts`.

Chats overflow one arena many times over, and every turn is forced onto another worker than the turn before. The same
turns run on four stores that are peers, on one store four times as large, and on four stores that are not peers.
"""

import argparse
import random
import sys
from collections import Counter
from pathlib import Path

from benchmarks.cluster import PATIENT_DOOR, PATIENT_WORKER, cluster_of
from kvrelay import Client
from kvrelay.shared.settings import within

NUM_HOSTS = 4
TARGET_POINTS = 5.0
_PAGE_SIZE = 16
_ARENA_BYTES = 128 * (12 << 10)  # 128 pages, or 2,048 tokens: a page of the tiny shape takes a slot of 12 KiB.
_WORKER_FLAGS = ("--device=cpu", "--threads=1", f"--page-size={_PAGE_SIZE}", "--kv-cache-tokens=512", *PATIENT_WORKER)
_SYSTEM_TOKENS, _QUESTION_TOKENS, _ANSWER_TOKENS = 32, 56, 8
_TURNS = 6
_VOCAB_SIZE = 1000


def schedule(num_chats: int, num_open: int, rng: random.Random) -> list[int]:
    """The chat of each request. With workers taken in turn, none gets two consecutive turns of a chat.

    `num_open` chats are under way at a time, and one of them is picked at random. The schedule ends, with a few turns
    left out, once there is no new chat to start and every open one was last on the worker whose turn it is.
    """
    open_chats = list(range(min(num_open, num_chats)))
    next_chat = len(open_chats)
    last_workers: dict[int, int] = {}
    turns: Counter[int] = Counter()
    order: list[int] = []
    while movable := [chat for chat in open_chats if last_workers.get(chat) != len(order) % NUM_HOSTS]:
        chat = rng.choice(movable)
        last_workers[chat] = len(order) % NUM_HOSTS
        order.append(chat)
        turns[chat] += 1
        if turns[chat] == _TURNS:
            open_chats.remove(chat)
            if next_chat < num_chats:
                open_chats.append(next_chat)
                next_chat += 1
    return order


def hit_rate(address: str, order: list[int], seed: int) -> float:
    """Sends the turns one at a time, and returns the share of their prompts' tokens that were cached."""
    rng = random.Random(seed)
    system = rng.choices(range(_VOCAB_SIZE), k=_SYSTEM_TOKENS)
    histories: dict[int, list[int]] = {}
    num_cached = num_tokens = 0
    with Client(address) as client:
        for chat in order:
            prompt = histories.get(chat, system) + rng.choices(range(_VOCAB_SIZE), k=_QUESTION_TOKENS)
            answer = client.generate(prompt, max_tokens=_ANSWER_TOKENS, temperature=0, ignore_eos=True)
            assert answer.usage
            histories[chat] = prompt + answer.token_ids
            num_cached += answer.usage.cached_tokens
            num_tokens += len(prompt)
    return num_cached / num_tokens


def measure(name: str, order: list[int], options: argparse.Namespace, num_stores: int, *store_flags: str) -> float:
    """The hit rate in percent, with the room of four arenas divided among `num_stores`."""
    with cluster_of("tiny", options.logs / name.replace(" ", "-")) as cluster:
        stores = [cluster.add_store(_ARENA_BYTES * NUM_HOSTS // num_stores, *store_flags) for _ in range(num_stores)]
        workers = [cluster.add_worker("decode", stores[host % num_stores], *_WORKER_FLAGS) for host in range(NUM_HOSTS)]
        door = cluster.add_door(workers, "--routing=round_robin", *PATIENT_DOOR)
        cluster.wait_ready(options.start_timeout)
        percent = 100 * hit_rate(door.address, order, options.seed)
        pulled = sum(store.peer_bytes() for store in stores)
        evicted = sum(store.metric("kvrelay_store_evictions_total", tier="memory") for store in stores)
    print(f"{name}: {percent:.1f}% hit; {evicted:,.0f} pages evicted, {pulled / 2**20:.1f} MiB from peers", flush=True)
    return percent


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=within(1), default=96, help=f"Each has {_TURNS} turns.")
    parser.add_argument("--open", type=within(2), default=24, help="Chats that are under way at a time.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path, default=Path("results/hosts"), help="A folder for the services' logs.")
    parser.add_argument("--start-timeout", type=float, default=300, help="Seconds that the services may take to start.")
    options = parser.parse_args(argv)
    order = schedule(options.chats, options.open, random.Random(options.seed))
    print(f"{len(order)} turns of {options.chats} chats, {options.open} at a time", flush=True)
    peers = measure("four peers", order, options, NUM_HOSTS)
    single = measure("one large arena", order, options, 1)
    measure("four separate arenas", order, options, NUM_HOSTS, "--no-peer-transfer")
    is_met = single - peers <= TARGET_POINTS
    verdict = f"target within {TARGET_POINTS:g}: {'met' if is_met else 'MISSED'}"
    print(f"four peers against one large arena: {peers - single:+.1f} points; {verdict}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
