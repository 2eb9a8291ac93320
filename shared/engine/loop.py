"""The step loop. It runs on one thread and never waits for the store or a client. Other threads use its inbox."""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from kvrelay.shared.cache.checkpoints import StateUse
from kvrelay.shared.cache.manager import CacheManager
from kvrelay.shared.engine.launch_timer import LaunchTimer
from kvrelay.shared.engine.metrics import ComputeRate, EngineMetrics
from kvrelay.shared.engine.scheduling.hooks import Hook
from kvrelay.shared.engine.scheduling.plan import StepPlan
from kvrelay.shared.engine.scheduling.scheduler import Limits, Scheduler, Step
from kvrelay.shared.engine.scheduling.sequence import Sequence, Sink, State
from kvrelay.shared.engine.scheduling.state_routes import route_state
from kvrelay.shared.engine.settings import SchedulerSettings
from kvrelay.shared.engine.speculation.proposer import Proposer
from kvrelay.shared.errors import Code, RequestError
from kvrelay.shared.request import FinishReason, Output, TokenSources
from kvrelay.shared.runtime.inbox import Inbox

if TYPE_CHECKING:
    from kvrelay.shared.engine.execution.runner import PendingStep, Runner
    from kvrelay.shared.engine.sampling.sampler import Sample

_IDLE_SECONDS, _DEADLINE_POLL_SECONDS = 0.05, 0.005
_LONG_STEP_TOKENS, _STEP_POLL_SECONDS = 256, 0.0003
_LAUNCH_POLL_SECONDS = 0.001  # A step that ends sooner than predicted leaves the device idle for at most this long.
_FEW_IN_LINE = 2  # So many requests can be admitted late in a long step, and the next step is still launched in time.


@dataclass(slots=True)
class _StepInFlight:
    step: Step
    pending: "PendingStep"
    launched_at: float
    has_drafts: bool


