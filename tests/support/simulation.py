"""The real step loop, scheduler and tiers over a simulated device and store, so that tests need no torch.

A token's simulated KV is a hash of all tokens up to it, and the next token depends on the KV that the page table leads
to. So a wrong page, a stale cell or an early free changes the output.
"""

import contextlib
import itertools
import struct
import threading
import time
from collections import Counter
from types import SimpleNamespace
from zlib import crc32

from prometheus_client import CollectorRegistry

from kvrelay.shared.cache.allocator import PageAllocator
from kvrelay.shared.cache.page_format import PageFormat
from kvrelay.shared.engine.loop import Engine
from kvrelay.shared.engine.scheduling.plan import LAST_SAMPLED
from kvrelay.shared.engine.scheduling.scheduler import Limits
from kvrelay.shared.engine.scheduling.sequence import Handoff, Sequence
from kvrelay.shared.offload.transfer import PageTransfer
from kvrelay.shared.request import Prompt, Request, SamplingParams
from kvrelay.shared.worker.settings import WorkerSettings

PAGE = 4
VOCAB = 3  # so small that drafts are often right


def _kv(previous, token):
    return crc32(struct.pack("<II", previous, token))


def _draw(history):
    return crc32(struct.pack(f"<{len(history)}I", *history)) % VOCAB


def expected_output(prompt, max_tokens, stop=()):
    history = list(itertools.accumulate(prompt, _kv, initial=0))[1:]
    output = []
    while len(output) < max_tokens and not (output and output[-1] in stop):
        output.append(_draw(history))
        history.append(_kv(history[-1], output[-1]))
    return output


