"""What callers may hold of a service's two ports, and for how long. docs/security.md lists these."""

import math
from dataclasses import dataclass

from kvrelay.shared.runtime.sockets import allow_sockets

# Each port takes this many connections beyond those of the streams that its service expects.
_SPARE_CONNECTIONS = 2048
# Other requests leave this share of the HTTP connections to health checks and scrapes, or at most so many.
_RESERVED_SHARE = 1 / 16
_MAX_RESERVED = 1024


@dataclass(frozen=True, kw_only=True)
class PortLimits:
    """The limits of both ports. The times are in seconds."""

    http_connections: int
    grpc_connections: int
    # The most that each port holds of requests that are still arriving.
    upload_bytes: int
    # A TLS or HTTP/2 handshake has this long.
    handshake_seconds: float = 20.0
    # HTTP headers have this long from their first byte, or from the opening of a new connection.
    header_seconds: float = 60.0
    # An HTTP body may fall this far behind a pace of `min_body_bytes_per_second`.
    body_stall_seconds: float = 60.0
    min_body_bytes_per_second: float = 1024.0
    # gRPC shows nothing of a message until it is whole, so it has one deadline however large it is.
    message_seconds: float = 300.0
    # This is longer than reverse proxies keep an idle connection, so that they never reuse one as it closes.
    http_idle_seconds: float = 3630.0
    # gRPC announces the closing, and its clients dial again unnoticed.
    grpc_idle_seconds: float = 300.0
    # The most gRPC calls that may wait for their message, and the most open-ended calls of one method.
    waiting_calls: int = 16384
    open_ended_calls: int = 1024
    # How often the times and sizes are checked.
    sweep_seconds: float = 1.0

    @property
    def http_requests(self) -> int:
        """The most requests that may be open at once, besides health checks and scrapes."""
        return self.http_connections - min(math.ceil(self.http_connections * _RESERVED_SHARE), _MAX_RESERVED)


def limits_for(num_streams: int, upload_bytes: int) -> PortLimits:
    """Raises the limit on open files. If that stays too low, HTTP gets most, as gRPC's calls share connections."""
    per_port = num_streams + _SPARE_CONNECTIONS
    available = max(16, allow_sockets(2 * per_port))
    http_connections = min(per_port, available * 3 // 4)
    return PortLimits(
        http_connections=http_connections,
        grpc_connections=available - http_connections,
        upload_bytes=upload_bytes,
    )
