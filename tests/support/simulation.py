"""The real step loop, scheduler and tiers over a simulated device and store, so that tests need no torch.

A token's simulated KV is a hash of its layer and of all tokens up to it. Each step checks all the KV and the
states that its tables lead it to, so a wrong page, a stale cell or an early free fails the test.
"""

import contextlib
import itertools
import struct
import threading
import time
from collections import Counter, defaultdict
from types import SimpleNamespace
from zlib import crc32

from prometheus_client import CollectorRegistry

from kvrelay.shared.cache.arrivals import NO_SLAB
from kvrelay.shared.cache.groups import CacheLayout, CheckpointGroup, EveryPage, LayerCache, LayerCheckpoint, Window
from kvrelay.shared.cache.manager import CacheManager
from kvrelay.shared.engine.gauges import export_gauges
from kvrelay.shared.engine.loop import Engine
from kvrelay.shared.engine.scheduling.plan import LAST_SAMPLED
from kvrelay.shared.engine.scheduling.scheduler import Limits
from kvrelay.shared.engine.scheduling.sequence import Handoff, Sequence, Wait
from kvrelay.shared.engine.speculation.ngram import NgramProposer
from kvrelay.shared.kernels.batch import NO_STATE, PrefixSharing
from kvrelay.shared.offload.lookup import find_in_store
from kvrelay.shared.offload.offloader import Offloader
from kvrelay.shared.offload.prefetcher import Prefetcher
from kvrelay.shared.offload.transfer import PageTransfer
from kvrelay.shared.request import Owner, Prompt, Request, SamplingParams, Tier
from kvrelay.shared.store_client.client import StoredPage
from kvrelay.shared.worker.settings import WorkerSettings

PAGE = 4
VOCAB = 3  # so small that drafts are often right
HEADER_BYTES = 256
STATE = -1  # in place of a window, a recurrent layer
EAGER_SHARING = PrefixSharing(min_length=PAGE, max_groups=4)


def layout_of(windows, page_size=PAGE):
    """A layer for each of `windows`, where 0 stands for full attention."""
    cell = LayerCheckpoint(1, 2 * page_size)  # as large as a layer's page
    layers = [cell if each == STATE else LayerCache(Window(each) if each else EveryPage(), 1, 1) for each in windows]
    return CacheLayout(layers, "float32", page_size)


def _places(kind):
    """Each layer's slab, among those of a page or a state, and its place in that slab."""
    if isinstance(kind, CheckpointGroup):
        return [divmod(cell, kind.cells_per_slab) for cell in range(kind.num_cells)]
    return [(place.slab, place.layer) for place in kind.places]


def _kv(previous, token):
    return crc32(struct.pack("<II", previous, token))


def _history(tokens, before=()):
    return list(itertools.accumulate(tokens, _kv, initial=before[-1] if before else 0))[1:]


def _sample(history):
    return crc32(struct.pack(f"<{len(history)}I", *history)) % VOCAB


def expected_output(prompt, max_tokens, stop=()):
    history = _history(prompt)
    output = []
    while len(output) < max_tokens and not (output and output[-1] in stop):
        output.append(_sample(history))
        history.append(_kv(history[-1], output[-1]))
    return output


class SlowGrammar:
    """It allows every token. After each, its mask is late for as many looks as `lateness` gives."""

    def __init__(self, lateness):
        self._lateness = lateness
        self.looks_left = 0
        self.ended, self.error = False, None

    def advance(self):
        self.looks_left = self._lateness()

    def catch_up(self):
        self.looks_left -= 1
        return self.looks_left < 0


