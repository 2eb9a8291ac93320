"""An LLM inference server whose KV cache outlives its workers."""

import importlib

TYPE_CHECKING = False  # Type checkers take this name to be true, and `typing` need not be imported.
if TYPE_CHECKING:
    from kvrelay.client.aio import AsyncClient
    from kvrelay.client.records import Completion
    from kvrelay.client.sync import Client
    from kvrelay.shared.errors import Code, RequestError

__version__ = "0.2.0"
__all__ = ["AsyncClient", "Client", "Code", "Completion", "RequestError"]

_MODULES = {
    "AsyncClient": "client.aio",
    "Client": "client.sync",
    "Code": "shared.errors",
    "Completion": "client.records",
    "RequestError": "shared.errors",
}


def __getattr__(name: str) -> object:
    """Imports on first use: every command and service imports this package, and few of them need the client."""
    if name not in _MODULES:
        raise AttributeError(f"module 'kvrelay' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kvrelay.{_MODULES[name]}"), name)
