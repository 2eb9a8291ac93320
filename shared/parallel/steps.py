"""A step on all ranks. They run the same plan, and so the same collectives in the same order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay.shared.engine.execution.forward import Forward
from kvrelay.shared.engine.scheduling.plan import LAST_SAMPLED, StepPlan
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.parallel.pipe import RankPipe, pack_integers

_LISTS = [name for name in StepPlan.__slots__ if name != "num_decodes"]


class ParallelForward:
    """Runs one rank's forward pass in step with the others'. Only rank 0's has `followers`, and sends them each plan.

    Only the thread that runs the steps uses it. On CUDA it never waits for the device.

    When a step has ended on rank 0, no rank still reads or writes the pool for it. So the engine's rule, that a page
    is copied or reused only after its steps have ended, holds for the followers' pools too.
    """

    def __init__(self, forward: Forward, mesh: Mesh, followers: Sequence[RankPipe] = ()) -> None:
        self.last_tokens = forward.last_tokens
        self._forward, self._mesh, self._followers = forward, mesh, followers
        self._fence = torch.zeros_like(self.last_tokens[:1])

    def run(self, plan: StepPlan) -> Tensor:
        if self._followers:
            message = pack_plan(plan)
            for pipe in self._followers:
                pipe.send_bytes(message)
        if LAST_SAMPLED in plan.token_ids:
            self._mesh.broadcast(self.last_tokens)
        hidden = self._forward.run(plan)
        # Without outputs the decoder may stop at its last KV write, and no all-reduce would then follow that write.
        if not any(plan.num_outputs):
            self._mesh.all_reduce(self._fence)
        return hidden


def pack_plan(plan: StepPlan) -> bytes:
    return pack_integers([[plan.num_decodes], *(getattr(plan, name) for name in _LISTS)])


def unpack_plan(lists: list[list[int]]) -> StepPlan:
    return StepPlan(num_decodes=lists[0][0], **dict(zip(_LISTS, lists[1:], strict=True)))
