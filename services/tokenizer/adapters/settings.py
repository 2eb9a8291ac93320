"""The front door's settings for adapters."""

from dataclasses import dataclass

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
