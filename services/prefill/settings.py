"""Settings of `kvrelay prefill`."""

from dataclasses import dataclass

from kvrelay.shared.rpc.settings import grpc_port_setting, http_port_setting
from kvrelay.shared.worker.settings import WorkerSettings


@dataclass(frozen=True, kw_only=True)
class PrefillSettings(WorkerSettings):
    port: int = grpc_port_setting("prefill")
    http_port: int = http_port_setting("prefill")
