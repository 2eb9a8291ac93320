"""Checked values of config.json. Each function raises KeyError or ValueError, and names the setting."""

import math
from collections.abc import Mapping
from typing import Any

Settings = Mapping[str, Any]


def number(settings: Settings, name: str, default: float | None = None) -> float:
    """Reads a positive number. The default also stands in for null."""
    value = settings[name] if default is None else settings.get(name)
    value = default if value is None else value
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{name} is {value!r}, not a positive number")
    return float(value)


def count(settings: Settings, name: str, default: int | None = None) -> int:
    if not (value := number(settings, name, default)).is_integer():
        raise ValueError(f"{name} is {value!r}, not a whole number")
    return int(value)


def switch(settings: Settings, name: str, default: bool = False) -> bool:
    value = settings.get(name, default)
    if value not in (None, False, True):
        raise ValueError(f"{name} is {value!r}, not true or false")
    return bool(value)
