"""Settings of `kvrelay decode`."""

from dataclasses import dataclass

from kvrelay.shared.engine.settings import WorkerSettings
from kvrelay.shared.rpc.settings import grpc_port_setting, http_port_setting


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(WorkerSettings):
    port: int = grpc_port_setting("decode")
    http_port: int = http_port_setting("decode")
