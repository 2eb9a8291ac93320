"""The step loop. It runs on one thread and does no I/O; other threads reach it through its inbox."""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from kvrelay.shared.cache.allocator import PageAllocator
from kvrelay.shared.cache.radix import Node
from kvrelay.shared.engine.metrics import ComputeRate, EngineMetrics, export_gauges
from kvrelay.shared.engine.scheduling.plan import NO_ADAPTER, StepPlan
from kvrelay.shared.engine.scheduling.scheduler import Limits, Scheduler, Step
from kvrelay.shared.engine.scheduling.sequence import Sequence, Sink
from kvrelay.shared.engine.speculation.ngram import Drafter, NgramDrafter
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.lora.slots import Slots
from kvrelay.shared.offload.tiers import Tiers
from kvrelay.shared.offload.transfer import PageTransfer
from kvrelay.shared.request import FinishReason, Output
from kvrelay.shared.runtime.inbox import Inbox
from kvrelay.shared.worker.settings import WorkerSettings

if TYPE_CHECKING:
    from kvrelay.shared.engine.execution.runner import PendingStep, Runner
    from kvrelay.shared.engine.sampling.sampler import Sample

_IDLE_SECONDS, _DEADLINE_POLL_SECONDS = 0.05, 0.005
_LONG_STEP_TOKENS, _STEP_POLL_SECONDS = 256, 0.0003


@dataclass(slots=True)
class _Flight:
    step: Step
    pending: "PendingStep"
    launched_at: float
    has_drafts: bool


