"""One request's state inside a worker."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvrelay.shared.cache.keys import chain_keys, reusable_pages, root_key
from kvrelay.shared.cache.radix import Node
from kvrelay.shared.engine.scheduling.plan import NO_ADAPTER
from kvrelay.shared.request import Output, Request, Timing, TokenSources

if TYPE_CHECKING:
    from kvrelay.shared.engine.sampling.grammar import Grammar
    from kvrelay.shared.engine.sampling.hidden_states import StateReader

Sink = Callable[[list[tuple[int, Output]]], None]
"""Takes one step's (handle, output) pairs, on the step loop. It must not block."""

NO_ROW = -1


@dataclass(slots=True)
class Handoff:
    """Marks a sequence whose purpose is to put its pages in the store, and holds its progress."""

    durable: bool
    found_pages: int  # what the store had when it arrived
    cached_pages: int = 0  # these were not computed for it
    stored_pages: int = 0


class Sequence:
    """Each step advances `num_computed` toward the known tokens; when it gets there, the next token is drawn."""

    def __init__(self, request: Request, space: bytes, page_size: int, sink: Sink, handle: int = 0) -> None:
        self.request = request
        self.sampling = request.sampling
        self.sink = sink
        self.handle = handle
        self.page_size = page_size
        self.arrival = time.monotonic()
        self.ended = False

        self.token_ids = request.prompt.token_ids + request.output_token_ids
        self.num_prompt_tokens = len(request.prompt.token_ids)
        self.max_length = self.num_prompt_tokens + request.sampling.max_tokens
        self.samples = request.sampling.max_tokens > 0
        self.num_to_compute = self.max_length - self.samples  # the last token drawn needs no KV
        self._root_key = root_key(space, request.prompt)
        self.keys = chain_keys(self._root_key, self.token_ids, page_size)  # of the full pages of token_ids

        # What a request may ask for beyond tokens. Each is set before the engine sees the sequence.
        self.grammar: Grammar | None = None
        self.reader: StateReader | None = None  # of the prompt's hidden states, until the first output
        self.handoff: Handoff | None = None
        self.adapter_weights: object = None  # held only to keep them in host memory
        self.cacheable = True

        # While it waits.
        self.held = False  # a prefill worker has the prompt
        self.ready_at = 0.0  # until then it waits for pages from the store
        self.awaited_key = b""  # of a page that another sequence is computing
        self.pulled: dict[int, str] = {}  # the tier of each page that was pulled for it
        self.handed_over = range(0)  # the pages that a prefill worker computed for it

        # While it runs.
        self.row = NO_ROW
        self.adapter_slot = NO_ADAPTER
        self.pages: list[int] = []
        self.node: Node  # locked; its path is the first `node.depth` of `pages`, and the rest are our own
        self.num_mapped = 0  # leading pages that the device's page table has
        self.num_offered = 0  # leading pages that write_through has offered to the store
        self.num_computed = 0  # tokens whose KV is written
        self.num_scheduled = 0  # those, and the tokens of steps in flight
        self.draft_ids: list[int] = []

        # For its first output.
        self.sources: TokenSources | None = None
        self.timing = Timing()
        self.queued_at = self.arrival  # or the end of its hold
        self.started_at = 0.0
        self.has_output = False

    @property
    def reusable_keys(self) -> list[bytes]:
        """The keys of the pages that it may take from a cache."""
        if not self.cacheable or (self.reader and self.reader.every_token):
            return []
        return self.keys if self.handoff else self.keys[: reusable_pages(len(self.token_ids), self.page_size)]

    def append(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        if len(self.token_ids) % self.page_size == 0:
            previous = self.keys[-1] if self.keys else self._root_key
            self.keys += chain_keys(previous, self.token_ids[-self.page_size :], self.page_size)

    def count_sources(self) -> TokenSources:
        """Where its prompt's KV comes from, given the prefix that it was just admitted with."""
        sources = TokenSources()
        num_cached = min(self.num_computed, self.num_prompt_tokens)
        for index, start in enumerate(range(0, num_cached, self.page_size)):
            source = "handoff" if index in self.handed_over else self.pulled.get(index, "device")
            setattr(sources, source, getattr(sources, source) + min(self.page_size, num_cached - start))
        sources.computed = self.num_prompt_tokens - num_cached
        return sources
