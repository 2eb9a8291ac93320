"""Adds today's public names to tests/public_surface.txt, from which none may go: `make surface`."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.descriptor import Descriptor

import kvrelay
from kvrelay.cli import COMMANDS
from kvrelay.client.records import Options
from kvrelay.shared.settings import options
from kvrelay.v1 import adapters_pb2, admin_pb2, cache_store_pb2, inference_pb2

RECORD = Path(__file__).parents[1] / "tests" / "public_surface.txt"

# A public name, as (the command, class or message that has it, the name itself).
Name = tuple[str, str]


def _flags() -> Iterator[Name]:
    for name, command in COMMANDS.items():
        yield from ((f"kvrelay {name}", option.flag) for option in options(command.settings))


def _python() -> Iterator[Name]:
    yield from (("options", name) for name in Options.__annotations__)
    for name in kvrelay.__all__:
        cls = getattr(kvrelay, name)
        members = {*vars(cls), *getattr(cls, "__members__", ())}
        if dataclasses.is_dataclass(cls):
            members |= {field.name for field in dataclasses.fields(cls)}
        yield "kvrelay", name
        yield from ((f"kvrelay.{name}", member) for member in members if not member.startswith("_"))
        if name.endswith("Client"):
            yield from ((f"kvrelay.{name}()", parameter) for parameter in inspect.signature(cls).parameters)


def _fields(message: Descriptor, seen: set[Descriptor]) -> Iterator[Name]:
    if message in seen or not message.full_name.startswith("kvrelay."):
        return
    seen.add(message)
    for field in message.fields:
        yield message.full_name, f"{field.name}={field.number}"
        if enum := field.enum_type:
            yield from ((enum.full_name, f"{value.name}={value.number}") for value in enum.values)
        if field.message_type:
            yield from _fields(field.message_type, seen)


def _rpcs() -> Iterator[Name]:
    seen: set[Descriptor] = set()
    for module in (inference_pb2, admin_pb2, adapters_pb2, cache_store_pb2):
        for service in module.DESCRIPTOR.services_by_name.values():
            for method in service.methods:
                if module is not cache_store_pb2 or method.name.startswith("Batch"):
                    yield service.full_name, method.name
                    yield from _fields(method.input_type, seen)
                    yield from _fields(method.output_type, seen)


def current() -> set[Name]:
    return {*_flags(), *_python(), *_rpcs()}


def recorded() -> set[Name]:
    rows = (line.split(": ") for line in RECORD.read_text().splitlines())
    return {(owner, name) for owner, names in rows for name in names.split()}


if __name__ == "__main__":
    by_owner = itertools.groupby(sorted(recorded() | current()), key=lambda pair: pair[0])
    RECORD.write_text("".join(f"{owner}: {' '.join(name for _, name in pairs)}\n" for owner, pairs in by_owner))
