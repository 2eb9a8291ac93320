"""Settings of `kvrelay cache-store`."""

import contextlib
from dataclasses import dataclass

from kvrelay.shared.errors import StartupError
from kvrelay.shared.rpc.settings import ServerSettings, grpc_port_setting, http_port_setting, token
from kvrelay.shared.settings import port_number, setting, size, split_address, within

# The longest address of a peer that a call may name.
MAX_ADDRESS_CHARACTERS = 300


@dataclass(frozen=True, kw_only=True)
class ResponseSettings:
    response_bytes: int = setting(
        256 << 20, "The most memory that the stored responses of /v1/responses take, beside the arena.", parse=size
    )
    response_seconds: float = setting(86400.0, "How long a stored response is kept.", parse=within(1, kind=float))


def _host_or_address(text: str) -> str:
    """Other stores refuse a whole call that names a malformed peer, so no store may advertise such an address."""
    has_port = ":" in text.rpartition("]")[2]
    address = text if has_port else f"{text}:65535"
    with contextlib.suppress(ValueError):
        host, _ = split_address(token(address))
        names_one_host = host not in ("", "0.0.0.0", "::")
        if names_one_host and len(address) <= MAX_ADDRESS_CHARACTERS and (":" not in host or text.startswith("[")):
            return text
    raise ValueError("expected HOST or HOST:PORT that others can dial, without spaces, and with IPv6 in brackets")


@dataclass(frozen=True, kw_only=True)
class PeerSettings:
    peer_transfer: bool = setting(
        True, "Exchange pages with other stores. Beyond loopback it needs --service-secret or --tls-client-auth."
    )
    data_port: int | None = setting(
        None, "The port from which other stores pull pages. By default, any free one.", parse=port_number
    )
    advertise_address: str | None = setting(
        None,
        "Where other stores reach the data port. By default --host, or this machine's address if that is 0.0.0.0.",
        parse=_host_or_address,
        metavar="HOST[:PORT]",
    )
    peer_sockets: int = setting(8, "Connections over which pages are pulled from one peer.", parse=within(1, 32))


@dataclass(frozen=True, kw_only=True)
class StoreSettings(PeerSettings, ResponseSettings, ServerSettings):
    port: int = grpc_port_setting("cache-store")
    http_port: int = http_port_setting("cache-store")
    backend: str | None = setting(
        None,
        "Where pages outlive the store: file:///DIR, redis://[:PASSWORD@]HOST:PORT (one server, or any node of a"
        " cluster) or rediss://… for TLS. By default, files in ~/.cache/kvrelay/pages.",
        metavar="URL",
        secret=True,
    )
    backend_bytes: int = setting(
        8 << 30, "The most that the file backend keeps. Redis is bounded by its own maxmemory.", parse=size
    )
    backend_queue_bytes: int = setting(
        8 << 30, "How much of the arena may wait to be written to the backend. Overflow is dropped.", parse=size
    )
    memory_bytes: int | None = setting(
        None,
        "The arena's size, all taken at start. By default, an eighth of the available memory up to 8GiB,"
        " taken as it fills.",
        parse=size,
    )
    socket_dir: str | None = setting(
        None,
        "A folder for the socket that hands out the arena. Needed where workers have a network namespace of their"
        " own, as containers do; mount it at the same path in all of them.",
        metavar="DIR",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data_port in (self.port, self.http_port):
            raise StartupError(f"--data-port is {self.data_port}, and so is --port or --http-port; they must differ")
        if self.memory_bytes is not None and self.memory_bytes < 4096:
            raise StartupError("--memory-bytes must be at least 4KiB: every page passes through the arena")
