"""Settings of the front door."""

from dataclasses import dataclass

from kvrelay.services.tokenizer.adapters.settings import AdapterSettings
from kvrelay.services.tokenizer.auth import AuthSettings
from kvrelay.services.tokenizer.fleet.settings import FleetSettings
from kvrelay.shared.models.settings import ModelSettings
from kvrelay.shared.settings import setting


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(AdapterSettings, FleetSettings, ModelSettings, AuthSettings):
    served_model_name: str | None = setting(None, "The model's name in requests. By default, --model as given.")
    chat_template: str | None = setting(
        None,
        "A Jinja chat template to use in place of the tokenizer's: its text, its file, or a tokenizer_config.json.",
    )
    tool_format: str = setting(
        "auto",
        "How the model writes tool calls. `auto` tells from the chat template.",
        choices=("auto", "hermes", "llama3"),
    )
    vllm_metrics: bool = setting(False, "Also export the `vllm:` gauges that the Kubernetes inference gateway reads.")
