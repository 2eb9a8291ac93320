# mypy: allow-untyped-defs
"""How the decoder's Triton kernels are compiled and launched.

On Hopper and later they are chained (programmatic dependent launch): a kernel may start while those before it still
run. Until it calls `await_inputs` it may read only weights and the step's plan, and may write nothing. Every program
must wait, even one with no work, since the next kernel relies on this one's end to mean that all earlier ones ended.
"""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_compile_only = ContextVar("compile_only", default=False)


class GpuTraits(NamedTuple):
    num_sms: int
    hopper: bool  # It is Hopper or a data-centre successor, and so has the tensor memory accelerator (TMA).
    chains: bool  # It has programmatic dependent launch.
    shared_bytes: int  # The most shared memory that one program can have.


@functools.cache
def gpu_traits(device: torch.device) -> GpuTraits:
    if device.type != "cuda":  # Triton's interpreter takes an H100's paths, but cannot run its assembly.
        return GpuTraits(num_sms=16, hopper=True, chains=False, shared_bytes=227 << 10)
    properties = torch.cuda.get_device_properties(device)
    return GpuTraits(
        num_sms=properties.multi_processor_count,
        hopper=properties.major in (9, 10),
        chains=properties.major >= 9,
        shared_bytes=properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )


def launch(
    kernel: Any, grid: tuple[int, ...], out: torch.Tensor, *args: Any, chained: bool = True, **meta: Any
) -> None:
    chained = chained and gpu_traits(out.device).chains
    kernel.run(out, *args, grid=grid, warmup=_compile_only.get(), CHAINED=chained, launch_pdl=chained, **meta)


def is_compiling() -> bool:
    """Whether this is inside `compile_only`."""
    return _compile_only.get()


@contextmanager
def compile_only() -> Iterator[None]:
    """Inside, kernels do not run. Those not yet compiled are compiled side by side, and are ready on leaving."""
    token = _compile_only.set(True)
    try:
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        _compile_only.reset(token)


@triton.jit
def await_inputs(CHAINED: tl.constexpr, BRIEF: tl.constexpr = True):
    """Waits for all earlier kernels. A brief kernel lets its successor start first, to prefetch across both waits."""
    if CHAINED:
        if BRIEF:
            gdc_launch_dependents()
        gdc_wait()
        if not BRIEF:
            gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Starts to bring the 128-byte lines at these addresses into the L2 cache."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit
def prefetch_runs(pointers, num_bytes):
    """Starts to bring so many bytes at each address into the L2 cache. All are multiples of 16."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;} // $0",
        "=r,l,r", [pointers, num_bytes], dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def release_near_end(inputs_left):
    """Lets the next kernels start. Any earlier, their prefetches would only take bandwidth from this one."""
    is_time = inputs_left <= 256
    tl.inline_asm_elementwise(
        "{.reg .pred p; setp.ne.s32 p, $1, 0; @p griddepcontrol.launch_dependents;} // $0",
        "=r,r", [is_time.to(tl.int32)], dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
