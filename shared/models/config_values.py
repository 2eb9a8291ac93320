"""Checked values of config.json. Each function raises KeyError or ValueError, and names the setting."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvrelay.shared.errors import StartupError

ConfigValues = Mapping[str, Any]


@contextlib.contextmanager
def settings_of(path: Path) -> Iterator[None]:
    """Turns what a missing or malformed setting raises into a StartupError that names this file."""
    try:
        yield
    except KeyError as error:
        raise StartupError(f"{path} lacks the setting {error}") from error
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise StartupError(f"{path} has a malformed setting: {error}") from error


def number(settings: ConfigValues, name: str, default: float | None = None) -> float:
    """Reads a positive number. The default also stands in for null."""
    value = settings[name] if default is None else settings.get(name)
    value = default if value is None else value
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} is {value!r}, not a positive number")
    return float(value)


def count(settings: ConfigValues, name: str, default: int | None = None) -> int:
    if not (value := number(settings, name, default)).is_integer():
        raise ValueError(f"{name} is {value!r}, not a whole number")
    return int(value)


def switch(settings: ConfigValues, name: str, default: bool = False) -> bool:
    value = settings.get(name, default)
    if value not in (None, False, True):
        raise ValueError(f"{name} is {value!r}, not true or false")
    return bool(value)
