"""Channels from one service to another."""

from dataclasses import dataclass
from pathlib import Path

import grpc

from kvrelay.shared.errors import StartupError
from kvrelay.shared.rpc.settings import ServerSettings, TlsSettings

# A message between services has room for a batch of the longest prompts, or for their logprobs.
MAX_MESSAGE_BYTES = 256 << 20
SECRET_HEADER = "x-kvrelay-secret"

_PING_MS = 1000
# Servers must allow pings well above our rate, or jitter would earn a caller a GOAWAY for too many pings.
MIN_PING_INTERVAL_MS = _PING_MS // 4
_SILENCE_SECONDS = 4.0

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # gRPC's own back-off grows to two minutes; a restarted peer should be in use within seconds.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A new channel must not inherit an old one's connection or back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # A proxy that is set for model downloads must not capture these channels.
    ("grpc.enable_http_proxy", 0),
)


def keepalive_options(silence_seconds: float) -> tuple[tuple[str, int], ...]:
    """Options that make either end close a connection on which it has heard nothing for `silence_seconds`."""
    answer_ms = max(_PING_MS, round(silence_seconds * 1000) - _PING_MS)
    return (
        ("grpc.keepalive_time_ms", _PING_MS),
        # Which of these two bounds the wait for a ping's answer depends on gRPC's release.
        ("grpc.keepalive_timeout_ms", answer_ms),
        ("grpc.http2.ping_timeout_ms", answer_ms),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    )


def _channel_options(silence_seconds: float) -> tuple[tuple[str, int | str], ...]:
    # Despite its name, this option is how long a handshake may take.
    handshake = ("grpc.min_reconnect_backoff_ms", round(silence_seconds * 1000))
    return (*_OPTIONS, handshake, *keepalive_options(silence_seconds))


def read_pem(path: str | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise StartupError(f"cannot read the TLS file {path!r}: {error.strerror}") from None


def channel_credentials(tls: TlsSettings) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(read_pem(tls.tls_ca), read_pem(tls.tls_key), read_pem(tls.tls_cert))


@dataclass(frozen=True)
class Dialer:
    """Opens channels to other services. Every call on them must pass `metadata=dialer.metadata`.

    A channel drops a connection that has gone silent, which fails the calls on it, and dials again for the next call.
    """

    credentials: grpc.ChannelCredentials | None = None
    metadata: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_settings(cls, settings: ServerSettings) -> "Dialer":
        """A service dials with TLS when it knows whom to trust, that is, when it has --tls-ca."""
        metadata = ((SECRET_HEADER, settings.service_secret),) if settings.service_secret else ()
        return cls(channel_credentials(settings) if settings.tls_ca and settings.tls_peers else None, metadata)

    def channel(self, address: str) -> grpc.Channel:
        options = _channel_options(_SILENCE_SECONDS)
        if self.credentials:
            return grpc.secure_channel(address, self.credentials, options)
        return grpc.insecure_channel(address, options)

    def aio_channel(
        self, address: str, server_name: str | None = None, *, silence_seconds: float = _SILENCE_SECONDS
    ) -> grpc.aio.Channel:
        """`server_name` is the name that the peer's certificate must bear, where `address` was resolved from it."""
        options = _channel_options(silence_seconds)
        if not self.credentials:
            return grpc.aio.insecure_channel(address, options)
        if server_name:
            options += (("grpc.ssl_target_name_override", server_name),)
        return grpc.aio.secure_channel(address, self.credentials, options)
