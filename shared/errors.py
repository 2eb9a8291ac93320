"""Errors whose message is meant for the person who caused them."""

from enum import IntEnum


class Code(IntEnum):
    """Why a request failed. The numbers are gRPC's status codes."""

    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class RequestError(Exception):
    """One request cannot be served.

    `param` names the field at fault, if one is. `retry_after` is the seconds to wait before trying again, if known.
    """

    def __init__(self, code: Code, message: str, param: str | None = None, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.param = param
        self.retry_after = retry_after

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Lets it cross between processes. Exception would pass the message alone to `__init__`."""
        return type(self), (self.code, self.message, self.param, self.retry_after)


def invalid(message: str, param: str | None = None) -> RequestError:
    return RequestError(Code.INVALID_ARGUMENT, message, param)


class StartupError(Exception):
    """A command cannot start as configured. It prints the message, without a traceback, and exits with status 2."""


def code_of_status(number: int) -> Code:
    """The code for a gRPC status number. One that we do not use counts as INTERNAL."""
    return Code(number) if number in list(Code) else Code.INTERNAL
