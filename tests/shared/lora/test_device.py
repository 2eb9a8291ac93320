"""Steps that mix adapters and the base model, against peft: in torch, and with the kernels in Triton's interpreter."""

import gc
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.adapters import write_adapter
from kvrelay.shared.errors import RequestError
from kvrelay.shared.kernels.reference import lora
from kvrelay.shared.lora.device import add_slots
from kvrelay.shared.lora.files import read_adapter
from kvrelay.shared.lora.settings import LoraSettings
from kvrelay.shared.lora.source import CONFIG_FILE, WEIGHTS_FILE
from tests.support.adapters import RECIPES, Peft, adapted_stepper, check_kernels
from tests.support.models import tiny_model
from tests.support.steps import load, random_tokens, worst_error

NAMES = [*RECIPES, None]


def error_against_peft(decoder, peft, lengths, chunks):
    stepper = adapted_stepper(decoder, [peft.folders.get(name) for name in NAMES])
    sequences = random_tokens(lengths)
    references = [peft.logprobs(NAMES[row % 4], tokens) for row, tokens in enumerate(sequences)]
    assert all((references[row] - peft.logprobs(None, sequences[row])).abs().max() > 0.5 for row in range(3))
    return worst_error(stepper.ragged(sequences, chunks=chunks), references)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3"])
def test_three_adapters_and_the_base_model_in_one_batch_match_peft(family, tmp_path):
    peft = Peft(tiny_model(family), tmp_path)
    assert error_against_peft(load(tiny_model(family)), peft, [70, 9, 100, 40, 3, 33], (1, 1, 2, 7, 30)) < 2e-4


def test_steps_through_the_kernels_match_peft(interpreted, tmp_path):
    from kvrelay.shared.kernels.triton import kernels as cuda

    decoder = load(tiny_model(), kernels=cuda)
    assert error_against_peft(decoder, Peft(tiny_model(), tmp_path), [3, 2, 3, 2], (3,)) < 2e-4


@pytest.mark.parametrize(
    ("dtype", "num_tokens", "inputs", "widths", "parts_dtype"),
    [
        (torch.float16, 40, 2100, [40], torch.float32),
        (torch.float32, 70, 96, [300, 24, 24], torch.float32),
        (torch.float16, 513, 32, [16, 16], torch.float16),
    ],
    ids=str,
)
def test_kernels_match_the_reference(interpreted, dtype, num_tokens, inputs, widths, parts_dtype):
    check_kernels("cpu", dtype, num_tokens, inputs, widths, parts_dtype)


def test_tiles_hold_each_adapted_token_once_under_its_slot():
    rng = np.random.default_rng(0)
    for _ in range(200):
        num_slots, num_tokens = rng.integers(1, 20), int(2 ** rng.uniform(0, 11))
        slots = rng.integers(-rng.integers(2), num_slots, num_tokens)
        tiles = np.full(lora.tiles_shape(num_tokens, num_slots), -1)
        lora.fill_tiles(tiles, slots)
        found = sorted((token, row[0]) for row in tiles.tolist() for token in row[1:] if token >= 0)
        assert found == [(token, slot) for token, slot in enumerate(slots) if slot >= 0]


@pytest.fixture
def folder(tmp_path):
    return write_adapter(tiny_model(), tmp_path / "adapter", 4, 0)


def read(folder, **settings):
    decoder = load(tiny_model(), dtype=torch.float16)
    slots = add_slots(decoder, LoraSettings(**settings), 512)
    return slots.read(read_adapter(folder, decoder.config).id, str(folder))


def test_a_rank_above_the_workers_limit_is_refused(folder):
    with pytest.raises(RequestError, match="rank 4, and the worker's --max-lora-rank is 3"):
        read(folder, max_lora_rank=3)


def test_weights_that_overflow_the_models_dtype_are_refused(folder):
    (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 1e9}))
    with pytest.raises(RequestError, match="not finite"):
        read(folder)


def test_bfloat16_files_are_read(folder):
    before = read(folder).shards[0].values
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(folder / WEIGHTS_FILE).items()}
    save_file(tensors, folder / WEIGHTS_FILE)
    assert torch.allclose(read(folder).shards[0].values, before, rtol=0.01, atol=1e-6)


def test_two_reads_at_once_leave_one_copy_that_a_slot_finds(folder, monkeypatch):
    decoder, barrier = load(tiny_model()), threading.Barrier(2, timeout=60)
    slots, files = add_slots(decoder, LoraSettings(), 512), read_adapter(folder, decoder.config)

    def read_together(*_):
        barrier.wait()
        return files

    monkeypatch.setattr("kvrelay.shared.lora.device.read_adapter", read_together)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(slots.read, [files.id] * 2, [str(folder)] * 2)
    assert first is second is slots.in_memory[files.id]


def test_a_slot_keeps_its_weights_and_changed_files_are_refused_once_it_is_cleared(folder):
    decoder = load(tiny_model())
    slots, adapter_id = add_slots(decoder, LoraSettings(), 512), read_adapter(folder, decoder.config).id
    slots.load(0, adapter_id, str(folder))
    shutil.rmtree(folder)
    write_adapter(tiny_model(), folder, 4, seed=1)
    gc.collect()
    assert slots.read(adapter_id, str(folder)).nbytes
    slots.clear(0)
    with pytest.raises(RequestError, match="not those that were loaded"):
        slots.read(adapter_id, str(folder))
