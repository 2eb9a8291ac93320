"""Starts a worker whose model is an encoder. It has no KV pool, no store and no scheduler."""

import dataclasses
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from prometheus_client import CollectorRegistry

from kvrelay.shared.cache.keys import digest_fields
from kvrelay.shared.cache.page_changes import PageChanges
from kvrelay.shared.encoders.batching import BatchLimits, Input
from kvrelay.shared.encoders.description import Description, Task, describe
from kvrelay.shared.encoders.engine import EncoderEngine
from kvrelay.shared.encoders.head import head_digest, load_head
from kvrelay.shared.encoders.lanes import Lane
from kvrelay.shared.encoders.memory import CUDA_BATCH_TOKENS
from kvrelay.shared.encoders.model import Encoder
from kvrelay.shared.engine.execution.threads import ThreadShare
from kvrelay.shared.engine.settings import LoadFormat
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.encoder_types import ENCODER_DECODERS
from kvrelay.shared.models.files import read_json
from kvrelay.shared.models.kind import ModelKind, read_kind
from kvrelay.shared.models.source import resolve_model
from kvrelay.shared.models.weights.digest import WeightsWatch
from kvrelay.shared.runtime.cores import usable_cores
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.memory import keep_freed_blocks
from kvrelay.shared.worker import determinism
from kvrelay.shared.worker.settings import WorkerSettings
from kvrelay.v1 import worker_pb2 as pb

log = Logger(__name__)

# A CPU gains little from larger batches, whose activations outgrow its caches. On a GPU, launching the kernels of one
# batch takes as long as thousands of tokens do.
_CPU_LIMITS = BatchLimits(max_tokens=1024, overhead_tokens=32)
_CUDA_LIMITS = BatchLimits(max_tokens=CUDA_BATCH_TOKENS, overhead_tokens=4096)
_CPU_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class LoadedEncoder:
    """A ready encoder and the facts about it, which its thread hands to the event loop."""

    engine: EncoderEngine
    settings: WorkerSettings  # They have no `auto` left.
    description: Description
    kind: ModelKind
    model_digest: bytes
    max_sequence_tokens: int
    page_changes: PageChanges = field(default_factory=PageChanges)  # There are never any.

    def info(self, instance_id: str, role: str) -> pb.WorkerInfo:
        return pb.WorkerInfo(
            instance_id=instance_id,
            role=role,
            model_digest=self.model_digest,
            weights_digest=self.model_digest,
            weights_location=self.settings.model,
            dtype=self.settings.dtype,
            kv_cache_dtype=self.settings.dtype,
            page_size=self.settings.page_size,
            deterministic=self.settings.deterministic,
            architecture=self.kind.architecture,
            tokenizer_digest=self.kind.tokenizer_digest,
            max_sequence_tokens=self.max_sequence_tokens,
            device=self.settings.device,
        )

    def report(self, load: pb.WorkerLoad) -> None:
        load.num_waiting, load.num_running = len(self.engine.queue), self.engine.num_running
        load.backlog_tokens = self.engine.queue.num_tokens
        load.store_address = ""