class Device:
    """The runner and the copier. Work is done as late as a GPU might do it: when its result is asked for."""

    def __init__(self, num_pages, asynchronous):
        self.is_asynchronous = asynchronous
        self.pool = [[0] * PAGE for _ in range(num_pages)]
        self.plans = []
        self.poisoned = set()  # pages whose values are not finite
        self.errors = {}  # what these sequences get in place of a token
        self._table, self._last = {}, {}

    def bind(self, seq):
        pass

    def forward(self, plan):
        self.plans.append(plan)
        return plan

    def sample(self, step, plan):
        drafts = {seq: list(seq.draft_ids) for seq in step.seqs}
        ends = [start + count for start, count in zip(plan.starts, plan.counts, strict=True)]
        drawing = {seq for seq, end in zip(step.seqs, ends, strict=True) if seq.samples and end >= len(seq.token_ids)}
        return SimpleNamespace(
            is_done=itertools.chain([False], itertools.repeat(True)).__next__,
            result=lambda: self._run(step, drafts, drawing),
        )

    def _run(self, step, drafts, drawing):
        plan, samples = step.plan, {}
        cells = list(zip(plan.page_rows, plan.page_indices, strict=True))
        assert len(set(cells)) == len(cells)
        self._table.update(zip(cells, plan.pages, strict=True))
        tokens = iter(plan.token_ids)
        for seq, row, start, count in zip(step.seqs, plan.rows, plan.starts, plan.counts, strict=True):
            history = [self.pool[self._table[row, at // PAGE]][at % PAGE] for at in range(start)]
            for at, token in enumerate(itertools.islice(tokens, count), start):
                history.append(_kv(history[-1] if at else 0, self._last[row] if token == LAST_SAMPLED else token))
                self.pool[self._table[row, at // PAGE]][at % PAGE] = history[-1]
            if seq in drawing:
                first = len(history) - len(drafts[seq])
                drawn = [_draw(history[:first])]
                while len(drawn) <= len(drafts[seq]) and drawn[-1] == drafts[seq][len(drawn) - 1]:
                    drawn.append(_draw(history[: first + len(drawn)]))
                self._last[row] = drawn[-1]
                samples[seq] = SimpleNamespace(token_ids=drawn, logprobs=None, error=self.errors.get(seq), ended=False)
        return samples

    def save(self, pages, buffers, slots):
        for page, buffer in zip(pages, buffers, strict=True):
            struct.pack_into(f"<{PAGE}I", buffer, 256, *self.pool[page])
        return [None if page in self.poisoned else [sum(self.pool[page])] for page in pages]

    def load(self, pages, buffers, slots):
        for page, buffer in zip(pages, buffers, strict=True):
            self.pool[page] = list(struct.unpack_from(f"<{PAGE}I", buffer, 256))
        return [[sum(self.pool[page])] for page in pages]


class Store:
    """StoreClient over a dict. Clearing `reads` or `writes` stalls those calls until it is set again."""

    def __init__(self):
        self.pages = {}
        self.available = self.is_wanted = True
        self.info = SimpleNamespace(store_id="store")
        self.max_pages = None
        self.lease_pages = None  # the most that one call serves
        self.num_reads = 0
        self.reads, self.writes = threading.Event(), threading.Event()
        self.reads.set()
        self.writes.set()

    def exists(self, keys):
        return SimpleNamespace(count=len(list(itertools.takewhile(self.pages.__contains__, keys))))

    @contextlib.contextmanager
    def read(self, keys, page_bytes):
        self.num_reads += 1
        self.reads.wait(60)
        found = itertools.takewhile(bool, map(self.pages.get, keys[: self.lease_pages]))
        yield [SimpleNamespace(data=memoryview(page), tier="memory", epoch=None, offset=None) for page in found]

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

    def drop(self, key, header, following):
        for each in (key, *following):
            self.pages.pop(each, None)


class Simulation:
    def __init__(self, num_pages=64, store=None, asynchronous=True, batch=32, mixed=32, rows=8, **settings):
        self.store = store or Store()
        self.device = Device(num_pages, asynchronous)
        self.registry = CollectorRegistry()
        self.allocator = PageAllocator(num_pages, PAGE)
        transfer = PageTransfer(self.store, self.device, PageFormat("float32", 1, 1, PAGE, 1), self.registry)
        transfer.batch_pages = 3
        settings = WorkerSettings(page_size=PAGE, **{"prefetch_policy": "wait_complete", **settings})
        limits = Limits(batch, mixed, min(rows, batch), settings.backlog_requests)
        self.engine = Engine(settings, limits, self.allocator, self.device, transfer, self.registry)
        self.outputs = {}
        self.finished = []  # in order
        self._seqs = []

    def add(
        self, prompt, max_tokens=1, *, priority=0, stop=(), held=False, cacheable=True, handoff=False, adapter=None
    ):
        sampling = SamplingParams(max_tokens=0 if handoff else max_tokens, stop_token_ids=frozenset(stop))
        seq = Sequence(
            Request("r", Prompt(list(prompt), adapter=adapter), sampling, priority),
            b"",
            PAGE,
            self._sink,
            len(self._seqs),
        )
        seq.held, seq.cacheable = held, cacheable
        if handoff:
            found = self.store.exists(seq.keys[:-1]).count  # a call that finds all never reaches the engine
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
            self.turn()

    def turn(self):
        self.engine.turn()

    def settle(self):
        """Runs until every request has ended and every page is back."""
        self.run_until(lambda: all(seq.ended for seq in self._seqs) and not self.engine.page_states()["used"])

    def generate(self, prompt, max_tokens=1, **options):
        seq = self.add(prompt, max_tokens, **options)
        self.settle()
        assert self.tokens(seq) == expected_output(prompt, max_tokens)
        return seq

    def metric(self, name, **labels):
        return self.registry.get_sample_value(name, labels)

    def assert_conserved(self):
        """Each page is free or in the tree, once."""
        pages = Counter(self.allocator._free) + Counter(node.page for node in self.allocator.tree.coldest())
        assert pages == Counter(range(self.allocator.num_pages))

    def _sink(self, outputs):
        for handle, output in outputs:
            self.outputs[self._seqs[handle]].append(output)
            if output.finish_reason or output.error:
                self.finished.append(self._seqs[handle])


def prompt(name, length):
    """Prompts with different names share no page."""
    return [1000 + name, *range(10, 9 + length)]
