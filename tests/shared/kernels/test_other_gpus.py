"""Attention compiled for several GPUs, to see that it fits their shared memory. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.batch import AttentionArgs, LatentArgs, LayerKv
from kvrelay.shared.kernels.tiles import TILE_FIELDS, Tiles

pytest.importorskip("triton")

SHARED_BYTES = {75: 64 << 10, 89: 99 << 10, 90: 227 << 10}  # by compute capability: a T4, an L4 or RTX 4090, an H100
F32, F16 = torch.float32, torch.float16
LATENT = 576
# The largest heads that each card serves. An fp8 pool takes less.
HEADS = {
    75: [(F32, 256), (F16, 256), (F32, 512)],
    89: [(F32, 256), (F16, 256), (F16, 512), (F16, LATENT)],
    90: [(F16, 256), (F16, 512), (F16, LATENT)],
}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_attention_fits_in_shared_memory(capability, tmp_path):
    """In a process of its own, since this one has Triton's interpreter."""
    command = [sys.executable, "-m", "tests.shared.kernels.test_other_gpus", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3], env=environment)
    assert result.returncode == 0, result.stderr
    needed = json.loads(result.stdout)
    assert len(needed) == 2 * len(HEADS[capability])
    assert 0 < max(needed.values()) <= SHARED_BYTES[capability], needed


@pytest.mark.parametrize(("pool_gib", "uses_tma"), [(127, True), (129, False)])
def test_a_pool_of_more_vectors_than_32_bits_count_is_not_read_by_tma(pool_gib, uses_tma):
    from kvrelay.shared.kernels.triton.attention import tile_shapes

    slabs = torch.empty(pool_gib << 10, 8, 16, 2, 64, 64, dtype=torch.float8_e4m3fn, device="meta")
    _, span = tile_shapes(4, torch.bfloat16, LayerKv(slabs, None, 0))
    assert span.tma == uses_tma


def test_a_card_too_small_for_latent_attention_is_refused(monkeypatch):
    from kvrelay.shared.kernels.triton import latent

    traits = SimpleNamespace(num_sms=40, hopper=False, shared_bytes=SHARED_BYTES[75])
    monkeypatch.setattr(latent, "gpu_traits", lambda _: traits)
    with pytest.raises(StartupError, match="needs 72 KiB of shared memory, and this GPU has 64"):
        latent.tile_shapes(20, F16, LayerKv(torch.empty(1, 1, 1, 1, 64, LATENT, dtype=F16), None, 0))


def shared_bytes_by_kernel(capability):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend

    from kvrelay.shared.kernels.triton import attention, latent
    from kvrelay.shared.kernels.triton.launch import GpuTraits

    target, compiled, needed = GPUTarget("cuda", capability, 32), [], {}
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))
    traits = GpuTraits(num_sms=40, hopper=capability == 90, chains=False, shared_bytes=SHARED_BYTES[capability])

    def compile_kernel(kernel, grid, *args, **meta):
        compiled.append(kernel.run(*args, grid=grid, warmup=True, CHAINED=False, **meta))

    with (
        mock.patch.multiple(attention, gpu_traits=lambda _: traits, launch=compile_kernel),
        mock.patch.multiple(latent, gpu_traits=lambda _: traits, launch=compile_kernel),
        # Shared memory is laid out before the slow stages.
        mock.patch.multiple(CUDABackend, make_ptx=name_only, make_cubin=lambda *_: b""),
    ):
        for dtype, head_dim in HEADS[capability]:
            if head_dim == LATENT:
                module, attend, heads, group, planes = latent, latent.attend_absorbed, 20, 20, (1, 2, 1)
                sizes = {"up": torch.empty(20, 0, 512), "key_dim": 0, "interleaved": True}
                args = LatentArgs(scale=1.0, query_norm=None, latent_norm=None, norm_eps=0.0, **sizes)
            else:
                module, attend, heads, group, planes = attention, attention.attend, 8, 4, (2, 2, 2)
                args = AttentionArgs(scale=1.0)
            kv = LayerKv(torch.empty(2, *planes, 64, head_dim, dtype=dtype), torch.empty(1, 4, dtype=torch.int32), 1)
            for index, shape in enumerate(module.tile_shapes(group, dtype, kv)):
                tiles = Tiles(shape, torch.empty(1, TILE_FIELDS, dtype=torch.int32), 0)
                attend(torch.empty(1, heads, head_dim, dtype=dtype), [tiles], args, kv)
                needed[f"{dtype} {head_dim} {index}"] = compiled.pop().metadata.shared
    return needed


def name_only(backend, source, metadata, *_):
    metadata["name"] = "attend"
    return ""


if __name__ == "__main__":
    print(json.dumps(shared_bytes_by_kernel(int(sys.argv[1]))))
