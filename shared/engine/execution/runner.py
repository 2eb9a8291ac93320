"""The device's side of a step. `forward` and `sample` only launch work; `result` waits for it."""

from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.shared.engine.execution.sampling_graphs import MAX_SEQUENCES, SamplingGraphs
from kvrelay.shared.engine.execution.single_tokens import as_single_tokens
from kvrelay.shared.engine.sampling.sampler import PendingSamples, Sample, Sampler
from kvrelay.shared.engine.scheduling.plan import StepPlan
from kvrelay.shared.engine.scheduling.scheduler import Step
from kvrelay.shared.engine.scheduling.sequence import Sequence
from kvrelay.shared.models.model import Model


class ForwardPass(Protocol):
    """A forward.Forward, or with several ranks the ParallelForward around it."""

    last_tokens: Tensor

    def run(self, plan: StepPlan) -> Tensor: ...


@dataclass(slots=True)
class PendingStep:
    """A step that has been launched, and the sequences that sample a token in it."""

    seqs: list[Sequence]
    samples: PendingSamples | None
    done: torch.cuda.Event | None  # On CUDA, it marks the end of a step that has no samples to wait for.
    # Each takes a sequence's sample once the step has ended, and returns it or a failure.
    finishers: Items[tuple[Sequence, Callable[[Sample], Sample]]] = ()

    def is_done(self) -> bool:
        return (not self.done or self.done.query()) and (not self.samples or self.samples.is_done())

    def wait(self) -> None:
        """Waits, without the GIL, until the whole step has run."""
        if self.done:
            self.done.synchronize()
        if self.samples:
            self.samples.wait()

    def result(self) -> dict[Sequence, Sample]:
        """Waits for the step too. Call it once."""
        self.wait()
        samples = dict(zip(self.seqs, self.samples.result(), strict=True)) if self.samples else {}
        for seq, finish in self.finishers:
            samples[seq] = finish(samples[seq])
        return samples


class Runner:
    """Joins the forward pass to the sampler. Only the step loop uses it."""

    def __init__(
        self, decoder: Model, forward: ForwardPass, sampler: Sampler, sampling_graphs: SamplingGraphs | None = None
    ) -> None:
        self.device = forward.last_tokens.device
        self.is_asynchronous = self.device.type == "cuda"
        self._decoder = decoder
        self._forward = forward
        self._sampler = sampler
        self._sampling_graphs = sampling_graphs
        self._rows_with_extras: set[int] = set()  # These have logits processors, or return their hidden states.

    def bind(self, seq: Sequence) -> None:
        self._sampler.bind(seq)
        self._rows_with_extras.discard(seq.row)
        if seq.processors or seq.output_states:
            self._rows_with_extras.add(seq.row)

    def forward(self, plan: StepPlan) -> Tensor:
        if self.is_asynchronous and plan.num_prompt_tokens:
            plan = as_single_tokens(plan, len(self._forward.last_tokens))
        return self._forward.run(plan)

    def sample(self, step: Step, hidden: Tensor) -> PendingStep:
        """Call it once the previous step's tokens are in their sequences."""
        plan, seqs = step.plan, step.seqs
        if plan.num_decodes < len(seqs) or step.postponed or any(seq.ended for seq in seqs):
            seqs, hidden = self._split(step, hidden)
        if seqs and self._rows_with_extras and not self._rows_with_extras.isdisjoint(plan.rows):
            return self._sample_with_extras(seqs, hidden)
        if seqs:
            return PendingStep(seqs, self._sample(seqs, hidden), None)
        done = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        return PendingStep([], None, done)

    def _sample(self, seqs: list[Sequence], hidden: Tensor) -> PendingSamples:
        if self._sampling_graphs and len(seqs) <= MAX_SEQUENCES:
            records = self._sampler.records_if_sufficient(seqs)
            if records is not None:
                return self._sampling_graphs.sample(hidden, records)
        return self._sampler.sample(self._decoder.logits(hidden), seqs)

    def _sample_with_extras(self, seqs: list[Sequence], hidden: Tensor) -> PendingStep:
        """The extras' copies to the host are queued before the sampler's own, whose event marks the step's end."""
        logits = self._decoder.logits(hidden)
        processed = logits.clone() if any(seq.processors for seq in seqs) else logits
        finishers, end = [], 0
        for seq in seqs:
            first, end = end, end + 1 + len(seq.draft_ids)
            if seq.processors:
                finishers.append((seq, seq.processors.apply(seq.token_ids, processed[first])))
            if seq.output_states:
                finishers.append((seq, seq.output_states.copy(hidden[first:end])))
        return PendingStep(seqs, self._sampler.sample(logits, seqs, processed), None, finishers)

    def _split(self, step: Step, hidden: Tensor) -> tuple[list[Sequence], Tensor]:
        """Gives each reader its hidden states. Returns the sequences that sample a token, and their hidden states."""
        plan = step.plan
        seqs = []
        runs: list[list[int]] = []  # Each is a range of the rows of `hidden`, as [first, end].
        end = 0
        for seq, start, count, wanted in zip(step.seqs, plan.starts, plan.counts, plan.num_outputs, strict=True):
            end += wanted
            if seq.ended or seq in step.postponed or not wanted:
                continue
            if seq.reader:
                seq.reader.read(hidden[end - wanted : end], start + count - wanted, self._decoder.logits)
            if seq.generates and start + count >= len(seq.token_ids):
                seqs.append(seq)
                first = end - 1 - len(seq.draft_ids)
                if runs and runs[-1][1] == first:
                    runs[-1][1] = end
                else:
                    runs.append([first, end])
        pieces = [hidden[first:last] for first, last in runs]
        if not pieces:
            return seqs, hidden
        return seqs, torch.cat(pieces) if len(pieces) > 1 else pieces[0]
