"""Settings of the commands that talk to a front door."""

from dataclasses import dataclass

import grpc

from kvrelay.shared.rpc.channel import Dialer, channel_credentials
from kvrelay.shared.rpc.settings import TlsSettings, default_address, token
from kvrelay.shared.settings import address as host_and_port
from kvrelay.shared.settings import setting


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
