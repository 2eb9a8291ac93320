"""Tells a step's plan which recurrent states its spans read and write."""

from kvrelay.shared.cache.checkpoints import Checkpoints, StateTrack
from kvrelay.shared.engine.scheduling.plan import StepPlan
from kvrelay.shared.kernels.batch import NO_STATE


def route_state(plan: StepPlan, checkpoints: Checkpoints, track: StateTrack, num_drafts: int = 0) -> None:
    """Routes the first of the plan's spans that has no states yet.

    A state cannot be rolled back, so none is written that has seen a draft. The drafts that turn out right are computed
    once more, at the start of the sequence's next span.
    """
    span = len(plan.state_sources)
    start, count = plan.starts[span], plan.counts[span]
    writes = checkpoints.route(track, start, start + count - num_drafts)
    plan.state_sources.append(track.previous_source)
    plan.state_targets.append(NO_STATE if num_drafts else writes.pop()[1])
    for position, state in writes:
        plan.state_stops += span, position - start, state
    if track.new_states:
        plan.new_states += track.new_states
        track.new_states.clear()
