"""A response at one moment, in the form in which it is both stored and sent."""

from dataclasses import dataclass
from enum import StrEnum

import orjson

from kvrelay.services.tokenizer.api.http.event_stream import named_event
from kvrelay.services.tokenizer.api.http.fields import JsonObject


class Status(StrEnum):
    """See ResponseStatus in response_store.proto."""

    QUEUED = "queued"
    IN_PROGRESS = "in_progress"
    COMPLETED = "completed"
    INCOMPLETE = "incomplete"
    FAILED = "failed"
    CANCELLED = "cancelled"
    ABANDONED = "abandoned"  # Clients see it as failed.

    @property
    def is_running(self) -> bool:
        return self in (Status.QUEUED, Status.IN_PROGRESS)


_ABANDONED_ERROR = {"code": "server_error", "message": "the front door that ran this response died, or lost its store"}
# The API has no event for a cancellation.
_EVENT_NAMES = {Status.CANCELLED: Status.INCOMPLETE, Status.ABANDONED: Status.FAILED}


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Its fields are in JSON objects that are joined without being parsed, since they may be long.

    The status stands apart because the store can change it.
    """

    status: Status
    settings: bytes  # These are the fields that repeat the request.
    outcome: bytes  # These are the others. Only a response that has failed has `error` among them.
    is_stored: bool = True

    def to_json(self) -> bytes:
        fields: JsonObject = {"status": self.status, "store": self.is_stored}
        if self.status is Status.ABANDONED:
            fields |= {"status": Status.FAILED, "error": _ABANDONED_ERROR}
        elif self.status is not Status.FAILED:
            fields["error"] = None
        return b",".join([self.outcome[:-1], orjson.dumps(fields)[1:-1], self.settings[1:]])

    def to_event(self, sequence_number: int, name: str = "") -> bytes:
        """By default the event is named after the status."""
        kind = f"response.{name or _EVENT_NAMES.get(self.status, self.status)}"
        response = orjson.Fragment(self.to_json())
        return named_event({"type": kind, "sequence_number": sequence_number, "response": response})
