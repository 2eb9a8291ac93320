"""The weights that the fleet has been told to serve.

Front doors do not know each other, so heartbeats carry the target both ways, and the highest version wins. Whoever
restarts gets it back from the others.
"""

import random
import time
from collections.abc import Iterable

from kvrelay.v1 import worker_pb2 as pb

# So many earlier weights are remembered. Those that running workers started with are always among them.
_MAX_REPLACED = 1024


class Target:
    """Owns this front door's copy. It lives on the event loop."""

    def __init__(self) -> None:
        self.message = pb.WeightsTarget()  # It is replaced as a whole, so a caller may keep it.
        self._replaced_digests: frozenset[bytes] = frozenset()

    def merge(self, message: pb.WeightsTarget) -> None:
        if message.version > self.message.version:
            self.message, self._replaced_digests = message, frozenset(message.replaced_digests)

    def choose(
        self,
        source: pb.WeightsSource,
        digest: bytes,
        known: Iterable[pb.WorkerInfo],
        serving_ids: Iterable[str],
        *,
        num_workers: int,
    ) -> None:
        """Makes these the weights of all `known` workers, and of any that starts on weights which the fleet has had.

        The instances in `serving_ids` keep serving until their turn. `num_workers` counts those that are down too.
        """
        workers, old = list(known), self.message
        newest_first = [
            *(info.first_weights_digest for info in workers),
            *(info.weights_digest for info in workers),
            old.digest if self.is_in_force else b"",
            *old.replaced_digests,
        ]
        replaced = [each for each in dict.fromkeys(newest_first) if each][:_MAX_REPLACED]
        message = pb.WeightsTarget(
            source=source,
            digest=digest,
            replaced_digests=replaced,
            serving_instance_ids=serving_ids,
            num_workers=num_workers,
        )
        self._publish(message)

    def withdraw(self, previous: pb.WeightsTarget, *, is_still_served: bool) -> None:
        """Goes back to the previous target, or to none if that had ended and the fleet has left its weights."""
        self._publish(previous if previous.replaced_digests or is_still_served else pb.WeightsTarget())

    def end(self) -> None:
        """Lets every worker that starts from now on keep its weights.

        The version rises by less than an update raises it, so one that another front door has just begun wins.
        """
        ended = pb.WeightsTarget()
        ended.CopyFrom(self.message)
        ended.version += 1
        ended.ClearField("replaced_digests")
        self.merge(ended)

    @property
    def is_in_force(self) -> bool:
        """Whether there has been an update, and it has not ended."""
        return bool(self._replaced_digests)

    def applies_to(self, info: pb.WorkerInfo) -> bool:
        """Whether the worker has yet to move. One that began on weights that the fleet never had is a replacement.

        The end of an update frees no worker that has taken part in one: whoever ended it may not have seen them all.
        """
        target = self.message
        if not target.digest or info.weights_digest == target.digest:
            return False
        has_taken_part = (
            info.instance_id in target.serving_instance_ids or info.weights_digest != info.first_weights_digest
        )
        return has_taken_part or info.first_weights_digest in self._replaced_digests

    def bars(self, info: pb.WorkerInfo) -> bool:
        """Whether the worker came after the update, and so may serve nothing until it has moved."""
        return self.applies_to(info) and info.instance_id not in self.message.serving_instance_ids

    def _publish(self, message: pb.WeightsTarget) -> None:
        """Makes it the target, under a version above any heard so far. A random part keeps front doors from a tie."""
        newer = pb.WeightsTarget()
        newer.CopyFrom(message)
        newer.version = max(time.time_ns(), self.message.version + 1) + random.randrange(1, 1 << 16)
        self.merge(newer)
