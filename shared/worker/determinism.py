"""What `--deterministic` asks of a worker: what it refuses, which settings it fixes, and how it enters the keys."""

import dataclasses
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from kvrelay import __version__
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.layers.attention_variants import WideNormAttentionConfig
from kvrelay.shared.models.layers.delta_net import DeltaNetConfig
from kvrelay.shared.models.layers.latent_attention import LatentAttentionConfig
from kvrelay.shared.models.long_tail.config import LongTailConfig
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.worker.settings import WorkerSettings

log = Logger(__name__)

_UNCOVERED_MIXERS = {
    DeltaNetConfig: "hybrid models, which have recurrent layers",
    LatentAttentionConfig: "latent attention (MLA)",
    WideNormAttentionConfig: "attention that norms Q and K over all heads",
}


def resolve_settings(settings: WorkerSettings, config: ModelConfig, device: torch.device) -> WorkerSettings:
    """Takes settings that have no `auto` left. Raises StartupError for what the mode does not cover."""
    if obstacles := _model_obstacles(config) + _settings_obstacles(settings, device):
        raise StartupError(f"--deterministic does not cover {', nor '.join(obstacles)}")
    log.info("deterministic among workers of this kind", kind=worker_kind(device))
    # The CPU's libraries divide their sums among the threads that they have.
    return dataclasses.replace(settings, max_loras=0, threads=1)


def _model_obstacles(config: ModelConfig) -> list[str]:
    if isinstance(config, LongTailConfig):
        return [f"models that transformers runs, such as {config.model_type}"]
    obstacles = [
        name
        for kind, name in _UNCOVERED_MIXERS.items()
        if any(isinstance(layer.mixer, kind) for layer in config.layers)
    ]
    if config.quantization.formats:
        obstacles.append("quantized weights")
    return obstacles


def _settings_obstacles(settings: WorkerSettings, device: torch.device) -> list[str]:
    obstacles = []
    if settings.tp_size > 1:
        obstacles.append("several ranks (--tp-size)")
    if settings.max_loras:
        obstacles.append("LoRA adapters (--lora, --max-loras)")
    if device.type == "cuda" and settings.dtype == "float32":
        obstacles.append("--dtype float32 on CUDA")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        obstacles.append("GPUs before Ampere")
    return obstacles


def worker_kind(device: torch.device) -> str:
    """All that decides the bits besides the model and the dtypes. It enters the page keys."""
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, Triton {metadata.version('triton')}"
    else:
        hardware = f"{_processor_name()}, {torch.backends.cpu.get_cpu_capability()}"
    return f"{hardware}, torch {torch.__version__}, kvrelay {__version__}"


def _processor_name() -> str:
    """Libraries choose their kernels by the processor's maker and model, and not by its instructions alone."""
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"^(?:model name|CPU part)\s*: (.+)", cpuinfo.read_text(), re.M) if cpuinfo.exists() else None
    return named[1] if named else platform.machine()
