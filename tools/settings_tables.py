"""Rewrites the tables of docs/configuration.md from the settings classes: `make docs`."""

from pathlib import Path

from kvrelay.cli import COMMANDS
from kvrelay.client.settings import ClientSettings
from kvrelay.shared.models.settings import ModelSettings
from kvrelay.shared.rpc.settings import ServerSettings
from kvrelay.shared.settings import Option, options
from kvrelay.shared.worker.settings import WorkerSettings

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARKER = "<!-- `make docs` writes all that follows. -->\n"


def _settings_of(command: str) -> type:
    return COMMANDS[command].settings


def _sections() -> dict[str, tuple[type, list[type]]]:
    """Each title's class, and the classes whose flags an earlier section has given."""
    services: dict[str, tuple[type, list[type]]] = {
        "Every service": (ServerSettings, []),
        "The model: `tokenizer`, `prefill` and `decode`": (ModelSettings, []),
        "`kvrelay tokenizer`": (_settings_of("tokenizer"), [ServerSettings, ModelSettings]),
        "`kvrelay prefill` and `kvrelay decode`": (WorkerSettings, [ServerSettings, ModelSettings]),
        "`kvrelay cache-store`": (_settings_of("cache-store"), [ServerSettings]),
        "`kvrelay up`": (_settings_of("up"), [_settings_of("tokenizer"), WorkerSettings, _settings_of("cache-store")]),
        "Every client": (ClientSettings, []),
    }
    others = [name for name in COMMANDS if not issubclass(_settings_of(name), ServerSettings)]
    return services | {f"`kvrelay {name}`": (_settings_of(name), [ClientSettings]) for name in others}


def _row(option: Option) -> str:
    flag = f"`{option.flag}{' ' + option.metavar if option.metavar and not option.positional else ''}`"
    notes = [option.help]
    if option.choices:
        notes.append("One of " + ", ".join(f"`{choice}`" for choice in option.choices) + ".")
    if option.secret:
        notes.append(f"A secret: also `{option.flag}-file`.")
    default = f"`{option.default_text}`" if option.default_text else ""
    if option.name in ("port", "http_port"):
        default = "[by service](#ports)"
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (flag, default, " ".join(notes))) + " |"


def render() -> str:
    blocks = [PAGE.read_text().partition(MARKER)[0] + MARKER]
    for title, (cls, earlier) in _sections().items():
        given = {_row(option) for base in earlier for option in options(base)}
        rows = [row for option in options(cls) if (row := _row(option)) not in given]
        blocks.append("\n".join([f"## {title}", "", "| flag | default | meaning |", "|---|---|---|", *rows, ""]))
    return "\n".join(blocks)


if __name__ == "__main__":
    PAGE.write_text(render())