class Engine:
    def __init__(
        self,
        settings: WorkerSettings,
        limits: Limits,
        allocator: PageAllocator,
        runner: "Runner",
        transfer: PageTransfer,
        registry: CollectorRegistry,
        slots: Slots | None = None,
    ) -> None:
        self.inbox = Inbox()
        self.allocator = allocator
        self.slots = slots  # for adapters; None if those are off
        self.scheduler = Scheduler(allocator, limits, settings.schedule_policy, self)
        self.rate = ComputeRate(allocator.page_size)
        self.tiers = Tiers(settings, transfer, allocator, self.inbox, self.rate.seconds_per_page, self._report_handoff)
        self.last_turn = time.monotonic()  # of the loop: readiness follows it
        self._settings = settings
        self._runner = runner
        self._drafter: Drafter | None = NgramDrafter() if settings.speculative == "ngram" else None
        self._metrics = EngineMetrics(registry)
        self._outputs: defaultdict[Sink, list[tuple[int, Output]]] = defaultdict(list)
        self._flight: _Flight | None = None
        self._landed_at = 0.0
        self._is_busy = False
        export_gauges(registry, self, vllm_names=settings.vllm_metrics)

    def turn(self) -> None:
        """Plans and launches step n+1 while step n runs, then collects step n."""
        self.inbox.drain(0 if self._is_busy else _DEADLINE_POLL_SECONDS if self.scheduler.waiting else _IDLE_SECONDS)
        if self._flight and (self._flight.has_drafts or self.scheduler.starved):
            self._land()  # the next plan depends on how many drafts passed, and a retraction on an idle device
        if drafter := self._useful_drafter():
            self._land()  # drafts follow the last step's tokens
        self.last_turn = now = time.monotonic()
        step = self._plan_with_drafts(drafter, now) if drafter else self.scheduler.plan(now)
        self.tiers.poll(len(self.scheduler.running))
        self._is_busy = bool(step or self._flight)
        if not self._runner.is_asynchronous:
            self._send()
        hidden = self._runner.forward(step.plan) if step else None
        self._land()  # before sampling, so that grammars and penalties know the last token
        if step and hidden is not None:
            has_drafts = bool(drafter) and any(seq.draft_ids for seq in step.seqs)
            self._flight = _Flight(step, self._runner.sample(step, hidden), now, has_drafts)
            if not self._runner.is_asynchronous:
                self._land()
        if not self._flight:
            self._send()

    def measure_rate(self, num_tokens: int) -> None:
        """Times a step in the empty pool. A worker that only ever hit would not know what a pull is worth."""
        pages = list(range(self.allocator.pages_for(num_tokens)))
        plan = StepPlan([0], [0], [num_tokens], [0], [NO_ADAPTER], [0] * num_tokens)
        plan.page_rows, plan.page_indices, plan.pages = [0] * len(pages), pages, pages
        began = time.monotonic()
        self._runner.sample(Step(), self._runner.forward(plan)).result()
        self.rate.observe(num_tokens, time.monotonic() - began)

    def add(self, seq: Sequence) -> None:
        if len(self.scheduler.waiting) >= (limit := self._settings.max_waiting_requests):
            seq.ended = True
            self._emit(
                seq, Output(error=RequestError(Code.RESOURCE_EXHAUSTED, f"{limit} requests are waiting already"))
            )
        elif not seq.ended:
            self.scheduler.waiting.add(seq)
            self.tiers.prefetcher.add(seq)

    def abort(self, seq: Sequence) -> None:
        if not seq.ended:
            seq.ended, seq.adapter_weights = True, None
            self.tiers.prefetcher.remove(seq)
            self.scheduler.remove(seq)

    def fail_all(self, error: RequestError) -> None:
        for seq in (*self.scheduler.running, *self.scheduler.waiting):
            self._end(seq, Output(error=error))

    def flush_cache(self) -> int:
        count = self.allocator.tree.num_evictable
        self.allocator.evict(count)
        return count

    def page_states(self) -> dict[str, int]:
        """Any thread may call it, so pages may move between the two readings."""
        free = self.allocator.num_free
        cached = min(self.allocator.tree.num_evictable, self.allocator.num_pages - free)
        return {"free": free, "cached": cached, "used": self.allocator.num_pages - free - cached}

    # What the scheduler tells us.

    def may_start(self, seq: Sequence, num_cached_pages: int) -> bool:
        return (not self.slots or self.slots.may_start(seq)) and self.tiers.may_start(seq, num_cached_pages)

    def started(self, seq: Sequence) -> None:
        if self.slots:
            self.slots.take(seq)
        self.tiers.started(seq)
        if seq.samples:
            self._runner.bind(seq)
        if seq.sources is None:  # otherwise it is back from a retraction
            seq.started_at = time.monotonic()
            seq.timing.queue = max(0.0, seq.started_at - seq.queued_at - seq.timing.pull)
            seq.sources = seq.count_sources()
            self._metrics.queue_time.observe(seq.timing.queue)
            self._metrics.count_sources(seq.sources)
        if seq.handoff and seq.num_computed == seq.num_to_compute:
            self._computed_all(seq)

    def published(self, seq: Sequence, nodes: list[Node]) -> None:
        self.tiers.published(seq, nodes)

    def retracted(self, seq: Sequence) -> None:
        self._metrics.retractions.inc()
        self.tiers.retracted(seq)

    def released(self, seq: Sequence) -> None:
        if self.slots:
            self.slots.give_back(seq)
        self.tiers.released(seq)

    def _useful_drafter(self) -> Drafter | None:
        """None if the next step can have no drafts, and so may overlap the one in flight."""
        drafter, running = self._drafter, self.scheduler.running
        if drafter and drafter.worthwhile(len(running)):
            return drafter if any(seq.has_output and drafter.may_propose(seq) for seq in running) else None
        return None

    def _plan_with_drafts(self, drafter: Drafter, now: float) -> Step | None:
        streams = [
            seq for seq in self.scheduler.running if seq.has_output and seq.num_computed == len(seq.token_ids) - 1
        ]
        for seq in streams:
            seq.draft_ids = drafter.propose(seq, seq.max_length - len(seq.token_ids) - 1)
        step = self.scheduler.plan(now)
        for seq in streams:
            if not step or seq not in step.seqs:
                seq.draft_ids = []
        return step

    def _land(self) -> None:
        """Waits for the step in flight, and gives its tokens to their sequences."""
        if (flight := self._flight) is None:
            return
        self._send()
        plan, num_generated = flight.step.plan, 0
        # Pulls and hand-offs advance through the inbox, and should not stand still for the whole of a long step.
        while len(plan.token_ids) - plan.num_decodes >= _LONG_STEP_TOKENS and not flight.pending.is_done():
            self.inbox.drain(_STEP_POLL_SECONDS)
            self._send()
        self._flight, samples = None, flight.pending.result()
        for seq, start, count in zip(flight.step.seqs, plan.starts, plan.counts, strict=True):
            if seq.ended:
                continue
            if sample := samples.get(seq):
                num_generated += self._take(seq, sample)
            else:
                self.scheduler.advance(seq, start + count)
                if start + count == seq.num_to_compute:
                    self._computed_all(seq)
        self.scheduler.retire(flight.step)
        self._metrics.generated.inc(num_generated)
        began, self._landed_at = max(flight.launched_at, self._landed_at), time.monotonic()
        if len(plan.token_ids) - plan.num_decodes >= self.allocator.page_size:
            self.rate.observe(len(plan.token_ids), self._landed_at - began)

    def _take(self, seq: Sequence, sample: "Sample") -> int:
        """Appends a sample's tokens up to the first that ends the sequence, and returns how many those are."""
        if sample.error:
            if sample.error.code == Code.INTERNAL and seq.node.depth:
                self.allocator.tree.detach(seq.node.path()[0])  # any of its pages may hold NaN, whoever computed it
            self._end(seq, Output(error=sample.error))
            return 0
        output = Output(sample.token_ids, sample.logprobs, finish_reason=FinishReason.STOP if sample.ended else None)
        for count, token_id in enumerate(sample.token_ids, 1):
            seq.append(token_id)
            is_stop = token_id in seq.sampling.stop_token_ids or (sample.ended and count == len(sample.token_ids))
            if is_stop or len(seq.token_ids) == seq.max_length:
                reason = FinishReason.STOP if is_stop else FinishReason.LENGTH
                output = Output(
                    sample.token_ids[:count], sample.logprobs and sample.logprobs[:count], finish_reason=reason
                )
                break
        if seq.draft_ids and self._drafter:
            self._drafter.observe(seq, len(seq.draft_ids), len(sample.token_ids) - 1)
            self._metrics.count_drafts(len(seq.draft_ids), len(output.token_ids) - 1)
        self.scheduler.advance(seq, len(seq.token_ids) - 1)
        if not seq.has_output:
            self._describe_prompt(seq, output)
        if output.finish_reason:
            self._end(seq, output)
        else:
            self._outputs[seq.sink].append((seq.handle, output))
        return len(output.token_ids)

    def _computed_all(self, seq: Sequence) -> None:
        """Ends a sequence that draws no token. A hand-off's last word comes when its pages are written."""
        self.abort(seq)
        if not seq.handoff:
            self._emit(seq, self._describe_prompt(seq, Output(finish_reason=FinishReason.LENGTH)))

    def _describe_prompt(self, seq: Sequence, output: Output) -> Output:
        seq.timing.prefill = time.monotonic() - seq.started_at
        output.sources, output.timing = seq.sources, seq.timing
        output.prompt_logprobs = seq.reader.logprobs if seq.reader else None
        seq.has_output, seq.reader = True, None
        return output

    def _report_handoff(self, seq: Sequence, is_last: bool) -> None:
        if is_last:
            self.abort(seq)
        self._emit(seq, Output(finish_reason=FinishReason.LENGTH if is_last else None))

    def _end(self, seq: Sequence, output: Output) -> None:
        self.abort(seq)
        self._emit(seq, output)

    def _emit(self, seq: Sequence, output: Output) -> None:
        self._outputs[seq.sink].append((seq.handle, output))

    def _send(self) -> None:
        """Wakes other threads. The loop does so only when it is about to wait, or they would fight it for the GIL."""
        self.tiers.writer.dispatch(may_gather=self._flight is not None and not self.scheduler.starved)
        while self._outputs:
            sink, outputs = self._outputs.popitem()
            sink(outputs)
