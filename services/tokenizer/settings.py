"""Settings of the front door."""

from dataclasses import dataclass

from kvrelay.services.tokenizer.fleet.settings import FleetSettings
from kvrelay.services.tokenizer.keys import AuthSettings
from kvrelay.services.tokenizer.tenants import TenantSettings
from kvrelay.shared.models.settings import ModelSettings
from kvrelay.shared.settings import setting


def _named_path(text: str) -> str:
    name, _, path = text.partition("=")
    if not (name and path):
        raise ValueError("expected NAME=PATH")
    return text


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    lora: tuple[str, ...] = setting(
        (),
        "LoRA adapters to load at the start: folders or Hugging Face ids.",
        parse=_named_path,
        metavar="NAME=PATH[,…]",
    )
    lora_pin: tuple[str, ...] = setting((), "Those of --lora that keep their device slot.", metavar="NAME[,…]")
    lora_allow: tuple[str, ...] = setting(
        (),
        "Where admin calls may load adapters from: folders, or Hugging Face ids such as `acme/*`. "
        "By default anywhere, but with an --admin-key nowhere.",
        metavar="PLACE[,…]",
    )


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings(AdapterSettings, FleetSettings, ModelSettings, TenantSettings, AuthSettings):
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
