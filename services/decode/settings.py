"""Settings of `kvrelay decode`."""

from dataclasses import dataclass

from kvrelay.shared.rpc.settings import grpc_port_setting, http_port_setting
from kvrelay.shared.worker.settings import WorkerSettings


@dataclass(frozen=True, kw_only=True)
class DecodeSettings(WorkerSettings):
    port: int = grpc_port_setting("decode")
    http_port: int = http_port_setting("decode")
