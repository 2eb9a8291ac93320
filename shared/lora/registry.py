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
_MAX_UNLOADED = 4096  # remembered, so that a copy which missed the unloading cannot bring the name back


@dataclass(frozen=True, order=True)
class Entry:
    """Entries compare by version; the other fields only break ties."""

    version: int = 0
    name: str = ""
    id: str = ""  # empty once it is unloaded
    path: str = ""
    pinned: bool = False
    flag: str = ""  # what a `--lora` flag last set the name to; the same flag at a later start changes nothing


class Registry:
    def __init__(self) -> None:
        self.digest = b""  # equal for equal copies
        self._entries: dict[str, Entry] = {}  # replaced as a whole, since other threads look names up

    def get(self, name: str) -> Entry:
        return self._entries.get(name) or Entry(name=name)

    def loaded(self) -> list[Entry]:
        """Oldest first."""
        return [entry for entry in self._entries.values() if entry.id]

    def write(self, entry: Entry) -> None:
        """Its version is above all that this copy knows, even if another machine's clock is ahead."""
        latest = max((known.version for known in self._entries.values()), default=0)
        self.merge([dataclasses.replace(entry, version=max(time.time_ns(), latest + 1))])

    def merge(self, entries: Iterable[Entry]) -> None:
        merged = dict(self._entries)
        for entry in entries:
            merged[entry.name] = max(entry, merged.get(entry.name, entry))
        ordered = sorted(merged.values())
        forgotten = {entry.name for entry in [entry for entry in ordered if not entry.id][:-_MAX_UNLOADED]}
        self._entries = {entry.name: entry for entry in ordered if entry.name not in forgotten}
        versions = " ".join(f"{entry.version}:{entry.id}" for entry in self._entries.values())
        self.digest = sha256(versions.encode()).digest() if versions else b""

    def to_wire(self) -> list[worker_pb2.AdapterEntry]:
        return [worker_pb2.AdapterEntry(**vars(entry)) for entry in self._entries.values()]

    def merge_wire(self, messages: Iterable[worker_pb2.AdapterEntry]) -> None:
        self.merge(Entry(each.version, each.name, each.id, each.path, each.pinned, each.flag) for each in messages)
