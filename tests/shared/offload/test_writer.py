"""When the writer passes pages on to its thread, by a clock that the test moves."""

from types import SimpleNamespace

import pytest

from kvrelay.shared.cache.manager import CacheManager
from kvrelay.shared.offload import writer as writer_module
from kvrelay.shared.offload.writer import _GATHER_SECONDS, HandoffWrite, PageWriter
from kvrelay.shared.request import Prompt, Request, SamplingParams
from kvrelay.shared.runtime.inbox import Inbox
from tests.support.programs import wait_until
from tests.support.simulation import layout_of


class Rig:
    """Also the writer's clock and its transfer."""

    store_id, batch_pages = "store", 4

    def __init__(self):
        self.now, self.batches = 100.0, []
        cache = CacheManager(layout_of([0]), 32)
        self.allocator, self.inbox = cache.allocator, Inbox()
        self.writer = PageWriter(self, cache, self.inbox)

    def write(self, kind, entries, pages, **options):
        self.batches.append(b"".join(entry.key for entry in entries))
        return [True] * len(entries)

    def page(self, key):
        tree = self.allocator.tree
        tree.lock(tree.root)
        tree.unlock(node := tree.extend(tree.root, key, *self.allocator.allocate(1)))
        return [node]

    def offer(self, key, **options):
        """As in a step of a busy loop."""
        self.writer.offer(self.page(key), **options)
        self.writer.dispatch(may_gather=True)

    def written(self):
        wait_until(lambda: self.inbox.drain(0.01) or not self.writer.num_queued, "the pages to be written")
        assert self.allocator.num_available == self.allocator.num_slabs
        return self.batches


@pytest.fixture
def rig(monkeypatch):
    rig = Rig()
    monkeypatch.setattr(writer_module, "time", SimpleNamespace(monotonic=lambda: rig.now))
    rig.offer(b"a")
    return rig


def test_pages_gather_until_the_first_is_due(rig):
    for key in (b"b", b"c"):
        assert rig.writer._gathered_writes
        rig.now += 0.6 * _GATHER_SECONDS
        rig.offer(key)
    assert rig.written() == [b"abc"]


def test_a_full_batch_goes_at_once(rig):
    for key in (b"b", b"c", b"d"):
        rig.offer(key)
    assert rig.written() == [b"abcd"]


def test_a_loop_with_nothing_to_do_gathers_nothing(rig):
    rig.writer.dispatch(may_gather=False)
    assert rig.written() == [b"a"]


def test_an_eviction_goes_at_once_behind_what_was_gathered(rig):
    rig.offer(b"b", evicting=True)
    assert rig.written() == [b"ab"]


def test_a_hand_off_goes_at_once_and_a_later_offer_does_not_put_it_off(rig):
    reports = []
    request = Request("r", Prompt([1]), SamplingParams(max_tokens=0))
    rig.writer.hand_off(rig.page(b"b"), HandoffWrite(request, False, reports.append))
    rig.offer(b"c")
    assert (rig.written(), reports) == ([b"a", b"b", b"c"], [[]])
