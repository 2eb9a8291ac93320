import random
from collections import Counter

from kvrelay.services.tokenizer.fleet.affinity import PrefixIndex
from kvrelay.shared.cache.keys import key_space, prompt_keys
from kvrelay.shared.request import Prompt
from tests.support.fake_workers import FakeWorker, expected_tokens, until
from tests.support.fleet_rig import fleet_of, read, request, tokens


def decoders(count):
    return [FakeWorker("decode") for _ in range(count)]


def test_the_index_stays_within_its_capacity_and_never_keeps_a_tail_without_its_head():
    rng, index, chains = random.Random(0), PrefixIndex(50), []
    for number in range(500):
        base = rng.choice(chains)[: rng.randrange(30)] if chains else []
        chains.append(base + [f"{number}/{page}".encode() for page in range(rng.randrange(40))])
        index.add(chains[-1])
        assert index.match(chains[-1]) == min(50, len(chains[-1])) and len(index) <= 50
    assert len({key for chain in chains for key in chain[: index.match(chain)]}) == len(index)


def test_a_match_reads_few_keys_of_a_long_chain():
    class Chain(list):
        num_reads = 0

        def __getitem__(self, position):
            self.num_reads += 1
            return super().__getitem__(position)

        def __iter__(self):
            return (self[position] for position in range(len(self)))

    index, keys = PrefixIndex(4096), [b"%d" % page for page in range(2048)]
    index.add(keys[:2000])
    chain = Chain(keys)
    assert index.match(chain) == 2000 and chain.num_reads < 20


def test_with_recurrent_state_the_index_expects_hits_only_at_snapshots_and_counts_their_room():
    def chain(name, length):
        return [f"{name}/{page}".encode() for page in range(length)]

    index, system, hits = PrefixIndex(200, snapshot_pages=20), chain("system", 10), []
    for chat in "abc":
        hits.append(index.match(system + chain(chat, 5)))
        index.add(system + chain(chat, 5))
    assert hits == [0, 0, 10]
    assert [index.match(system + chain("c", kept) + chain("next turn", 9)) for kept in (5, 4, 3)] == [15, 14, 10]
    assert len(index) == 25 + 7 * 20
    index.add(chain("other", 5))  # Its two snapshots take the room of the oldest chat's last.
    assert index.match(system + chain("a", 5)) == 14


async def test_a_request_that_is_cancelled_early_takes_no_other_chats_pages_out_of_the_index():
    worker, system = FakeWorker("decode", snapshot_pages=20), tokens(160)
    async with fleet_of(worker) as fleet:
        await fleet.run(request(system + tokens(80, seed=1)))
        index, worker.stop_at = fleet.worker(worker).index, 0
        keys = prompt_keys(key_space(b"model", "float32", "float32", 16), Prompt(system + tokens(80, seed=1)), 16)
        (cancelled,) = fleet.submit([request(system + tokens(80, seed=2))])
        await until(lambda: len(worker.submissions) == 2)
        cancelled.cancel()
        assert index.match(keys) == 15


async def test_chats_spread_over_the_workers_and_each_stays_on_its_own():
    async with fleet_of(*decoders(4)) as fleet:
        histories, homes = [tokens(10, seed) for seed in range(7)], [set() for _ in range(7)]
        for _ in range(3):
            for history, home in zip(histories, homes, strict=True):
                turn = request(history, max_tokens=40)  # so only generated pages tell where a chat has been
                home.update((await fleet.run(turn)).decode)
                history += expected_tokens(turn)
        assert all(len(home) == 1 for home in homes) and len(set.union(*homes)) == 4


async def test_round_robin_ignores_the_cache():
    async with fleet_of(*decoders(3), routing="round_robin") as fleet:
        assert len({(await fleet.run(request(tokens(200)))).decode[0] for _ in range(3)}) == 3


async def test_a_few_choices_stay_together_and_a_burst_on_one_prefix_spreads():
    async with fleet_of(*decoders(4)) as fleet:
        for count, expected_workers in ((4, 1), (100, 4)):
            generations = fleet.submit([request(tokens(400, count), choice=choice) for choice in range(count)])
            shares = Counter(generation.trail.decode[0] for generation in generations)
            assert len(shares) == expected_workers and max(shares.values()) <= min(shares.values()) + 2
            for generation in generations:
                await read(generation)


async def test_a_common_system_prompt_does_not_draw_a_quiet_fleets_chats_to_one_worker():
    async with fleet_of(*decoders(2)) as fleet:
        trails = [await fleet.run(request(tokens(128) + tokens(128, seed), max_tokens=1)) for seed in range(1, 81)]
        assert min(Counter(trail.decode[0] for trail in trails).values()) in range(20, 41)


async def test_load_from_other_front_doors_counts():
    busy, idle = decoders(2)
    async with fleet_of(busy, idle) as fleet:
        assert (await fleet.run(request(tokens(400)))).decode == [busy.address]
        busy.load.num_running = 50
        await until(lambda: fleet.worker(busy).num_requests == 50)
        assert (await fleet.run(request(tokens(400)))).decode == [idle.address]
