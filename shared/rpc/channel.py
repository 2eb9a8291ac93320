"""Channels from one service to another."""

from dataclasses import dataclass
from pathlib import Path

import grpc

from kvrelay.shared.errors import StartupError
from kvrelay.shared.rpc.settings import ServerSettings, TlsSettings

MAX_MESSAGE_BYTES = 256 << 20  # between services: room for a batch of the longest prompts, or their logprobs
SECRET_HEADER = "x-kvrelay-secret"

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # gRPC's own back-off grows to two minutes; a restarted peer should be in use within seconds.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel inherits no back-off
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),  # a proxy set for model downloads must not capture these
)


def read_pem(path: str | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise StartupError(f"cannot read the TLS file {path!r}: {error.strerror}") from None


def channel_credentials(tls: TlsSettings) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(read_pem(tls.tls_ca), read_pem(tls.tls_key), read_pem(tls.tls_cert))


@dataclass(frozen=True)
class Dialer:
    """Opens channels to other services. Every call on them must pass `metadata=dialer.metadata`."""

    credentials: grpc.ChannelCredentials | None = None
    metadata: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_settings(cls, settings: ServerSettings) -> "Dialer":
        """A service dials with TLS when it knows whom to trust, that is, when it has --tls-ca."""
        metadata = ((SECRET_HEADER, settings.service_secret),) if settings.service_secret else ()
        return cls(channel_credentials(settings) if settings.tls_ca and settings.tls_peers else None, metadata)

    def channel(self, address: str) -> grpc.Channel:
        if self.credentials:
            return grpc.secure_channel(address, self.credentials, _OPTIONS)
        return grpc.insecure_channel(address, _OPTIONS)

    def aio_channel(self, address: str, server_name: str | None = None) -> grpc.aio.Channel:
        """`server_name` is the name that the peer's certificate must bear, where `address` was resolved from it."""
        if self.credentials:
            name = (("grpc.ssl_target_name_override", server_name),) if server_name else ()
            return grpc.aio.secure_channel(address, self.credentials, _OPTIONS + name)
        return grpc.aio.insecure_channel(address, _OPTIONS)
