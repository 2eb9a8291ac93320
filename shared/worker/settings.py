"""All settings of a worker, prefill or decode."""

from dataclasses import dataclass

from kvrelay.shared.engine.settings import EngineSettings
from kvrelay.shared.lora.settings import LoraSettings
from kvrelay.shared.offload.settings import TierSettings
from kvrelay.shared.rpc.settings import ServerSettings


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(LoraSettings, TierSettings, EngineSettings, ServerSettings):
    """Joins the settings of the server, the engine and its features."""
