"""Settings are declared once, as dataclass fields, and give the flags, the variables and the manual's tables."""

import argparse
import dataclasses
import inspect
import math
import os
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from kvrelay.shared.errors import StartupError
from kvrelay.shared.runtime.text import decode_text

T = TypeVar("T")

REQUIRED: Any = dataclasses.MISSING

_QUOTED = re.compile(r"""(?:^|=)(["']).*\1$""")


def setting(
    default: Any,
    help: str,
    *,
    parse: Callable[[str], Any] | None = None,
    choices: tuple[str, ...] = (),
    metavar: str | None = None,
    secret: bool = False,
    positional: bool = False,
) -> Any:
    """Declares a field of a settings class.

    `parse` defaults to the field's type and raises ValueError on bad text. A tuple field takes a comma-separated
    list, and `parse` then reads one item. A secret also gets a `--NAME-file` flag, and is left out of `repr`.
    """
    details = {
        "help": help,
        "parse": parse,
        "choices": choices,
        "metavar": metavar,
        "secret": secret,
        "positional": positional,
    }
    return dataclasses.field(default=default, repr=not secret, metadata=details)


_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def size(text: str) -> int:
    """Bytes, from `512MB`, `4GiB` or a plain number."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _SIZE_UNITS:
        raise ValueError("expected a size such as 512MB, 4GiB or 1048576")
    return int(Decimal(match[1]) * _SIZE_UNITS[match[2]])


def format_size(num_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if num_bytes < 1024:
            return f"{num_bytes:.4g} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:.4g} TiB"


def within(low: float, high: float = math.inf, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    """A parser of numbers from `low` to `high`."""

    def parse(text: str) -> Any:
        expected = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        try:
            if low <= (value := kind(text)) <= high and math.isfinite(value):
                return value
        except ValueError:
            pass
        raise ValueError(f"expected a {'whole number' if kind is int else 'number'} {expected}")

    return parse


seconds = within(0, kind=float)
port_number = within(1, 65535)


def split_address(text: str) -> tuple[str, int]:
    """The host, without an IPv6 address's brackets, and the port."""
    host, _, port = text.rpartition(":")
    if not host or "/" in host or "," in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError("expected one HOST:PORT" if "," in text else "expected HOST:PORT")
    return host.strip("[]"), int(port)


def address(text: str) -> str:
    split_address(text)
    return text


def address_or_none(text: str) -> str:
    return text if text == "none" else address(text)


