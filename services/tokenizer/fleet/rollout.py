"""Moves workers to the target, one at a time.

Every front door does this, whichever was given the update. They choose the same worker by the same rule, so they need
no leader, and an update outlives the front door that began it.
"""

import time

from kvrelay.services.tokenizer.fleet.admission import Admission
from kvrelay.services.tokenizer.fleet.remote_worker import RemoteWorker
from kvrelay.services.tokenizer.fleet.roster import Roster
from kvrelay.services.tokenizer.fleet.waiting_room import WaitingRoom
from kvrelay.shared.role import Role
from kvrelay.shared.runtime.logs import Logger
from kvrelay.v1.worker_pb2 import UPDATE_STAGE_DRAINING

log = Logger(__name__)

_SCALE_DOWN_SECONDS = 300.0  # Workers that stay out of sight for this long are taken to have been removed.


class Rollout:
    """Decides what each worker is told with its next request for a heartbeat. It lives on the event loop."""

    def __init__(self, roster: Roster, admission: Admission, waiting_room: WaitingRoom, drain_seconds: float) -> None:
        self._roster = roster
        self._admission = admission
        self._waiting_room = waiting_room
        self._drain_seconds = drain_seconds
        self._outdated_since: float | None = None  # Since when all workers in sight have served their own --model.

    def steer(self, worker: RemoteWorker, has_opened: bool) -> None:
        """Call it with each heartbeat, before the worker is asked for the next."""
        worker.may_update = worker.is_behind and self._is_next(worker)
        if worker.update_stage == UPDATE_STAGE_DRAINING and not worker.is_released:
            if not self._is_needed(worker):
                worker.release()
            elif time.monotonic() > worker.update_stage_since + self._drain_seconds:
                log.warning("requests have outlasted --update-drain-seconds", address=worker.address)
                worker.release()
        if has_opened:
            self._waiting_room.recall_parked()
        self._end_outdated_update()

    def _end_outdated_update(self) -> None:
        """Once all workers serve their own --model, it is their flags that say what the fleet serves.

        If there are fewer than the update began with, it waits: others may only be out of this front door's sight.
        """
        roster, target = self._roster, self._roster.target
        may_end = roster.is_settled and target.is_in_force and roster.usable(Role.DECODE)
        if not (may_end and all(worker.serves_own_weights for worker in roster.workers())):
            self._outdated_since = None
            return
        now = time.monotonic()
        if self._outdated_since is None:
            self._outdated_since = now
        if len(roster.workers()) >= target.message.num_workers or now - self._outdated_since > _SCALE_DOWN_SECONDS:
            target.end()
            log.info("all workers serve their own --model, so the last update of the weights no longer holds")

    def _is_next(self, worker: RemoteWorker) -> bool:
        """Whether it is the turn of this worker, which is behind."""
        if not worker.is_usable:  # It serves nothing, so it need not wait.
            return worker.is_barred
        serving = [each for each in self._roster.workers() if each.is_usable]
        if any(each.update_stage for each in serving):
            return False

        def share_done(role: Role) -> float:
            peers = self._roster.usable(role)
            return sum(not each.is_behind for each in peers) / len(peers)

        # The roles advance in step, so that both sets of weights keep their share of the prefill workers.
        waiting = [each for each in serving if each.is_behind and not each.update_error]
        return worker is min(
            waiting,
            key=lambda each: (share_done(each.role), each.role is Role.DECODE, each.instance_id),
            default=None,
        )

    def _is_needed(self, worker: RemoteWorker) -> bool:
        """Whether it has work of ours, or is the last decode worker with weights that some job is bound to."""
        if worker.own_requests:
            return True
        if worker.role is not Role.DECODE or self._roster.open_to(Role.DECODE, worker.identity) != [worker]:
            return False
        return any(ticket.binding.identity == worker.identity for ticket in self._admission.tickets())
