"""Which adapter each name stands for. Every front door and worker has a copy, and merging copies makes them equal.

For each name the entry with the highest version wins, in whatever order copies meet, so no copy is the master.
"""

import dataclasses
import time
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256

from kvrelay.v1 import worker_pb2

MAX_ADAPTERS = 1024
# This many unloaded names are remembered, so that a copy which missed the unloading cannot bring a name back.
_MAX_UNLOADED = 4096


@dataclass(frozen=True, order=True)
class Entry:
    """Entries compare by version; the other fields only break ties."""

    version: int = 0
    name: str = ""
    id: str = ""  # It is empty once the adapter is unloaded.
    path: str = ""
    pinned: bool = False
    flag: str = ""  # A `--lora` flag last set the name to this. The same flag at a later start changes nothing.


class Registry:
    """Owns one process's copy of the entries. Only the event loop changes it, and any thread may look a name up."""

    def __init__(self) -> None:
        self.digest = b""  # Equal copies have equal digests.
        self._entries: dict[str, Entry] = {}  # It is replaced as a whole, since other threads read it.

    def get(self, name: str) -> Entry:
        return self._entries.get(name) or Entry(name=name)

    def loaded(self) -> list[Entry]:
        """The entries that stand for an adapter, oldest first."""
        return [entry for entry in self._entries.values() if entry.id]

    def write(self, entry: Entry) -> None:
        """Gives the entry a version above all that this copy knows, even if another machine's clock is ahead."""
        latest = max((known.version for known in self._entries.values()), default=0)
        self.merge([dataclasses.replace(entry, version=max(time.time_ns(), latest + 1))])

    def merge(self, entries: Iterable[Entry]) -> None:
        merged = dict(self._entries)
        for entry in entries:
            merged[entry.name] = max(entry, merged.get(entry.name, entry))
        ordered = sorted(merged.values())
        unloaded = [entry.name for entry in ordered if not entry.id]
        forgotten = set(unloaded[:-_MAX_UNLOADED])
        self._entries = {entry.name: entry for entry in ordered if entry.name not in forgotten}
        versions = " ".join(f"{entry.version}:{entry.id}" for entry in self._entries.values())
        self.digest = sha256(versions.encode()).digest() if versions else b""

    def to_wire(self) -> list[worker_pb2.AdapterEntry]:
        return [worker_pb2.AdapterEntry(**vars(entry)) for entry in self._entries.values()]

    def merge_wire(self, messages: Iterable[worker_pb2.AdapterEntry]) -> None:
        self.merge(
            Entry(version=each.version, name=each.name, id=each.id, path=each.path, pinned=each.pinned, flag=each.flag)
            for each in messages
        )
