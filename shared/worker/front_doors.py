"""The front doors that watch a worker, and what they think of it."""

import contextlib
from collections.abc import Callable, Iterator

from kvrelay.shared.runtime.logs import Logger
from kvrelay.v1.worker_pb2 import WatchRequest

log = Logger(__name__)


class FrontDoors:
    """Keeps each watching front door's latest verdict. It lives on the worker's event loop."""

    def __init__(self) -> None:
        self._verdicts: dict[object, WatchRequest] = {}

    def __len__(self) -> int:
        return len(self._verdicts)

    @property
    def rejection(self) -> str:
        """Why no front door can use this worker, whatever the others are. It is empty if one can, or if none watches.

        Other dtypes do not count. They are taken once the old workers have gone, and a rolling update
        removes the old workers only when the new ones are ready.
        """
        verdicts = list(self._verdicts.values())
        if verdicts and all(verdict.is_misfit for verdict in verdicts):
            return f"refused by the front door: {verdicts[0].refusal}"
        return ""

    @property
    def all_know_updates(self) -> bool:
        return all(verdict.knows_updates for verdict in self._verdicts.values())

    def have_released(self, drain_id: int) -> bool:
        """Whether every one of them that can has seen this drain, and has no more use for the worker's weights."""
        verdicts = self._verdicts.values()
        return all(verdict.released_drain_id == drain_id for verdict in verdicts if verdict.knows_updates)

    @contextlib.contextmanager
    def watching(self, peer: str) -> Iterator[Callable[[WatchRequest], None]]:
        """Counts a front door for the length of the block. Yields the function that records its verdicts."""
        door = object()
        self._verdicts[door] = WatchRequest(knows_updates=True)  # It stands in until the first request.

        def record(verdict: WatchRequest) -> None:
            if verdict.refusal != self._verdicts[door].refusal:
                if verdict.is_catching_up:
                    log.info("this worker must load the fleet's weights before it serves", front_door=peer)
                elif verdict.refusal:
                    log.warning("a front door refuses this worker", front_door=peer, reason=verdict.refusal)
                else:
                    log.info("a front door now accepts this worker", front_door=peer)
            self._verdicts[door] = verdict

        try:
            yield record
        finally:
            del self._verdicts[door]