class Engine(Hook):
    """Owns the scheduler, the step in flight and the outputs that have yet to be sent.

    Only the step loop's thread may call it, but for `inbox`. Features are added as hooks, and it knows none by name. It
    is itself the first of its hooks.
    """

    def __init__(
        self,
        settings: SchedulerSettings,
        limits: Limits,
        cache: CacheManager,
        runner: "Runner",
        registry: CollectorRegistry,
        proposer: Proposer | None = None,
    ) -> None:
        self.inbox = Inbox()
        self.cache = cache
        self.hooks: list[Hook] = [self, proposer] if proposer else [self]
        self.scheduler = Scheduler(cache, limits, settings.schedule_policy, self.hooks)
        self.rate = ComputeRate(cache.layout.page_size)
        self.last_turn = time.monotonic()  # The worker is ready only while this keeps moving.
        self._max_waiting = settings.max_waiting_requests
        self._runner = runner
        self._proposer = proposer
        self._metrics = EngineMetrics(registry)
        self._outputs: defaultdict[Sink, list[tuple[int, Output]]] = defaultdict(list)
        # These sequences have reached their length, but a late mask may yet say that their grammar ended or failed.
        self._last_outputs: dict[Sequence, Output] = {}
        self._newly_started: list[Sequence] = []
        self._in_flight: _StepInFlight | None = None
        self._collected_at = 0.0
        self._launch_timer = LaunchTimer()

    def turn(self) -> None:
        """Receives, schedules, launches and collects. On a GPU, step n+1 is launched before step n is collected."""
        self._receive()
        wants_drafts = self._proposer is not None and self._proposer.may_propose(self.scheduler.running)
        if wants_drafts or not self._may_overlap():
            # The device may run dry until the next step is launched, so other threads are not woken to send outputs.
            self._collect(sends_outputs=not wants_drafts)
        if step := self._schedule(wants_drafts):
            self._launch(step, wants_drafts)
        else:
            self._collect()
            self._wake_other_threads()

    def add(self, seq: Sequence) -> None:
        if seq.ended:  # An abort may overtake its request.
            return
        if self.scheduler.waiting.has_room_for(seq, self._max_waiting):
            self.scheduler.add(seq)
        else:
            error = RequestError(Code.RESOURCE_EXHAUSTED, f"{self._max_waiting} requests are waiting already")
            self.finish(seq, Output(error=error))

    def emit(self, seq: Sequence, output: Output) -> None:
        self._outputs[seq.sink].append((seq.handle, output))

    def finish(self, seq: Sequence, output: Output) -> None:
        """Ends a sequence with its last output."""
        self.remove(seq)
        self.emit(seq, output)

    def remove(self, seq: Sequence) -> None:
        """Ends a sequence without a word, unless it has ended already."""
        if not seq.ended:
            self.scheduler.remove(seq)

    def fail_all(self, error: RequestError) -> None:
        for seq in (*self.scheduler.running, *self.scheduler.waiting.snapshot(), *self._last_outputs):
            self.finish(seq, Output(error=error))
        self._last_outputs.clear()

    def measure_rate(self, num_tokens: int) -> None:
        """Times a step in the empty pool. A worker that only ever hit would not know what a pull is worth."""
        use = StateUse(num_tokens, takes_snapshots=False)
        allocation = self.cache.admit(self.cache.match([]), num_tokens, num_tokens, use)
        num_tokens = min(num_tokens, self.cache.grow(allocation, num_tokens))
        plan = StepPlan()
        plan.add_span(row=0, start=0, token_ids=[0] * num_tokens, num_outputs=0)
        for (table, page), slab in allocation.changes.items():
            plan.map_page(table, 0, page, slab)
        if self.cache.checkpoints and allocation.state:
            route_state(plan, self.cache.checkpoints, allocation.state)
        began = time.monotonic()
        self._runner.sample(Step(), self._runner.forward(plan)).result()
        self.rate.observe(num_tokens, time.monotonic() - began)
        self.cache.release(allocation)

    # Its own part as a hook.

    def started(self, seq: Sequence) -> None:
        if seq.generates:
            self._runner.bind(seq)
        if seq.sources is None:  # Otherwise it is back from preemption.
            cached = min(seq.num_computed, seq.num_prompt_tokens)
            seq.sources = TokenSources(device=cached, computed=seq.num_prompt_tokens - cached)
        self._newly_started.append(seq)

    def released(self, seq: Sequence) -> None:
        if not seq.ended:
            self._metrics.preemptions.inc()

    def planned(self) -> None:
        if self._last_outputs:
            self._emit_last_outputs()

    # The four phases.

    def _receive(self) -> None:
        if self._in_flight or self._collected_at > self.last_turn:
            self.inbox.drain(0)
            self._receive_until_launch()
        else:  # The last turn found nothing to do, and only a message or a deadline can change that.
            is_idle = not (self.scheduler.waiting or self.scheduler.running or self._last_outputs)
            self.inbox.drain(_IDLE_SECONDS if is_idle else _DEADLINE_POLL_SECONDS)

    def _receive_until_launch(self) -> None:
        """Goes on receiving until the step in flight is near its end, or until admission may need all of that time."""
        if self._in_flight is None:
            return
        num_prompt_tokens, rate = self._in_flight.step.plan.num_prompt_tokens, self.rate.tokens_per_second()
        launch_at = self._launch_timer.launch_at(prompt_seconds=num_prompt_tokens / rate if rate else 0.0)
        may_wait_in_line = _FEW_IN_LINE if num_prompt_tokens >= _LONG_STEP_TOKENS else 0
        while self._in_flight and (seconds := launch_at - time.monotonic()) > 0:
            if self.scheduler.waiting.num_in_line > may_wait_in_line or self._in_flight.pending.is_done():
                return
            self._wake_other_threads()
            self.inbox.drain(min(seconds, _LAUNCH_POLL_SECONDS))

    def _may_overlap(self) -> bool:
        """Whether the next step can be planned without the results of the one in flight."""
        if not self._runner.is_asynchronous or self.scheduler.may_preempt:
            return False
        return not (self._in_flight and self._in_flight.has_drafts)

    def _schedule(self, with_drafts: bool) -> Step | None:
        self.last_turn = time.monotonic()
        drafting = self._propose() if with_drafts else []
        step = self.scheduler.plan()
        for seq in drafting:
            if not step or seq not in step.seqs:
                seq.draft_ids = []
        for seq in self._newly_started:  # Only now have all hooks had their say on where its pages came from.
            self._count_start(seq)
            if seq.num_computed == seq.num_to_compute:
                self._end_prompt_only(seq)
        self._newly_started.clear()
        for hook in self.hooks:
            hook.planned()
        return step

    def _launch(self, step: Step, with_drafts: bool) -> None:
        if not self._runner.is_asynchronous:
            self._wake_other_threads()
        if self._proposer:
            self._proposer.draft(step, with_drafts=with_drafts)
        hidden = self._runner.forward(step.plan)
        launch_seconds = time.monotonic() - self.last_turn
        self._launch_timer.step_launched(launch_seconds, only_decodes=not step.plan.num_prompt_tokens)
        self._collect(has_successor=True)  # Grammars and penalties must know the last token to sample the next.
        self.scheduler.postpone_late_grammars(step)
        has_drafts = with_drafts and any(seq.draft_ids for seq in step.seqs)
        if with_drafts:
            self._send_outputs()
        if self._proposer and has_drafts:
            self._proposer.read_drafts(step)
        pending = self._runner.sample(step, hidden)
        if self._proposer:
            self._proposer.follow(step, pending)
        self._in_flight = _StepInFlight(step, pending, self.last_turn, has_drafts)

    def _collect(self, *, has_successor: bool = False, sends_outputs: bool = True) -> None:
        """Waits for the step in flight, if there is one, and gives its tokens to their sequences and their clients."""
        if (in_flight := self._in_flight) is None:
            return
        step, plan = in_flight.step, in_flight.step.plan
        if self._runner.is_asynchronous:
            self._await_step(in_flight, has_successor)
        self._in_flight, samples = None, in_flight.pending.result()
        if self._proposer:
            self._proposer.collected(step)
        num_generated = 0
        for seq, start, count in zip(step.seqs, plan.starts, plan.counts, strict=True):
            if seq.state is State.ENDED or seq in step.postponed:
                continue
            if sample := samples.get(seq):
                num_generated += self._accept(seq, sample)
            else:
                self.scheduler.advance(seq, start + count)
                if start + count == seq.num_to_compute:
                    self._end_prompt_only(seq)
        self.scheduler.retire(step)
        self._metrics.generated.inc(num_generated)
        if plan.prefix_groups:
            self._metrics.shared_tokens.inc(plan.num_shared_tokens)
        began, self._collected_at = max(in_flight.launched_at, self._collected_at), time.monotonic()
        self._metrics.busy_time.observe(step, self._collected_at - began)
        if plan.num_prompt_tokens >= self.cache.layout.page_size:
            self.rate.observe(len(plan.token_ids), self._collected_at - began)
        if sends_outputs:
            self._send_outputs()

    # Their parts.

    def _await_step(self, in_flight: _StepInFlight, has_successor: bool) -> None:
        self._wake_other_threads()
        pending, num_prompt_tokens = in_flight.pending, in_flight.step.plan.num_prompt_tokens
        was_awaited = is_running = not pending.is_done()
        # Look-ups, pulls and hand-offs advance through the inbox, and would otherwise lose a step at each stage.
        while is_running and (num_prompt_tokens >= _LONG_STEP_TOKENS or self.scheduler.waiting.has_blocked):
            self.inbox.drain(_STEP_POLL_SECONDS)
            self._wake_other_threads()
            is_running = not pending.is_done()
        pending.wait()
        self._launch_timer.step_ended(
            time.monotonic(), was_awaited=was_awaited, has_successor=has_successor, only_decoded=not num_prompt_tokens
        )

    def _propose(self) -> list[Sequence]:
        assert self._proposer
        streams = [seq for seq in self.scheduler.running if seq.may_draft]
        for seq, draft_ids in zip(streams, self._proposer.propose(streams), strict=True):
            seq.draft_ids = draft_ids[: seq.num_to_compute - len(seq.token_ids)]
        return streams

    def _count_start(self, seq: Sequence) -> None:
        if seq.sources and not seq.started_at:
            seq.started_at = time.monotonic()
            seq.timing.queue = max(0.0, seq.started_at - seq.queued_at - seq.timing.pull)
            self._metrics.queue_time.observe(seq.timing.queue)
            self._metrics.count_sources(seq.sources)
            self._metrics.state_misses.inc((seq.allocation.branch_edge - seq.allocation.hit_edge) * seq.page_size)

    def _accept(self, seq: Sequence, sample: "Sample") -> int:
        """Appends a sample's tokens up to the first that ends the sequence, and returns how many those are."""
        if sample.error:
            if sample.error.code == Code.INTERNAL:
                self.cache.forget(seq.allocation)  # Any of its pages may hold NaN, whoever computed it.
            self.finish(seq, Output(error=sample.error))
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
        if seq.draft_ids and self._proposer and sample.token_ids:  # It has none if a late mask ended the grammar.
            self._proposer.observe(seq, len(seq.draft_ids), len(sample.token_ids) - 1)
            self._metrics.count_drafts(len(seq.draft_ids), len(output.token_ids) - 1)
        self.scheduler.advance(seq, len(seq.token_ids) - 1)
        if not seq.has_output:
            self._describe_prompt(seq, output)
        if output.finish_reason:
            self.remove(seq)
            if seq.grammar and output.finish_reason is FinishReason.LENGTH:
                self._last_outputs[seq] = output
                self._emit_last_outputs()
                return len(output.token_ids)
        self.emit(seq, output)
        return len(output.token_ids)

    def _emit_last_outputs(self) -> None:
        """Emits those whose mask has come, as they would have been had it come in time."""
        for seq, output in list(self._last_outputs.items()):
            assert seq.grammar
            if seq.grammar.catch_up():
                del self._last_outputs[seq]
                if seq.grammar.ended:
                    output.finish_reason = FinishReason.STOP
                self.emit(seq, Output(error=seq.grammar.error) if seq.grammar.error else output)

    def _end_prompt_only(self, seq: Sequence) -> None:
        """Ends a sequence that samples no token. A hand-off's last output comes later, when its pages are written."""
        if seq.handoff:
            self.remove(seq)
        else:
            self.finish(seq, self._describe_prompt(seq, Output(finish_reason=FinishReason.LENGTH)))

    def _describe_prompt(self, seq: Sequence, output: Output) -> Output:
        seq.timing.prefill = time.monotonic() - seq.started_at
        output.sources, output.miss_reason, output.timing = seq.sources, seq.miss_reason, seq.timing
        output.prompt_logprobs = seq.reader.logprobs if seq.reader else None
        seq.has_output, seq.reader = True, None
        return output

    def _wake_other_threads(self) -> None:
        """Called when the loop is about to wait, or they would fight it for the GIL. Only tokens leave sooner."""
        is_busy = self._in_flight is not None and not self.scheduler.may_preempt
        for hook in self.hooks:
            hook.waiting(is_busy=is_busy)
        self._send_outputs()

    def _send_outputs(self) -> None:
        while self._outputs:
            sink, outputs = self._outputs.popitem()
            sink(outputs)