class Device:
    """The runner and the copier. Work is done as late as a GPU might do it: when its result is asked for."""

    def __init__(self, layout, windows, asynchronous):
        self.is_asynchronous = asynchronous
        self.layout, self.windows = layout, windows
        self.pool = defaultdict(lambda: [0] * layout.page_size)  # by slab, and layer in it
        self.plans = []
        self.checks_kv = True  # if not, it computes nothing and every token is 0, which suits very long sequences
        self.poisoned = set()  # slabs whose values are not finite
        self.errors = {}  # what these sequences get in place of a token
        self._table, self._last = {}, {}
        self._places = {layer: layout.locate(layer) for layer, window in enumerate(windows) if window != STATE}
        self._states = {}  # the slabs of each, by the first
        self._histories = defaultdict(list)  # the KV of each sequence's confirmed tokens

    def bind(self, seq):
        pass

    def forward(self, plan):
        self.plans.append(plan)
        return plan

    def sample(self, step, plan):
        drafts = {seq: list(seq.draft_ids) for seq in step.seqs}
        ends = [start + count for start, count in zip(plan.starts, plan.counts, strict=True)]
        sampling = {
            seq for seq, end in zip(step.seqs, ends, strict=True) if seq.generates and end >= len(seq.token_ids)
        }
        sampling -= step.postponed
        assert all(seq.grammar.catch_up() for seq in sampling if seq.grammar), "a token is sampled without its mask"
        return SimpleNamespace(
            is_done=itertools.chain([False], itertools.repeat(True)).__next__,
            wait=lambda: None,
            result=lambda: self._run(step, drafts, sampling),
        )

    def _run(self, step, drafts, sampling):
        plan, samples = step.plan, {}
        if not self.checks_kv:
            return dict.fromkeys(sampling, SimpleNamespace(token_ids=[0], logprobs=None, error=None, ended=False))
        changes = list(zip(*[iter(plan.table_changes)] * 4, strict=True))
        assert len({change[:3] for change in changes}) == len(changes)
        self._table.update({change[:3]: change[3] for change in changes})
        self._check_groups(plan)
        tokens = iter(plan.token_ids)
        self._states |= {
            slabs[0]: slabs for slabs in zip(*[iter(plan.new_states)] * self.layout.state_slabs, strict=True)
        }
        for span, (seq, row, start, count) in enumerate(
            zip(step.seqs, plan.rows, plan.starts, plan.counts, strict=True)
        ):
            new = [self._last[row] if token == LAST_SAMPLED else token for token in itertools.islice(tokens, count)]
            known = self._histories[seq]
            known += _history(seq.token_ids[len(known) : start], known)
            history = known[:start]
            history += _history(new, history)
            for layer in self._places:
                self._attend(layer, row, start, history)
            if self.layout.checkpoint:
                self._recur(plan, span, history)
            if seq in sampling and seq.grammar and seq.grammar.ended:
                samples[seq] = SimpleNamespace(token_ids=[], logprobs=None, error=None, ended=True)
            elif seq in sampling:
                first = len(history) - len(drafts[seq])
                sampled = [_sample(history[:first])]
                while len(sampled) <= len(drafts[seq]) and sampled[-1] == drafts[seq][len(sampled) - 1]:
                    sampled.append(_sample(history[: first + len(sampled)]))
                self._last[row] = sampled[-1]
                if seq.grammar:
                    seq.grammar.advance()
                samples[seq] = SimpleNamespace(
                    token_ids=sampled, logprobs=None, error=self.errors.get(seq), ended=False
                )
        return samples

    def _check_groups(self, plan):
        for first, count, length in zip(*[iter(plan.prefix_groups)] * 3, strict=True):
            assert first + count <= plan.num_decodes
            assert length <= min(plan.starts[first : first + count])
            for table, page in itertools.product(self.layout.chain.tables, range(self.layout.pages_for(length))):
                slabs = {self._table[table, row, page] for row in plan.rows[first : first + count]}
                assert len(slabs) == 1, "a group does not share its prefix"

    def _attend(self, layer, row, start, history):
        """Writes a layer's KV from `start` on, and checks all that those tokens see."""
        (group, place), window, size = self._places[layer], self.windows[layer], self.layout.page_size
        first, table = max(0, start - window + 1) if window else 0, group.tables[place.slab]
        pages = {
            page: self.pool[self._table[table, row, page], place.layer]
            for page in range(first // size, self.layout.pages_for(len(history)))
        }
        for at in range(start, len(history)):
            pages[at // size][at % size] = history[at] ^ layer
        seen = list(itertools.chain.from_iterable(pages.values()))[first % size :][: len(history) - first]
        assert seen == [value ^ layer for value in history[first:]], f"layer {layer} reads another KV"

    def _recur(self, plan, span, history):
        """Checks the state that a span starts from, and writes those that it leaves."""
        source, start, size = plan.state_sources[span], plan.starts[span], self.layout.page_size
        stops = [stop[1:] for stop in zip(*[iter(plan.state_stops)] * 3, strict=True) if stop[0] == span]
        assert all(0 < count < plan.counts[span] for count, _ in stops)
        assert (source == NO_STATE) == (start == 0)
        for cell, (slab, place) in enumerate(_places(self.layout.checkpoint)):
            if start:
                found = self.pool[self._states[source][slab], place]
                assert found == [history[start - 1] ^ cell ^ 0xFFFF] * size, "a span starts from another state"
            for count, target in [*stops, (plan.counts[span], plan.state_targets[span])]:
                if target != NO_STATE:
                    self.pool[self._states[target][slab], place] = [history[start + count - 1] ^ cell ^ 0xFFFF] * size

    def save(self, kind, pages, buffers, arena):
        checksums = []
        for slabs, buffer in zip(pages, buffers, strict=True):
            values = [value for slab, place in _places(kind) for value in self.pool[slabs[slab], place]]
            struct.pack_into(f"<{len(values)}I", buffer, HEADER_BYTES, *values)
            checksums.append(None if self.poisoned & set(slabs) else [sum(values)])
        return checksums

    def load(self, kind, pages, buffers, arena):
        checksums, size = [], self.layout.page_size
        for slabs, buffer in zip(pages, buffers, strict=True):
            values = struct.unpack_from(f"<{size * len(_places(kind))}I", buffer, HEADER_BYTES)
            for index, (slab, place) in enumerate(_places(kind)):
                if slabs[slab] != NO_SLAB:
                    self.pool[slabs[slab], place] = list(values[index * size : (index + 1) * size])
            checksums.append([sum(values)])
        return checksums


class Store:
    """StoreClient over a dict. Clearing `reads`, `writes` or `backend_lookups` stalls those calls until it is set."""

    def __init__(self):
        self.pages = {}
        self.damaged_keys = set()
        self.available = self.is_wanted = True
        self.info = SimpleNamespace(store_id="store")
        self.max_pages = None
        self.lease_pages = None  # the most that one call serves
        self.num_reads = 0
        self.reads, self.writes = threading.Event(), threading.Event()
        self.reads.set()
        self.writes.set()
        self.only_in_backend = set()  # of the keys in `pages`
        self.backend_lookups = threading.Event()
        self.backend_lookups.set()

    def exists(self, keys, *, check_only=False, patience=None, peers=()):
        return SimpleNamespace(count=len(list(itertools.takewhile(bool, self._look_up(keys, patience)))))

    def find_first(self, keys, patience=None, peers=()):
        found = self._look_up(keys, patience)
        return found.index(True) if any(found) else None

    def _look_up(self, keys, patience):
        in_arena = [key in self.pages and key not in self.only_in_backend for key in keys]
        if not all(in_arena) and not self.backend_lookups.wait(min(60, patience.seconds if patience else 60)):
            patience.run_out()
            return in_arena
        return [key in self.pages for key in keys]

    @contextlib.contextmanager
    def read(self, keys, page_bytes, peers=(), ahead=()):
        self.num_reads += 1
        self.reads.wait(60)
        found = itertools.takewhile(bool, map(self.pages.get, keys[: self.lease_pages]))
        yield [StoredPage(memoryview(page), Tier.MEMORY) for page in found]

    @contextlib.contextmanager
    def write(self, entries, page_bytes, durable=False):
        self.writes.wait(60)
        room = None if self.max_pages is None else max(0, self.max_pages - len(self.pages))
        entries = entries[:room][: self.lease_pages]
        buffers = [None if entry.key in self.pages else memoryview(bytearray(page_bytes)) for entry in entries]

        def commit(count):
            for entry, buffer in zip(entries[:count], buffers, strict=False):
                if buffer is not None:
                    self.pages[entry.key] = buffer.obj
            return count

        yield SimpleNamespace(buffers=buffers, epoch=None, offsets=[None] * len(buffers), commit=commit)

    def tiers(self, keys, peers, *, leading):
        return ["memory" if key in self.pages else None for key in keys]

    def was_damaged(self, key):
        return key in self.damaged_keys

    def drop(self, key, header, following):
        self.damaged_keys.add(key)
        for each in (key, *following):
            self.pages.pop(each, None)


class Simulation:
    def __init__(
        self,
        num_slabs=64,
        store=None,
        asynchronous=True,
        batch=32,
        mixed=32,
        rows=8,
        windows=(0,),
        sharing=None,
        **settings,
    ):
        settings = WorkerSettings(**{"page_size": PAGE, "prefetch_policy": "wait_complete", **settings})
        self.store = store or Store()
        self.layout = layout_of(windows, settings.page_size)
        self.device = Device(self.layout, windows, asynchronous)
        self.registry = CollectorRegistry()
        cache = CacheManager(self.layout, num_slabs)
        self.allocator = cache.allocator
        limits = Limits(
            batch, mixed, min(rows, batch), settings.backlog_requests, settings.light_mixed_tokens or 0, sharing
        )
        proposer = NgramProposer() if settings.speculative == "ngram" else None
        self.engine = Engine(settings, limits, cache, self.device, self.registry, proposer)
        transfer = PageTransfer(self.store, self.device, self.layout, self.registry)
        transfer.batch_pages = 3
        self.offloader = Offloader(settings, transfer, self.engine)
        self.prefetcher = Prefetcher(settings, transfer, self.engine, self.offloader.may_evict)
        self.engine.hooks += self.offloader, self.prefetcher
        export_gauges(self.registry, self.engine, vllm_names=False)
        self.outputs = {}
        self.finished = []  # in order
        self._seqs = []

    def add(
        self,
        prompt,
        max_tokens=1,
        *,
        priority=0,
        stop=(),
        held=False,
        cacheable=True,
        handoff=False,
        adapter=None,
        peers=(),
        **owner,
    ):
        sampling = SamplingParams(max_tokens=0 if handoff else max_tokens, stop_token_ids=frozenset(stop))
        request = Request(
            "r", Prompt(list(prompt), adapter=adapter), sampling, priority, owner=Owner(**owner), peers=peers
        )
        seq = Sequence(request, b"", self.layout.page_size, self._sink, len(self._seqs))
        seq.cacheable = cacheable
        if held:
            seq.waits_for.add(Wait.PREFILL_WORKER)
        if handoff:  # a call that finds all never reaches the engine
            found = find_in_store(self.store, self.layout, seq.keys[:-1]).edge
            seq.handoff = Handoff(False, found, found, found)
        self._seqs.append(seq)
        self.outputs[seq] = []
        self.engine.add(seq)
        return seq

    def tokens(self, seq):
        return [token for output in self.outputs[seq] for token in output.token_ids]

    def run_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.engine.turn()

    def turn(self):
        """One turn, in which an engine that has no sequence does not wait for one."""
        if not self.engine.scheduler.waiting and not self.engine.scheduler.running:
            self.engine.inbox.post(lambda: None)
        self.engine.turn()

    def settle(self):
        """Runs until every request has ended and every page is back."""
        self.run_until(
            lambda: (
                all(seq.ended for seq in self._seqs)
                and not self.engine._last_outputs
                and not self.allocator.states()["used"]
                and self.offloader.writer.is_idle
                and not self.prefetcher._interests
            )
        )
        self.turn()  # which sends the last outputs

    def generate(self, prompt, max_tokens=1, **options):
        seq = self.add(prompt, max_tokens, **options)
        self.settle()
        assert self.tokens(seq) == expected_output(prompt, max_tokens)
        return seq

    def metric(self, name, **labels):
        return self.registry.get_sample_value(name, labels)

    def assert_conserved(self):
        """Each slab is free or in the tree, once."""
        pages = Counter(self.allocator._free) + Counter(
            slab for node in self.allocator.tree.coldest() for slab in node.slabs
        )
        assert pages == Counter(range(self.allocator.num_slabs))
        assert not self.engine.scheduler._groups._members

    def _sink(self, outputs):
        for handle, output in outputs:
            self.outputs[self._seqs[handle]].append(output)
            if output.finish_reason or output.error:
                self.finished.append(self._seqs[handle])


def prompt(name, length):
    """Prompts with different names share no page."""
    return [1000 + name, *range(10, 9 + length)]
