"""Settings of the commands that talk to a front door."""

from dataclasses import dataclass
from typing import Any

import grpc

from kvrelay.shared.rpc.channel import Dialer, channel_credentials
from kvrelay.shared.rpc.settings import TlsSettings, default_address, token
from kvrelay.shared.settings import address as host_and_port
from kvrelay.shared.settings import setting, within


@dataclass(frozen=True, kw_only=True)
class ClientSettings(TlsSettings):
    address: str = setting(
        default_address("tokenizer"), "The front door's gRPC address.", parse=host_and_port, metavar="HOST:PORT"
    )
    api_key: str | None = setting(None, "The key to show the front door.", parse=token, secret=True)
    tls: bool = setting(False, "Use TLS, trusting the system's authorities. --tls-ca and --tls-cert imply it.")

    def dialer(self) -> Dialer:
        """Open a channel with `.channel(address)` or `.aio_channel(address)`; pass `.metadata` with each call."""
        credentials: grpc.ChannelCredentials | None = None
        if self.tls or self.tls_ca or self.tls_cert:
            credentials = channel_credentials(self)
        return Dialer(credentials, (("authorization", f"Bearer {self.api_key}"),) if self.api_key else ())


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(ClientSettings):
    """What `generate` and `chat` share. An option that is not given takes the model's default."""

    model: str | None = setting(None, "The served model or one of its adapters. By default the served model.")
    system: str | None = setting(None, "The system turn of a conversation.", metavar="TEXT")
    max_tokens: int | None = setting(None, "The most tokens in an answer.", parse=within(0))
    temperature: float | None = setting(None, "0 is greedy.", parse=within(0, kind=float))
    top_p: float | None = setting(None, "Sample from the best tokens that add up to this.", parse=within(0, 1, float))
    top_k: int | None = setting(None, "Sample from this many of the best tokens.", parse=within(0))
    seed: int | None = setting(None, "Makes sampling repeatable.", parse=within(0, 2**63 - 1))

    def connection(self) -> dict[str, Any]:
        """The arguments of `Client` and `AsyncClient`."""
        return {name: getattr(self, name) for name in ("address", "api_key", "tls", "tls_ca", "tls_cert", "tls_key")}

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "max_tokens", "temperature", "top_p", "top_k", "seed")}

    def opening(self) -> list[dict[str, Any]]:
        """The turns before the user's first."""
        return [{"role": "system", "content": self.system}] if self.system else []
