"""The front door's keys: their settings, whose each one is, and reading them again when their files change."""

import asyncio
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256

from kvrelay.services.tokenizer.tenants import DEFAULT_TENANT, TENANT_NAME
from kvrelay.shared.errors import StartupError
from kvrelay.shared.rpc.settings import ServerSettings, token
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.settings import options, read_secret_file, setting

log = Logger(__name__)

_KEY_SETTINGS = ("api_key", "tenant_key", "admin_key")
_POLL_SECONDS = 1.0


def _tenant_key(text: str) -> str:
    name, _, key = text.partition("=")
    if not (TENANT_NAME.fullmatch(name) and key):
        raise ValueError("expected NAME=KEY, with a name of up to 64 letters, digits, `_`, `.` and `-`")
    token(key)
    return text


@dataclass(frozen=True, kw_only=True)
class AuthSettings(ServerSettings):
    api_key: tuple[str, ...] = setting(
        (),
        "Keys of the default tenant. With no keys at all, anybody may generate.",
        parse=token,
        metavar="KEY[,…]",
        secret=True,
    )
    tenant_key: tuple[str, ...] = setting(
        (),
        "Keys of named tenants, each with a cache of its own. A name may have several keys.",
        parse=_tenant_key,
        metavar="NAME=KEY[,…]",
        secret=True,
    )
    admin_key: str | None = setting(
        None,
        "The key for admin calls. Without it they are served only while --host is a loopback address.",
        parse=token,
        metavar="KEY",
        secret=True,
    )
    # This is no flag. `read_settings` gives it the path of each secret that came from a file, by the setting's name.
    secret_files: Mapping[str, str] = field(default_factory=dict, compare=False)

    def exposure(self) -> str | None:
        if self.is_loopback or self.tls_client_auth or self.api_key or self.tenant_key:
            return None
        return "anybody who can reach this server can generate; give it an --api-key"


def key_digest(key: str) -> bytes:
    """Keys are held and compared as digests, so the time that a comparison takes says nothing about them."""
    return sha256(key.encode(errors="surrogatepass")).digest()


@dataclass(frozen=True)
class Keys:
    """The keys at one moment, as digests."""

    tenants: Mapping[bytes, str]  # This is empty if anybody may generate.
    admin: bytes | None

    @classmethod
    def of(cls, settings: AuthSettings) -> "Keys":
        named = [entry.split("=", 1) for entry in settings.tenant_key]
        tenants: dict[bytes, str] = {}
        for name, key in [*named, *([DEFAULT_TENANT, key] for key in settings.api_key)]:
            if tenants.setdefault(key_digest(key), name) != name:
                raise StartupError("--api-key and --tenant-key give one key to two tenants")
        admin = key_digest(settings.admin_key) if settings.admin_key else None
        if admin and tenants and tenants.setdefault(admin, DEFAULT_TENANT) != DEFAULT_TENANT:
            raise StartupError("--admin-key is also a tenant's key; give it one of its own")
        return cls(tenants, admin)


class KeyRing:
    """Holds the keys in force, and follows the files that they came from. Only the event loop may use it.

    A file that is missing, empty or malformed changes nothing, so no slip in one can open the door or lock it.
    """

    def __init__(self, settings: AuthSettings) -> None:
        self.keys = Keys.of(settings)
        self.problem = ""  # This says why the files are not the keys in force, if they are not.
        self._settings = settings
        self._paths = {name: path for name, path in settings.secret_files.items() if name in _KEY_SETTINGS}
        self._last_read = self.keys

    async def follow(self) -> None:
        while self._paths:
            await asyncio.sleep(_POLL_SECONDS)
            await self.poll()

    async def poll(self) -> None:
        """New keys take effect when two polls in a row read them, since a file may be read while half written."""
        try:
            keys = await asyncio.to_thread(self._read)
        except StartupError as error:
            if str(error) != self.problem:
                log.warning("a key file cannot be used, so the keys stay as they were", reason=str(error))
            self.problem, self._last_read = str(error), self.keys
            return
        if keys == self._last_read and (keys != self.keys or self.problem):
            self.keys, self.problem = keys, ""
            log.info("the key files were read again", keys=len(keys.tenants))
        self._last_read = keys

    def _read(self) -> Keys:
        values = {}
        for option in options(AuthSettings):
            if path := self._paths.get(option.name):
                values[option.name] = option.read(*read_secret_file(path, f"{option.flag}-file"))
        return Keys.of(dataclasses.replace(self._settings, **values))
