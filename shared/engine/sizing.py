"""Fills in the settings whose defaults depend on the device, and sizes the pool."""

import dataclasses
import re

import psutil
import torch

from kvrelay.shared.engine.scheduler import Limits
from kvrelay.shared.engine.settings import EngineSettings
from kvrelay.shared.errors import StartupError
from kvrelay.shared.memory import host_memory
from kvrelay.shared.models.config import ModelConfig
from kvrelay.shared.settings import format_size

_CUDA_OVERHEAD_BYTES = 1 << 30  # the context, loaded kernels and library workspaces, which torch does not count
_CPU_POOL_TOKENS = 1 << 18  # unless the context is longer, a CPU gains nothing from more


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not (match := re.fullmatch(r"cpu|cuda(?::(\d+))?", name)):
        raise StartupError(f"--device: expected auto, cpu, cuda or cuda:N, got {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    if (index := int(match[1] or 0)) >= (count := torch.cuda.device_count()):
        raise StartupError(f"--device {name}: torch {torch.__version__} finds {count} CUDA devices")
    return torch.device("cuda", index)


def resolve_settings(settings: EngineSettings, config: ModelConfig, device: torch.device) -> EngineSettings:
    """The settings with no `auto` left."""
    cuda = device.type == "cuda"
    dtype = settings.dtype
    if dtype == "auto" and cuda:
        use_bfloat16 = config.dtype != "float16" and torch.cuda.get_device_capability(device) >= (8, 0)
        dtype = "bfloat16" if use_bfloat16 else "float16"
    elif dtype == "auto":
        dtype = "float32"
    if settings.kv_cache_dtype == "fp8" and cuda and torch.cuda.get_device_capability(device) < (8, 9):
        raise StartupError("--kv-cache-dtype fp8 needs a GPU of compute capability 8.9 or later")
    if (settings.max_model_len or 0) > config.max_position:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} exceeds the model's context of {config.max_position}"
        )
    return dataclasses.replace(
        settings,
        device=str(device),
        dtype=dtype,
        kv_cache_dtype=dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype,
        max_model_len=settings.max_model_len or config.max_position,
        prefetch_slack=(0.15 if cuda else 0.5) if settings.prefetch_slack is None else settings.prefetch_slack,
    )


def step_limits(settings: EngineSettings, device: torch.device, role: str) -> Limits:
    # A prefill worker's steps are smaller, so that its first pages travel while its later ones are computed.
    tokens, mixed, rows = (2048 if role == "prefill" else 8192, 2048, 512) if device.type == "cuda" else (512, 256, 64)
    tokens = settings.max_batch_tokens or tokens
    return Limits(tokens, settings.max_mixed_tokens or mixed, min(tokens, settings.max_running_requests or rows))


def pool_pages(settings: EngineSettings, device: torch.device, page_bytes: int, working_bytes: int) -> int:
    """How many pages to allocate, once the weights are loaded. `working_bytes` is what steps need besides."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        held = torch.cuda.memory_reserved(device) + _CUDA_OVERHEAD_BYTES
        free -= _CUDA_OVERHEAD_BYTES // 2 + working_bytes
        share = int(total * (settings.memory_fraction or 0.9)) - held - working_bytes
    else:
        memory = host_memory()
        free = memory.available_bytes - working_bytes
        share = min(memory.total_bytes // 4, free // 2)
        if settings.memory_fraction:
            share = (
                int(memory.total_bytes * settings.memory_fraction) - psutil.Process().memory_info().rss - working_bytes
            )
        share = min(share, -(-max(_CPU_POOL_TOKENS, settings.max_model_len or 0) // settings.page_size) * page_bytes)
    if settings.kv_cache_tokens:
        pages = -(-settings.kv_cache_tokens // settings.page_size)
        if pages * page_bytes > free:
            raise StartupError(
                f"--kv-cache-tokens {settings.kv_cache_tokens} needs {format_size(pages * page_bytes)}, "
                f"and {device} has {format_size(max(0, free))} to spare"
            )
        return pages
    if (pages := min(share, free) // page_bytes) < 2:
        remedy = "raise --memory-fraction" if share < free else "free some, or use a smaller model or --dtype"
        raise StartupError(f"after the weights and activations, no memory is left on {device} for KV pages: {remedy}")
    return pages
