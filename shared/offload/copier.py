"""Copies whole pages between a worker's pool and host buffers, and sums them on the device."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from kvrelay.shared.cache.page_format import PageFormat
from kvrelay.shared.kernels.reference import checksum
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.settings import format_size

log = Logger(__name__)

_REGISTER_PORTABLE = 1
_FIRST_PAGES = 8


class PageCopier:
    """Its methods block the calling thread, never the step loop: on CUDA each direction has a stream of its own."""

    def __init__(self, kv: torch.Tensor, page_format: PageFormat, first_head: int = 0) -> None:
        """`kv` is the pool, [pages, heads, ...]. Its heads are those from `first_head` on of a stored page."""
        num_pages, num_heads = kv.shape[:2]
        self._device = kv.device
        self._bytes = kv.view(num_pages, -1).view(torch.uint8)
        self._words = self._bytes.view(torch.int32).view(num_pages, num_heads, -1)
        self._offset = page_format.head_offset(first_head)
        self._weights = checksum.position_weights(self._words.shape[2]).to(kv.device)
        self._masks = checksum.NON_FINITE_MASKS[kv.dtype]
        self._page_sums = checksum.page_sums
        self._out_stream = self._in_stream = None
        if kv.is_cuda:
            from kvrelay.shared.kernels.triton import checksum as triton_checksum

            self._page_sums = triton_checksum.page_sums
            # High priority, or the small checksum kernel would wait for a whole prefill step.
            self._out_stream, self._in_stream = (torch.cuda.Stream(kv.device, priority=-1) for _ in range(2))
            self._page_sums(self._words, torch.tensor([0], device=kv.device), self._weights, self._masks).cpu()

    def save(self, pages: Sequence[int], buffers: Sequence[memoryview], slots: object = None) -> list[list[int] | None]:
        """Fills each buffer but for its header. Returns each page's sums, or None where a value is not finite."""
        with _on(self._out_stream):
            indices = self._indices(pages)
            for on_device, on_host in self._groups(pages, buffers):
                _copy(on_host, on_device)
            sums = self._page_sums(self._words, indices, self._weights, self._masks)
            return [None if row[-1] else row[:-1] for row in self._when_done(sums)]

    def load(self, pages: Sequence[int], buffers: Sequence[memoryview], slots: object = None) -> list[list[int]]:
        """Returns the sums of what arrived in the pool, so that a buffer that changed meanwhile cannot pass."""
        with _on(self._in_stream):
            indices = self._indices(pages)
            for on_device, on_host in self._groups(pages, buffers):
                _copy(on_device, on_host)
            sums = self._page_sums(self._words, indices, self._weights, self._masks)
            return [row[:-1] for row in self._when_done(sums)]

    def pin(self, arena: memoryview) -> Callable[[], None]:
        """Lets the GPU's copy engines reach the arena directly, and returns the undo."""
        if self._device.type != "cuda":
            return lambda: None
        began = time.monotonic()
        pointer = ctypes.addressof(ctypes.c_char.from_buffer(arena))
        runtime = torch.cuda.cudart()
        with torch.cuda.device(self._device):
            if error := int(runtime.cudaHostRegister(pointer, arena.nbytes, _REGISTER_PORTABLE)):
                with contextlib.suppress(RuntimeError):  # the runtime would blame this thread's next launch
                    torch.zeros(1, device=self._device)
                log.warning("cannot pin the arena, so copies will be slow", cuda_error=error)
                return lambda: None
        log.info("arena pinned", size=format_size(arena.nbytes), seconds=time.monotonic() - began)

        def unpin() -> None:
            with torch.cuda.device(self._device):
                runtime.cudaHostUnregister(pointer)

        return unpin

    def _groups(
        self, pages: Sequence[int], buffers: Sequence[memoryview]
    ) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """A few pages first, so that they travel while the rest are being wrapped."""
        for part in (slice(_FIRST_PAGES), slice(_FIRST_PAGES, None)):
            yield [self._bytes[page] for page in pages[part]], [self._payload(buffer) for buffer in buffers[part]]

    def _indices(self, pages: Sequence[int]) -> torch.Tensor:
        return torch.tensor(pages, pin_memory=self._device.type == "cuda").to(self._device, non_blocking=True)

    def _payload(self, buffer: memoryview) -> torch.Tensor:
        return torch.frombuffer(buffer, dtype=torch.uint8, count=self._bytes.shape[1], offset=self._offset)

    def _when_done(self, sums: torch.Tensor) -> list[list[int]]:
        if sums.is_cuda:
            # A blocking copy to pageable memory would hold the driver's lock while it waits, and stall the step loop.
            sums = sums.to("cpu", non_blocking=True)
            torch.cuda.current_stream(self._device).record_event().synchronize()
        return sums.tolist()


def _on(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager:
    if stream is None:
        return contextlib.nullcontext()
    torch.cuda.set_device(stream.device)  # or leaving the block would go back to GPU 0, and make a context there
    return torch.cuda.stream(stream)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets and (targets[0].is_cuda or sources[0].is_cuda):
        torch._foreach_copy_(targets, sources, non_blocking=True)  # one call, so one wait for the GIL
        return
    for target, source in zip(targets, sources, strict=True):
        target.numpy()[:] = source.numpy()  # torch would start a team of compute threads for this thread
