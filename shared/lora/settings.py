"""How much room a worker has for adapters."""

from dataclasses import dataclass

from kvrelay.shared.settings import setting, size, within

MAX_RANK = 512
NO_SLOT = -1
DEFAULT_SLOTS = 8
DEFAULT_CUDA_RANK = 64


@dataclass(frozen=True, kw_only=True)
class LoraSettings:
    """A worker's settings for adapters. `add_slots` resolves the defaults that depend on the device."""

    max_loras: int | None = setting(
        None,
        f"Device slots for LoRA adapters, and so the most adapters in one step. By default {DEFAULT_SLOTS} on the CPU; "
        "on CUDA 0, which turns adapters off.",
        parse=within(0, 256),
    )
    max_lora_rank: int | None = setting(
        None,
        f"The highest rank of an adapter. By default {MAX_RANK} on the CPU; on CUDA, where every slot reserves memory "
        f"for it, {DEFAULT_CUDA_RANK}.",
        parse=within(1, MAX_RANK),
    )
    adapter_cache_bytes: int = setting(
        2 << 30,
        "Host memory for adapters that have no slot and no request, so they need not be read again.",
        parse=size,
    )

    def num_adapter_slots(self, *, on_cuda: bool) -> int:
        if self.max_loras is None:
            return 0 if on_cuda else DEFAULT_SLOTS
        return self.max_loras