def load_encoder(settings: WorkerSettings, described: Path, registry: CollectorRegistry) -> LoadedEncoder:
    """Call it on the thread that will run the batches, with the device chosen. `described` has the JSON files."""
    # Only an encoder's worker pays for importing transformers.
    from kvrelay.shared.encoders.loading import copy_sharing_weights, load_module

    began, device = time.monotonic(), torch.device(settings.device)
    description = describe(described)
    settings = _resolve_settings(settings, described, description, device)
    assert settings.max_model_len and settings.threads
    is_dummy = settings.load_format == LoadFormat.DUMMY
    folder = resolve_model(settings.model, settings.revision, weights=not is_dummy)
    torch.set_num_threads(settings.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each shape, and most batches have a new one.
    else:
        keep_freed_blocks()

    watch = None if is_dummy else WeightsWatch(folder)
    head = load_head(folder, description, is_dummy=is_dummy)
    limits = _batch_limits(settings, device)
    try:
        module = load_module(folder, description, device, getattr(torch, settings.dtype), is_dummy=is_dummy)
        encoder = Encoder(description, module, head)
        _warm_up(encoder, limits, settings.max_model_len)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"{device} has too little free memory for the encoder; lower --max-batch-tokens or --max-model-len, "
            "or the --memory-fraction of the workers that share it"
        ) from None
    # Workers with the same digest give the same vectors, so it covers all that follows the last layer.
    identity: dict[str, bytes | str] = {
        "weights": watch.digest() if watch else "dummy",
        "head": head_digest(head),
        "pooling": repr((description.pooling, description.layers)),
        "deterministic": determinism.worker_kind(device) if settings.deterministic else "",
    }
    lanes = []
    if device.type == "cpu":
        lanes = [Lane(encoder), Lane(Encoder(description, copy_sharing_weights(module), head))]
    adjust_threads = ThreadShare().adjust
    seconds = time.monotonic() - began
    log.info("encoder ready", model=settings.model, task=description.task, dtype=settings.dtype, seconds=seconds)
    return LoadedEncoder(
        engine=EncoderEngine(encoder, limits, settings.max_waiting_requests, registry, adjust_threads, lanes),
        settings=settings,
        description=description,
        kind=read_kind(folder, settings),
        model_digest=digest_fields(identity),
        max_sequence_tokens=settings.max_model_len,
    )


def _resolve_settings(
    settings: WorkerSettings, folder: Path, description: Description, device: torch.device
) -> WorkerSettings:
    if settings.tp_size > 1 or settings.quantization:
        flag = "--quantization" if settings.quantization else "--tp-size"
        raise StartupError(f"{flag} does not apply to an encoder; leave it out, and start more workers for more speed")
    if description.task is Task.RERANK and not description.has_classifier and description.dimensions != 1:
        raise StartupError("the model is a cross-encoder, but it has no classifier, and its modules end in no score")
    context = description.context_tokens
    assert context
    if (settings.max_model_len or 0) > context:
        raise StartupError(f"--max-model-len {settings.max_model_len} exceeds the model's context of {context}")
    threads = settings.threads or (1 if device.type == "cuda" else min(torch.get_num_threads(), usable_cores()))
    return dataclasses.replace(
        settings,
        dtype=_best_dtype(folder, device) if settings.dtype == "auto" else settings.dtype,
        max_model_len=settings.max_model_len or context,
        threads=1 if settings.deterministic else threads,  # The CPU's libraries divide their sums among the threads.
    )


def _best_dtype(folder: Path, device: torch.device) -> str:
    """float16 has three more bits than bfloat16, but T5, Gemma and models trained in bfloat16 may overflow it."""
    if device.type != "cuda":
        return "float32"
    config = read_json(folder / "config.json")
    is_t5_or_gemma = config["model_type"] in ENCODER_DECODERS or config["model_type"].startswith("gemma")
    if not is_t5_or_gemma and (config.get("dtype") or config.get("torch_dtype")) != "bfloat16":
        return "float16"
    return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float32"


def _batch_limits(settings: WorkerSettings, device: torch.device) -> BatchLimits:
    limits = _CUDA_LIMITS if device.type == "cuda" else _CPU_LIMITS
    if settings.deterministic:  # Each input then runs alone, so that no other can change its bits.
        return dataclasses.replace(limits, max_tokens=1)
    return dataclasses.replace(limits, max_tokens=settings.max_batch_tokens or limits.max_tokens)


def _warm_up(encoder: Encoder, limits: BatchLimits, max_length: int) -> None:
    """On CUDA it runs the largest batch, whose memory torch then keeps, so that no other program takes it."""
    length, count = min(max_length, _CPU_WARM_UP_TOKENS), 1
    if encoder.device.type == "cuda":
        length, count = max_length, max(1, limits.max_tokens // max_length)
    inputs = [Input(np.zeros(length, np.uint32)) for _ in range(count)]
    if count > 1:  # A batch with padding needs a mask too.
        inputs[-1] = Input(np.zeros(length - 1, np.uint32))
    encoder.run(inputs)
