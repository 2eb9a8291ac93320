"""Whom a store exchanges pages with, and under which address.

A store dials whatever its callers name. So it must know that they are the fleet's own services: by the service secret,
by mutual TLS, or because only this machine can call it. In the last case it dials only this machine.
"""

import contextlib
import ipaddress
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from kvrelay.services.cache_store.settings import StoreSettings
from kvrelay.shared.errors import StartupError
from kvrelay.shared.rpc.server import server_tls_context
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

_ROUTES = Path("/proc/net/route")
_ANY_DESTINATION = "00000000"


@dataclass(frozen=True)
class Access:
    """What both ends of a connection between stores need."""

    secret: bytes = field(default=b"", repr=False)
    server_tls: ssl.SSLContext | None = None
    client_tls: ssl.SSLContext | None = None
    dials_only_loopback: bool = True

    @classmethod
    def from_settings(cls, settings: StoreSettings) -> "Access | None":
        """None if the store is to have no peers."""
        if not settings.peer_transfer:
            return None
        knows_callers = bool(settings.service_secret) or settings.tls_client_auth
        if not (knows_callers or settings.is_loopback):
            log.warning("no pages are exchanged with other stores; give all services a --service-secret")
            return None
        if settings.tls_cert and settings.tls_peers and not settings.tls_ca:
            log.warning("this store cannot pull from stores that speak TLS, as it does itself; give it --tls-ca")
        return cls(
            secret=(settings.service_secret or "").encode(),
            server_tls=server_tls_context(settings),
            client_tls=_client_tls_context(settings),
            dials_only_loopback=not knows_callers,
        )

    def dial(self, host: str, port: int, seconds: float) -> socket.socket:
        """Raises OSError. Each of the host's addresses gets `seconds`."""
        try:
            addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        except UnicodeError:
            raise OSError("that is no host's name") from None
        failure: OSError = PermissionError("without a --service-secret, a store dials only loopback addresses")
        for address in addresses:
            if _is_loopback(address) or not self.dials_only_loopback:
                try:
                    return socket.create_connection((address, port), seconds)
                except OSError as error:
                    failure = error
        raise failure


def advertised_address(settings: StoreSettings, data_port: int) -> str:
    if given := settings.advertise_address:
        return given if ":" in given.rpartition("]")[2] else f"{given}:{data_port}"
    host = _machine_address(has_ipv6=settings.host == "::") if settings.host in ("0.0.0.0", "::") else settings.host
    return f"[{host}]:{data_port}" if ":" in host else f"{host}:{data_port}"


def _machine_address(*, has_ipv6: bool) -> str:
    """The address of the interface that has the default route, or else of another that is up.

    The machine's name would not do: on many systems it stands for a loopback address.
    """
    default_interfaces = _default_interfaces()
    running = {name for name, status in psutil.net_if_stats().items() if status.isup}
    families = (socket.AF_INET, socket.AF_INET6) if has_ipv6 else (socket.AF_INET,)
    candidates = [
        (name not in default_interfaces, families.index(each.family), name, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if name in running and each.family in families and _reaches_other_hosts(each.address)
    ]
    return min(candidates)[-1] if candidates else "127.0.0.1"


def _default_interfaces() -> set[str]:
    with contextlib.suppress(OSError):  # Only Linux has this table.
        routes = map(str.split, _ROUTES.read_text().splitlines())
        return {interface for interface, destination, *_ in routes if destination == _ANY_DESTINATION}
    return set()


def _reaches_other_hosts(address: str) -> bool:
    return not _is_loopback(address) and not ipaddress.ip_address(address).is_link_local


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _client_tls_context(settings: StoreSettings) -> ssl.SSLContext | None:
    """Like the services' gRPC channels, it dials with TLS when it knows whom to trust."""
    if not (settings.tls_ca and settings.tls_peers):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(settings.tls_ca)
        if settings.tls_cert:
            context.load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        raise StartupError(f"cannot use --tls-cert, --tls-key and --tls-ca: {error}") from None
    return context
