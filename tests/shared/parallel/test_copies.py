"""Ranks are threads here, each with its own pool and its own client of a real store."""

import contextlib
import socket
import threading
from functools import partial

import pytest
import torch
from prometheus_client import CollectorRegistry

from kvrelay.shared.cache.page_format import PageFormat
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.offload.copier import PageCopier
from kvrelay.shared.offload.transfer import PageTransfer
from kvrelay.shared.parallel.copies import CopyFollower, ParallelCopier
from kvrelay.shared.parallel.pipe import RankPipe, RankPipes
from kvrelay.shared.store_client.arena_map import HAS_MEMFD
from tests.support.steps import pool_of
from tests.support.store import chain, keys_of, running_store

FORMAT = PageFormat("float32", num_heads=6, num_layers=2, page_size=16, head_dim=16)
PAGES = torch.randn(40, 6, 2, 2, 16, 16, generator=torch.Generator().manual_seed(0))
ALL = [(page,) for page in range(len(PAGES))]
# Which ranks have mapped the arena.
ARENAS = [(True, True), (True, True, True), (True, False, True), (False, True, True), (False, False)]


class CountingPipe(RankPipe):
    num_bytes = 0

    def send_bytes(self, data):
        self.num_bytes += len(data)
        super().send_bytes(data)


class Worker:
    def __init__(self, store, exits, arenas, content):
        size = len(arenas)
        self.pools = [pool_of(content, Mesh(rank, size)) for rank in range(size)]
        layout = self.pools[0].layout
        copiers = list(map(PageCopier, self.pools))
        clients = [store.client(attach_arena=attach) for attach in arenas]
        followers, self.pipes = [], []
        for rank in range(1, size):
            pairs = [map(exits.enter_context, socket.socketpair()) for _ in RankPipes._fields]
            ours, theirs = (RankPipes(*map(CountingPipe, ends)) for ends in zip(*pairs, strict=True))
            copies = CopyFollower(copiers[rank], self.pools[rank].layout, Mesh(rank, size), clients[rank])
            for work, pipe in ((copies.follow_saves, theirs.saves), (copies.follow_loads, theirs.loads)):
                threading.Thread(target=until_closed, args=(work, pipe), daemon=True).start()
            followers.append(ours)
            self.pipes += [*ours, *theirs]
        copier = ParallelCopier(copiers[0], layout, followers) if followers else copiers[0]
        self.transfer = PageTransfer(clients[0], copier, layout, CollectorRegistry())
        self.write = partial(self.transfer.write, layout.chain)
        self.pull = partial(self.transfer.pull, layout.chain)

    def content(self):
        return torch.cat([pool.layer(0).slabs for pool in self.pools], dim=1)


def until_closed(work, pipe):
    with contextlib.suppress(OSError):
        work(pipe)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with running_store(tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture
def worker(store):
    with contextlib.ExitStack() as exits:
        yield lambda arenas, content=None: Worker(store, exits, arenas, PAGES * 0 if content is None else content)


@pytest.mark.parametrize("arenas", ARENAS)
def test_ranks_together_write_and_read_what_one_rank_does(worker, arenas):
    theirs, ours = chain(f"one {arenas}", len(ALL)), chain(f"many {arenas}", len(ALL))
    one, many = worker([True], PAGES), worker(arenas)
    assert all(one.write(theirs, ALL, durable=False))
    assert len(many.pull(keys_of(theirs), ALL[::-1])) == len(ALL)
    assert torch.equal(many.content(), PAGES.flip(0))

    assert all(many.write(ours[:3], ALL[:3], durable=False))  # so that the next lease has gaps
    assert all(many.write(ours, ALL, durable=False))
    assert len(one.pull(keys_of(ours), ALL)) == len(ALL)
    assert torch.equal(one.content(), PAGES.flip(0))

    num_unmapped = arenas[1:].count(False) if arenas[0] and HAS_MEMFD else len(arenas) - 1
    assert sum(pipe.num_bytes for pipe in many.pipes) == 2 * num_unmapped * PAGES.nbytes // len(arenas)


@pytest.mark.parametrize("arenas", [(True, True, True), (False, False, False)])
@pytest.mark.parametrize("damage", [{0: 4}, {1: 2, 2: 7}, {1: 7, 2: 2}, {2: 0}])
def test_the_prefix_ends_at_the_first_page_with_any_ranks_part_damaged(worker, store, arenas, damage):
    sound, damaged = chain("sound", 10), chain(f"{arenas} {damage}", 10)
    assert all(worker([True], PAGES).write(sound, ALL[:10], durable=False))
    client, pool = store.client(), pool_of(PAGES)
    with client.write(damaged, FORMAT.page_bytes) as lease:
        for entry, page, buffer in zip(damaged, ALL, lease.buffers, strict=False):
            [sums] = PageCopier(pool).save(pool.layout.chain, [page], [buffer])
            buffer[: FORMAT.header_bytes] = FORMAT.header(entry.key, sums)
        for rank, page in damage.items():
            lease.buffers[page][FORMAT.head_offset(2 * rank) + 5] ^= 1
        assert lease.commit(10) == 10
    many = worker(arenas)
    assert len(many.pull(keys_of(damaged), ALL[:10])) == min(damage.values())
    assert len(many.pull(keys_of(sound), ALL[:10])) == 10


@pytest.mark.parametrize("arenas", [(True, True), (True, False)])
def test_a_page_that_is_not_finite_on_a_follower_alone_is_not_stored(worker, arenas):
    many = worker(arenas, PAGES)
    many.pools[1].slabs[2, 0] = torch.nan
    entries = chain(f"nan {arenas}", 3)
    assert many.write(entries, ALL[:3], durable=False) == [True, True, False]
    assert many.transfer.store.exists(keys_of(entries)).count == 2


@pytest.mark.parametrize("arenas", [(True,) * 4, (True, False, False, True)])
def test_heads_that_several_ranks_hold_are_stored_once_and_loaded_by_all(worker, arenas):
    content, entries = PAGES[:, :2], chain(f"copies {arenas}", len(ALL))
    assert all(worker(arenas, content).write(entries, ALL, durable=False))
    one, many = worker([True], content * 0), worker(arenas, content * 0)
    assert len(one.pull(keys_of(entries), ALL)) == len(many.pull(keys_of(entries), ALL)) == len(ALL)
    assert torch.equal(one.content(), content)
    assert torch.equal(many.content(), content.repeat_interleave(2, dim=1))
