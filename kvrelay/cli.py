"""The `kvrelay` command. Each subcommand is a settings class and a function, imported only when it is chosen."""

import argparse
import difflib
import io
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name

from kvrelay import __version__
from kvrelay.shared.errors import StartupError
from kvrelay.shared.settings import add_flags, options, read_settings


@dataclass(frozen=True)
class Command:
    help: str
    settings: str
    run: str  # takes the settings, and may return an exit status


def _command(help: str, package: str, settings: str) -> Command:
    return Command(help, f"kvrelay.{package}.settings:{settings}", f"kvrelay.{package}.main:main")


COMMANDS = {
    "up": _command("Run and supervise all services on this machine.", "launcher", "UpSettings"),
    "tokenizer": _command("Run the front door.", "services.tokenizer", "TokenizerSettings"),
    "prefill": _command("Run one prefill worker.", "services.prefill", "PrefillSettings"),
    "decode": _command("Run one decode worker.", "services.decode", "DecodeSettings"),
    "cache-store": _command("Run the page store.", "services.cache_store", "StoreSettings"),
    "generate": _command("Continue a prompt, or a file of prompts.", "client.generate", "GenerateSettings"),
    "chat": _command("Talk to the model.", "client.chat", "ChatSettings"),
    "status": _command("Show workers, queues and cache tiers.", "client.status", "StatusSettings"),
    "bench": _command("Measure a server under a workload.", "bench", "BenchSettings"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="kvrelay", description="An LLM server whose KV cache outlives its workers.")
    parser.add_argument("--version", action="version", version=f"kvrelay {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        epilog = "Every flag is also an environment variable: --tls-ca is KVRELAY_TLS_CA."
        subparser = subparsers.add_parser(
            name, help=command.help, description=command.help, epilog=epilog, allow_abbrev=False
        )
        if arguments[:1] == [name]:
            add_flags(subparser, resolve_name(command.settings))
    flags = parser.parse_args(arguments)
    if not flags.command:
        parser.print_help(sys.stderr)
        return 2
    command = COMMANDS[flags.command]
    for name, meant in _misspelt(os.environ, command):
        print(f"kvrelay {flags.command}: ignoring the variable {name}; did you mean {meant}?", file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale's encoding lacks
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        settings = read_settings(resolve_name(command.settings), flags)
        return resolve_name(command.run)(settings) or 0
    except StartupError as error:
        print(f"kvrelay {flags.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _misspelt(names: Iterable[str], command: Command) -> Iterator[tuple[str, str]]:
    """Variables that no command reads and that are nearly one of this one's. KVRELAY_API_KEYS leaves a door open."""

    def variables(*commands: Command) -> set[str]:
        return {
            name for each in commands for option in options(resolve_name(each.settings)) for name in option.variables
        }

    own = variables(command)
    for name in sorted(name for name in names if name.upper().startswith("KVRELAY_") and name not in own):
        meant = difflib.get_close_matches(name.upper(), own, n=1, cutoff=0.92)
        if meant and name not in variables(*COMMANDS.values()):
            yield name, meant[0]
