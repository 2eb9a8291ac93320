"""Choosing a backend by its URL's scheme. Other packages add schemes through the `kvrelay.backends` entry points."""

import os
import re
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from urllib.parse import parse_qs, unquote, urlsplit

from kvrelay.services.cache_store.backends.base import Backend
from kvrelay.shared.errors import StartupError

_BUILT_IN = {
    "file": f"{__name__}.file:FileBackend",
    "redis": f"{__name__}.redis:RedisBackend",
    "rediss": f"{__name__}.redis:RedisBackend",
}


class BackendUrl:
    """A URL that may hold a password. Printing it shows no credentials and no options."""

    def __init__(self, text: str | None) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self._text = text or (cache.expanduser().absolute() / "kvrelay" / "pages").as_uri()
        try:
            self._parts = urlsplit(self._text)
            self._parts.port  # noqa: B018 - it raises on a bad port
            # A "/", "?" or "#" in a password ends the host early, and the rest would pass for public.
            is_valid = self._parts.scheme == "file" or self._text.count("@") == self._parts.netloc.count("@")
        except ValueError:
            is_valid = False
        if not is_valid or not re.match(r"[a-z][a-z0-9+.-]*://", self._text):
            raise StartupError(
                "--backend: expected a URL such as file:///var/cache/kvrelay or redis://:PASSWORD@HOST:6379,"
                " with any special characters in the password percent-encoded"
            )

    def __repr__(self) -> str:
        return f"{self._parts.scheme}://{self._parts.netloc.rpartition('@')[2]}{self._parts.path}"

    def describe(self, error: BaseException) -> str:
        """The error's text, fit for a log."""
        text = f"{type(error).__name__}: {error}".replace(self._text, repr(self))
        options = parse_qs(self._parts.query)
        secrets = [value for name, values in options.items() if "password" in name for value in values]
        for secret in filter(None, [self._parts.password, *secrets]):
            text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text[:300]

    def open(self, capacity_bytes: int) -> Backend:
        known = {point.name: point.value for point in entry_points(group="kvrelay.backends")} | _BUILT_IN
        if self._parts.scheme not in known:
            raise StartupError(f"--backend: unknown scheme {self._parts.scheme!r}; known: {', '.join(sorted(known))}")
        try:
            return resolve_name(known[self._parts.scheme])(self._text, capacity_bytes)
        except Exception as error:
            raise StartupError(f"--backend: cannot use {self}: {self.describe(error)}") from None
