import asyncio
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from benchmarks.adapters import write_adapter
from kvrelay.shared.errors import RequestError
from kvrelay.shared.lora.device import add_slots
from kvrelay.shared.lora.files import read_adapter
from kvrelay.shared.lora.library import Library
from kvrelay.shared.lora.settings import LoraSettings
from kvrelay.shared.request import Adapter, Prompt
from kvrelay.shared.runtime.inbox import Inbox
from kvrelay.v1.worker_pb2 import AdapterEntry
from tests.support.fake_workers import until
from tests.support.models import tiny_model
from tests.support.steps import load


def make_library(tmp_path, room=1, **settings):
    """With three named adapters, and a cache that has room for some."""
    decoder = load(tiny_model())
    folders = [write_adapter(tiny_model(), tmp_path / str(seed), 16, seed) for seed in range(3)]
    adapters = [Adapter(read_adapter(folder, decoder.config).id, str(folder)) for folder in folders]
    slots = add_slots(decoder, LoraSettings(**settings), 512)
    hook = SimpleNamespace(hold=lambda seq, weights: setattr(seq, "adapter_weights", weights), keep=lambda *_: None)
    loaded = SimpleNamespace(device_slots=slots, slot_allocator=hook, engine=SimpleNamespace(inbox=Inbox()))
    library = Library(lambda: loaded, room * 4 * slots.layout.capacity(16) if slots else 0, CollectorRegistry())
    library.merge([AdapterEntry(version=1, name=adapter.path, id=adapter.id) for adapter in adapters])
    return library, adapters


def sequence(adapter):
    return SimpleNamespace(request=SimpleNamespace(prompt=Prompt([1], adapter=adapter)))


async def test_the_most_recently_used_adapters_need_no_second_read(tmp_path):
    library, adapters = make_library(tmp_path, room=2)
    for index in (0, 1, 0, 2):
        await library.attach(sequence(adapters[index]))
    await until(lambda: len(library.device_slots().in_memory) == 2)  # the thread that read it lets go a moment later
    assert [library.attach_at_once(sequence(adapter)) for adapter in adapters] == [True, False, True]


async def test_sequences_share_a_read_that_outlasts_the_first_of_them(tmp_path):
    library, adapters = make_library(tmp_path, room=0)
    seqs = [sequence(adapters[0]) for _ in range(3)]
    cancelled, *others = [asyncio.create_task(library.attach(seq)) for seq in seqs]
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.gather(*others)
    assert seqs[1].adapter_weights is seqs[2].adapter_weights


async def test_a_worker_without_slots_serves_the_base_model_and_names_the_flag(tmp_path):
    library, adapters = make_library(tmp_path, max_loras=0)
    assert library.attach_at_once(sequence(None))
    with pytest.raises(RequestError, match="start it with --max-loras"):
        await library.attach(sequence(adapters[0]))
