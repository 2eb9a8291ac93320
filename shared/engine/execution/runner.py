"""The device's side of a step. `forward` and `sample` only launch work; `result` waits for it."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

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
        return dict(zip(self.seqs, self.samples.result(), strict=True)) if self.samples else {}


class Runner:
    """Joins the forward pass to the sampler. Only the step loop uses it."""

    def __init__(self, decoder: Model, forward: ForwardPass, sampler: Sampler) -> None:
        self.device = forward.last_tokens.device
        self.is_asynchronous = self.device.type == "cuda"
        self._decoder = decoder
        self._forward = forward
        self._sampler = sampler

    def bind(self, seq: Sequence) -> None:
        self._sampler.bind(seq)

    def forward(self, plan: StepPlan) -> Tensor:
        return self._forward.run(plan)

    def sample(self, step: Step, hidden: Tensor) -> PendingStep:
        """Call it once the previous step's tokens are in their sequences."""
        plan, seqs = step.plan, step.seqs
        if plan.num_decodes < len(seqs) or step.postponed or any(seq.ended for seq in seqs):
            seqs, hidden = self._split(step, hidden)
        if seqs:
            return PendingStep(seqs, self._sampler.sample(self._decoder.logits(hidden), seqs), None)
        done = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
        return PendingStep([], None, done)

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