def _boolean(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return text.lower() in ("1", "true", "yes", "on")


@dataclass(frozen=True)
class Option:
    """One declared setting. It knows its flag and its variable, and converts its values to and from text."""

    name: str
    default: Any
    kind: type  # The type of the value, or of one item of a list.
    is_list: bool
    declared_by: type  # The settings class that first declared it, which gives its topic in the help.
    help: str
    parse: Callable[[str], Any] | None
    choices: tuple[str, ...]
    metavar: str | None
    secret: bool
    positional: bool

    @property
    def flag(self) -> str:
        return self.name.upper() if self.positional else "--" + self.name.replace("_", "-")

    @property
    def negated_flag(self) -> str:
        """The flag that turns a switch off."""
        return self.flag.replace("--", "--no-", 1)

    @property
    def spellings(self) -> list[str]:
        """All the flags that can give it."""
        if self.positional:
            return []
        if self.kind is bool:
            return [self.flag, self.negated_flag]
        return [self.flag, self.flag + "-file"] if self.secret else [self.flag]

    @property
    def variable(self) -> str:
        return "KVRELAY_" + self.name.upper()

    @property
    def variables(self) -> tuple[str, ...]:
        """All the variables that can give it."""
        return (self.variable, self.variable + "_FILE") if self.secret else (self.variable,)

    @property
    def default_text(self) -> str:
        if self.default is REQUIRED:
            return "required"
        if self.parse is size and self.default:
            return format_size(self.default).replace(" ", "")
        return self.format(self.default)

    def format(self, value: Any) -> str:
        """The text that `read` turns back into `value`."""
        if isinstance(value, bool):
            return str(value).lower()
        if value is None:
            return ""
        return ",".join(map(str, value)) if self.is_list else str(value)

    def read(self, text: str, origin: str) -> Any:
        """`origin` is the flag or variable that gave `text`, for the StartupError that refuses it."""
        if not self.is_list:
            return self._read_one(text.strip() if self.secret else text, origin)
        lines = text.rstrip().split("\n")
        items = tuple(
            self._read_one(item.strip(), f"{origin}, line {number}" if len(lines) > 1 else origin)
            for number, line in enumerate(lines, start=1)
            for item in line.split(",")
            if item.strip()
        )
        if self.secret and not items:  # `--api-key "$UNSET"` must not leave the front door open.
            raise StartupError(f"{origin}: expected at least one value")
        return items

    def _read_one(self, text: str, origin: str) -> Any:
        parse = self.parse or (_boolean if self.kind is bool else self.kind)
        try:
            if self.choices and text not in self.choices:
                raise ValueError("expected one of " + ", ".join(self.choices))
            if self.secret and _QUOTED.search(text):  # The quotes would become part of the key.
                raise ValueError("expected a value without quotes around it")
            return parse(text)
        except ValueError as error:
            raise StartupError(f"{origin}: {error}" + ("" if self.secret else f", got {text!r}")) from None


def options(cls: type) -> Iterator[Option]:
    """The settings of a class, those that it inherits included."""
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        if not field.metadata:  # It was not declared with `setting`.
            continue
        hint = hints[field.name]
        yield Option(
            name=field.name,
            default=field.default,
            kind=(typing.get_args(hint) or (hint,))[0],  # This is the T of `T | None` and of `tuple[T, ...]`.
            is_list=typing.get_origin(hint) is tuple,
            declared_by=next(base for base in reversed(cls.__mro__) if field.name in inspect.get_annotations(base)),
            **field.metadata,
        )


def add_flags(parser: argparse.ArgumentParser, cls: type) -> None:
    for option in options(cls):
        add_flag(parser, option)


def add_flag(parser: argparse.ArgumentParser | argparse._ArgumentGroup, option: Option) -> None:
    """argparse only collects the text. `read_settings` parses it, the same way as a variable's."""
    help = option.help
    if option.positional and option.choices:  # A flag shows its choices in the place of its value.
        help += f" One of {', '.join(option.choices)}."
    if option.default_text:
        help += f" [{option.default_text}]"
    help = help.replace("%", "%%")
    if option.positional:
        parser.add_argument(option.name, nargs="?", help=help, metavar=option.flag)
    elif option.kind is bool:
        parser.add_argument(option.flag, action=argparse.BooleanOptionalAction, help=help)
    else:
        action = "append" if option.is_list else "store"
        parser.add_argument(option.flag, action=action, help=help, metavar=_metavar(option))
    if option.secret:
        parser.add_argument(option.flag + "-file", metavar="FILE", help=f"Read {option.flag} from a file.")


def _metavar(option: Option) -> str | None:
    if option.metavar or option.choices:
        return option.metavar or "|".join(option.choices)
    if option.parse is size:
        return "SIZE"
    return {int: "N", float: "X"}.get(option.kind)


def read_settings(cls: type[T], flags: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> T:
    """A flag beats its variable, which beats the default. An empty variable counts as unset."""
    values = {}
    for option in options(cls):
        if given := _given(option, flags, environ):
            values[option.name] = option.read(*given)
        elif option.default is REQUIRED:
            raise StartupError(f"{option.flag} is required (or set {option.variable})")
    if "secret_files" in typing.get_type_hints(cls):
        values["secret_files"] = _secret_files(cls, flags, environ)
    return cls(**values)


def _secret_files(cls: type, flags: argparse.Namespace, environ: Mapping[str, str]) -> dict[str, str]:
    """The path of each secret that came from a file which can be read again, by this process or by a child."""
    files = {}
    for option in options(cls):
        if not option.secret or getattr(flags, option.name) is not None:
            continue
        from_variable = None if environ.get(option.variable) else environ.get(option.variable + "_FILE")
        if given := getattr(flags, option.name + "_file") or from_variable:
            # Links are not resolved: Kubernetes updates a secret by changing one.
            path = Path(given).expanduser().absolute()
            if path.is_file() and not str(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/")):
                files[option.name] = str(path)
    return files


def _given(option: Option, flags: argparse.Namespace, environ: Mapping[str, str]) -> tuple[str, str] | None:
    """The text given for `option`, and where it was given."""
    path = getattr(flags, option.name + "_file") if option.secret else None
    if (value := getattr(flags, option.name)) is not None:
        if path is not None:
            raise StartupError(f"give {option.flag} or {option.flag}-file, not both")
        return (",".join(value) if isinstance(value, list) else str(value)), option.flag
    if path is not None:
        return read_secret_file(path, option.flag + "-file")
    if not option.positional and (text := environ.get(option.variable)):
        return text, option.variable
    if option.secret and (path := environ.get(option.variable + "_FILE")):
        return read_secret_file(path, option.variable + "_FILE")
    return None


def read_secret_file(path: str, origin: str) -> tuple[str, str]:
    """Comments are blanked, or a heading such as `#keys` would be a key."""
    try:
        text = re.sub(r"(?m)(?:^|[ \t])#.*", "", decode_text(Path(path).expanduser().read_bytes()))
    except (OSError, ValueError) as error:
        raise StartupError(f"{origin}: cannot read {path!r}: {getattr(error, 'strerror', error)}") from None
    if not text.strip():
        raise StartupError(f"{origin}: {path!r} is empty, or has only comments")
    return text, origin
