"""The device's side of adapters: the slots' weights, and which of a step's tokens use which slot."""

import contextlib
import threading
import weakref
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvrelay.shared.engine.scheduling.plan import NO_ADAPTER, StepPlan
from kvrelay.shared.errors import Code, RequestError, StartupError, invalid
from kvrelay.shared.kernels import pinned_copy
from kvrelay.shared.kernels.batch import AddAdapters, integers
from kvrelay.shared.kernels.reference import decoder as reference
from kvrelay.shared.kernels.reference import lora
from kvrelay.shared.lora.files import read_adapter
from kvrelay.shared.lora.settings import DEFAULT_CUDA_RANK, DEFAULT_SLOTS, MAX_RANK, LoraSettings
from kvrelay.shared.lora.source import find_folder
from kvrelay.shared.lora.weights import Layout, Packed, Share, padded
from kvrelay.shared.models.decoder import Decoder, Shard


class DeviceSlots:
    """For the CPU, where a slot just refers to the packed weights. All but `read` is for the step loop."""

    def __init__(self, decoder: Decoder, num_slots: int, max_rank: int) -> None:
        self.num_slots, self.max_rank = num_slots, max_rank
        self.in_memory: weakref.WeakValueDictionary[str, Packed] = weakref.WeakValueDictionary()  # by id
        self._adding = threading.Lock()
        self._decoder = decoder
        self._layouts = [Layout(decoder, Shard(rank, decoder.shard.size)) for rank in range(decoder.shard.size)]
        self.layout = self._layouts[decoder.shard.rank]
        self._shares: dict[int, Share] = {}  # by slot
        self._held: dict[int, Packed] = {}  # by slot, so that `read` finds an adapter for as long as it has one
        self._segments: dict[str, tuple[int, list[int]]] = {}  # of each fused projection: first target, and widths
        for index, target in enumerate(self.layout.targets.values()):
            self._segments.setdefault(target.fused, (index, []))[1].append(target.outputs)

    def read(self, adapter_id: str, path: str) -> Packed:
        """Slow, unless somebody still holds the result of an earlier call."""
        if packed := self.in_memory.get(adapter_id):
            return packed
        files = read_adapter(find_folder(path), self._decoder.config)
        if files.id != adapter_id:
            message = f"the files in {path!r} are not those that were loaded; load the adapter again"
            raise RequestError(Code.FAILED_PRECONDITION, message, "model")
        if files.rank > self.max_rank:
            raise invalid(f"the adapter has rank {files.rank}, and the worker's --max-lora-rank is {self.max_rank}")
        device = self._decoder.device
        # Pinning sets up a CUDA context on the thread's current device, which for a new thread is the first.
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            packed = Packed([layout.pack(files) for layout in self._layouts])
        with self._adding:  # of two reads at once the first wins, since `load` must find what its sequence holds
            return self.in_memory.setdefault(adapter_id, packed)

    def load(self, slot: int, adapter_id: str, path: str) -> None:
        """Steps launched after this call find the adapter in the slot."""
        self._held[slot] = self.read(adapter_id, path)
        self.put(slot, self._held[slot].shares[self._decoder.shard.rank])

    def put(self, slot: int, share: Share) -> None:
        self._shares[slot] = share

    def clear(self, slot: int) -> None:
        self._shares.pop(slot, None)
        self._held.pop(slot, None)

    def bind(self, plan: StepPlan, outputs: np.ndarray) -> tuple[AddAdapters, AddAdapters]:
        """What adds the adapters' share to a projection of all the step's tokens, and to one of `outputs` alone."""
        slots = _token_slots(plan)
        return self._bind(slots), self._bind(slots[outputs])

    def _bind(self, slots: np.ndarray) -> AddAdapters:
        groups = [
            (torch.from_numpy(np.flatnonzero(slots == slot)), values, places.tolist())
            for slot, (values, places) in self._shares.items()
            if slot in slots
        ]
        return lambda parts, x, layer, name: lora.add_adapters(parts, x, groups, *self._locate(layer, name))

    def _locate(self, layer: int, name: str) -> tuple[int, list[int]]:
        first, widths = self._segments[name]
        return layer * len(self.layout.targets) + first, widths


