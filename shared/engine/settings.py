"""Settings of the engine, which prefill and decode workers share."""

from dataclasses import dataclass
from enum import StrEnum

from kvrelay.shared.models.quantization.formats import LoadQuantization
from kvrelay.shared.models.settings import ModelSettings
from kvrelay.shared.settings import setting, within

# Where the weights take most of a GPU, each further percent is a tenth more pool. The rest covers estimates that err.
GPU_MEMORY_FRACTION = 0.95
MAX_DRAFT_TOKENS = 7  # The most that a draft model or a head proposes for one stream in one step.


class SchedulePolicy(StrEnum):
    FCFS = "fcfs"
    LONGEST_PREFIX = "longest_prefix"
    PRIORITY = "priority"


class LoadFormat(StrEnum):
    SAFETENSORS = "safetensors"
    DUMMY = "dummy"


class Speculation(StrEnum):
    OFF = "off"
    NGRAM = "ngram"
    DRAFT = "draft"
    EAGLE3 = "eagle3"
    MTP = "mtp"


def _page_size(text: str) -> int:
    if text not in ("4", "8", "16", "32", "64", "128", "256"):
        raise ValueError("expected a power of two from 4 to 256")
    return int(text)


def _quantization(text: str) -> LoadQuantization:
    if text != LoadQuantization.FP8:
        raise ValueError("expected fp8; leave it out for a checkpoint that is quantized already, whatever its format")
    return LoadQuantization.FP8


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings:
    """The settings that the scheduler and the step loop read. They need neither a model nor a device."""

    page_size: int = setting(64, "Tokens in a KV page. All workers of a fleet need the same.", parse=_page_size)
    max_batch_tokens: int | None = setting(
        None,
        "The most tokens in a step. By default 512 on the CPU; on CUDA 8192, or 4096 for prefill.",
        parse=within(1),
    )
    max_mixed_tokens: int | None = setting(
        None,
        "The most prompt tokens in a step that running streams share, which bounds their pause. "
        "By default 256 on the CPU and 2048 on CUDA.",
        parse=within(1),
    )
    light_mixed_tokens: int | None = setting(
        None,
        "A lower --max-mixed-tokens, for when the prompts that can run have at most twice this many tokens left. "
        "0 turns that off. By default 0 on the CPU and 640 on CUDA.",
        parse=within(0),
    )
    backlog_requests: int = setting(
        16,
        "While this many requests wait for room, steps are bounded by --max-batch-tokens alone. 0 turns that off.",
        parse=within(0),
    )
    max_running_requests: int | None = setting(
        None, "The most sequences in a step. By default 64 on the CPU and 512 on CUDA.", parse=within(1, 4096)
    )
    max_waiting_requests: int = setting(4096, "The most sequences that wait; more are refused.", parse=within(1))
    schedule_policy: SchedulePolicy = setting(
        SchedulePolicy.PRIORITY,
        "A tenant's order: by arrival, by longest cached prefix with ageing, or by priority and then arrival.",
        choices=tuple(SchedulePolicy),
    )
    prefix_cache: bool = setting(True, "Reuse pages between requests. Without it, nothing is stored or handed over.")


@dataclass(frozen=True, kw_only=True)
class EngineSettings(SchedulerSettings, ModelSettings):
    """Adds how the model runs on its device. worker/sizing.py resolves the defaults that depend on the device."""

    device: str = setting("auto", "`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if one is usable.")
    dtype: str = setting(
        "auto",
        "Of weights and activations. `auto` is float32 on the CPU, and half precision on CUDA.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    kv_cache_dtype: str = setting("auto", "Of pages. `auto` is --dtype; `fp8` is e4m3.", choices=("auto", "fp8"))
    quantization: LoadQuantization | None = setting(
        None,
        "`fp8` quantizes a float checkpoint as it loads. A quantized checkpoint needs no flag.",
        parse=_quantization,
    )
    load_format: LoadFormat = setting(
        LoadFormat.SAFETENSORS, "`dummy` makes seeded random weights.", choices=tuple(LoadFormat)
    )
    kv_cache_tokens: int | None = setting(
        None, "The pool's size. By default, what --memory-fraction leaves.", parse=within(1)
    )
    memory_fraction: float | None = setting(
        None,
        "The share of the device's memory, or of the cgroup's limit, for weights, activations and the pool. "
        f"By default {GPU_MEMORY_FRACTION} on CUDA; on the CPU the pool takes at most a quarter.",
        parse=within(0.001, 1, float),
    )
    tp_size: int = setting(
        1, "Processes to shard the model over. On CUDA each takes a GPU, from --device on.", parse=within(1, 64)
    )
    expert_parallel: bool = setting(
        False, "With --tp-size, give each rank some whole experts, and not a shard of every expert."
    )
    threads: int | None = setting(
        None,
        "Compute threads on the CPU, for all ranks together. By default one a core, within a CPU quota. "
        "A worker uses half of them while other programs keep the cores busy.",
        parse=within(1),
    )
    cuda_graphs: bool = setting(True, "Run small steps as CUDA graphs.")
    deterministic: bool = setting(
        False,
        "Give a request the same tokens and logprobs, bit for bit, whatever the batch and the cache did. "
        "All workers of a fleet need the same.",
    )
    speculative: Speculation = setting(
        Speculation.OFF, "Draft tokens, and check several in one step.", choices=tuple(Speculation)
    )
    draft_model: str | None = setting(
        None,
        "What drafts, as a folder, or a hub id with an optional @revision: for --speculative draft a model with the "
        "vocabulary of --model, and for eagle3 a head that was trained for --model.",
    )
    draft_tokens: int | None = setting(
        None,
        "Always have the drafter propose this many tokens. By default their number follows acceptance and load.",
        parse=within(1, MAX_DRAFT_TOKENS),
    )
    stuck_seconds: float = setting(
        60.0, "A worker whose step takes longer than this is not ready.", parse=within(0.1, kind=float)
    )
    vllm_metrics: bool = setting(False, "Also export the `vllm:` gauges that the Kubernetes inference gateway reads.")
