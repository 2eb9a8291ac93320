"""Settings that every service takes."""

import ipaddress
from dataclasses import dataclass
from typing import Any

from kvrelay.shared.errors import StartupError
from kvrelay.shared.settings import port_number, seconds, setting, size

# Each service has a gRPC port and an HTTP port, in that order.
DEFAULT_PORTS = {
    "tokenizer": (50051, 8000),
    "prefill": (50052, 8001),
    "decode": (50053, 8002),
    "cache-store": (50054, 8003),
}
_MIN_UPLOAD_BYTES = 64 << 20


def default_address(service: str) -> str:
    return f"127.0.0.1:{DEFAULT_PORTS[service][0]}"


def grpc_port_setting(service: str) -> Any:
    return setting(DEFAULT_PORTS[service][0], "The gRPC port.", parse=port_number)


def http_port_setting(service: str) -> Any:
    help = "The HTTP port: /health, /metrics, a worker's /live and, on the front door, OpenAI's API."
    return setting(DEFAULT_PORTS[service][1], help, parse=port_number)


def token(text: str) -> str:
    """A key or secret, which has to fit in a header."""
    if not text or not all("!" <= char <= "~" for char in text):
        raise ValueError("expected printable ASCII without spaces")
    return text


def _host(text: str) -> str:
    host = text.strip("[]")
    if not host:  # This comes of `--host "$UNSET"`, and sockets would take it for every address.
        raise ValueError("expected an address or a name")
    return host


def _http_url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise ValueError("expected a URL such as http://collector:4318")
    return text


@dataclass(frozen=True, kw_only=True)
class TlsSettings:
    """What both ends of a connection need to know."""

    tls_cert: str | None = setting(
        None, "This side's certificate chain (PEM). A server with one speaks TLS.", metavar="FILE"
    )
    tls_key: str | None = setting(None, "The private key of --tls-cert (PEM).", metavar="FILE")
    tls_ca: str | None = setting(None, "The authorities that peers' certificates must come from (PEM).", metavar="FILE")

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise StartupError("--tls-cert and --tls-key must be given together")


@dataclass(frozen=True, kw_only=True)
class ServerSettings(TlsSettings):
    host: str = setting("127.0.0.1", "The address to listen on.", parse=_host)
    port: int = grpc_port_setting("tokenizer")
    http_port: int = http_port_setting("tokenizer")
    service_secret: str | None = setting(
        None, "The secret that services show each other. Give all of them the same one.", parse=token, secret=True
    )
    tls_client_auth: bool = setting(False, "Mutual TLS: require callers to show a certificate from --tls-ca.")
    tls_peers: bool = setting(True, "Given --tls-ca, use TLS to other services too, and not only to callers.")
    drain_seconds: float = setting(20.0, "How long SIGTERM may take to finish work and flush pages.", parse=seconds)
    max_upload_bytes: int = setting(
        256 << 20, "The most that each port holds of arriving requests. Beyond it the slowest are refused.", parse=size
    )
    log_level: str = setting("info", "The least severe events to log.", choices=("debug", "info", "warning", "error"))
    log_format: str = setting("plain", "How log lines are written.", choices=("plain", "json"))
    otlp_traces_endpoint: str | None = setting(
        None, "Send OpenTelemetry spans to this OTLP/HTTP collector.", parse=_http_url, metavar="URL"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tls_client_auth and not (self.tls_cert and self.tls_ca):
            raise StartupError("--tls-client-auth needs --tls-cert, --tls-key and --tls-ca")
        if self.max_upload_bytes < _MIN_UPLOAD_BYTES:
            raise StartupError("--max-upload-bytes must be at least 64MiB, to leave room for the largest request")
        if self.port == self.http_port:
            raise StartupError(f"--port and --http-port are both {self.port}; they must differ")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def exposure(self) -> str | None:
        """A warning, if strangers on the network could use the service."""
        if self.is_loopback or self.tls_client_auth or self.service_secret:
            return None
        return "anybody who can reach this service can use it; give all services a --service-secret"