class TritonSlots(DeviceSlots):
    """Slots and tiles lie at fixed addresses, so a CUDA graph serves whichever adapters a step has."""

    def __init__(self, decoder: Decoder, num_slots: int, max_rank: int, max_tokens: int) -> None:
        from kvrelay.shared.kernels.triton.lora import add_adapters  # only CUDA installations have Triton

        super().__init__(decoder, num_slots, max_rank)
        device = decoder.device
        self._values = torch.empty(num_slots, self.layout.capacity(max_rank), dtype=decoder.dtype, device=device)
        self._places = torch.zeros(num_slots, self.layout.num_places, 2, dtype=torch.int64, device=device)
        self._tiles = torch.empty(2 * self._size(max_tokens), dtype=torch.int32, device=device)
        self._add = partial(add_adapters, values=self._values, places=self._places, max_rank=padded(max_rank))

    def put(self, slot: int, share: Share) -> None:
        self._values[slot, : len(share.values)].copy_(share.values, non_blocking=True)
        self._places[slot].copy_(share.places, non_blocking=True)

    def send(self, plan: StepPlan, outputs: np.ndarray, num_tokens: int, num_outputs: int) -> None:
        """Queues the copy of a step's tiles. The two counts include a graph's padding."""
        size = self._size(num_tokens) + self._size(num_outputs)
        host = pinned_copy.host_buffer(size, self._tiles.device).fill_(NO_ADAPTER)
        slots, (tiles, output_tiles) = _token_slots(plan), self._split(host, num_tokens, num_outputs)
        lora.fill_tiles(tiles.numpy(), slots)
        if outputs.size:
            lora.fill_tiles(output_tiles.numpy(), slots[outputs])
        pinned_copy.send(host, self._tiles)

    def bind_sent(self, num_tokens: int, num_outputs: int) -> tuple[AddAdapters, AddAdapters]:
        """`bind`, for whichever step of these sizes was last sent when the kernels run."""
        tiles, output_tiles = self._split(self._tiles, num_tokens, num_outputs)
        return self._bind_tiles(tiles), self._bind_tiles(output_tiles)

    def _bind_tiles(self, tiles: Tensor) -> AddAdapters:
        return lambda parts, x, layer, name: self._add(parts, x, tiles, *self._locate(layer, name))

    def _split(self, buffer: Tensor, num_tokens: int, num_outputs: int) -> list[Tensor]:
        shapes = [lora.tiles_shape(count, self.num_slots) for count in (num_tokens, num_outputs)]
        starts = 0, self._size(num_tokens)
        return [
            buffer[at : at + rows * width].view(rows, width) for at, (rows, width) in zip(starts, shapes, strict=True)
        ]

    def _size(self, num_tokens: int) -> int:
        """In whole 16 bytes: Triton would compile a kernel again for a pointer that is not aligned."""
        rows, width = lora.tiles_shape(num_tokens, self.num_slots)
        return rows * width + -(rows * width) % 4


def make_slots(decoder: Decoder, settings: LoraSettings, max_tokens: int) -> DeviceSlots | None:
    """None if adapters are off. No step may have more than `max_tokens`, padding included."""
    is_cpu = decoder.ops is reference
    num_slots = DEFAULT_SLOTS * is_cpu if settings.max_loras is None else settings.max_loras
    if not num_slots:
        return None
    if is_cpu:
        return DeviceSlots(decoder, num_slots, settings.max_lora_rank or MAX_RANK)
    try:
        return TritonSlots(decoder, num_slots, settings.max_lora_rank or DEFAULT_CUDA_RANK, max_tokens)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"adapter slots do not fit on {decoder.device}: lower --max-loras or --max-lora-rank"
        ) from None


def _token_slots(plan: StepPlan) -> np.ndarray:
    return integers(plan.adapter_slots).repeat(integers(plan.counts))
