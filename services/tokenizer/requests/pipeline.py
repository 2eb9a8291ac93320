"""The one path of a request through the front door, whether gRPC or HTTP brought it."""

import asyncio
import contextlib
import copy
import dataclasses
import secrets
from collections.abc import AsyncIterator
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.fleet import Fleet
from kvrelay.services.tokenizer.job import Caller, Delta, Job
from kvrelay.services.tokenizer.metrics import ABORTED, FAILED, DoorMetrics
from kvrelay.services.tokenizer.requests.choice import Choice
from kvrelay.services.tokenizer.requests.model import ServedModel
from kvrelay.services.tokenizer.requests.pacer import Pacer
from kvrelay.services.tokenizer.requests.prompts import in_batch, prepare
from kvrelay.services.tokenizer.requests.sampling import resolve_sampling
from kvrelay.services.tokenizer.requests.usage import TIERS, Usage
from kvrelay.services.tokenizer.tenants import Tenants
from kvrelay.shared.errors import Code, RequestError, invalid
from kvrelay.shared.request import Request, Timing
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tracing import Span

log = Logger(__name__)


def checked_request_id(given: str | None) -> str:
    """The client's id, or a new one. It goes into headers and logs."""
    if not given:
        return secrets.token_hex(16)
    if len(given) > limits.MAX_ID_CHARS or not (given.isascii() and given.isprintable()) or given != given.strip():
        raise invalid(f"a request id must be up to {limits.MAX_ID_CHARS} printable ASCII characters", "request_id")
    return given


class Pipeline:
    def __init__(self, model: ServedModel, fleet: Fleet, tenants: Tenants, metrics: DoorMetrics) -> None:
        self.model = model
        self.fleet = fleet
        self.tenants = tenants
        self.metrics = metrics
        self.pacer = Pacer()
        self._runs: dict[Caller, Run] = {}
        self._draining = False

    @property
    def max_len(self) -> int:
        return min(self.model.max_len, self.fleet.max_sequence_tokens or self.model.max_len)

    @contextlib.asynccontextmanager
    async def admit(self, caller: Caller) -> AsyncIterator["Run"]:
        """Holds a request from arrival to its last byte. Leaving the block, in any way, stops its work and logs it."""
        run = Run(self, caller)
        code: Code | None = Code.INTERNAL
        try:
            if self._draining:
                raise RequestError(Code.UNAVAILABLE, "this front door is shutting down")
            if self._runs.setdefault(caller, run) is not run:
                raise invalid(f"a request with the id {caller.request_id!r} is already running", "request_id")
            try:
                async with run.interruption:
                    yield run
            except TimeoutError as error:
                raise run.abort_error or error from None
            code = None
        except RequestError as error:
            code = error.code
            raise
        except (asyncio.CancelledError, ConnectionError):  # the client has gone, or its deadline has passed
            code = Code.CANCELLED
            raise
        finally:
            if self._runs.get(caller) is run:
                del self._runs[caller]
            run.close(code)

    def abort(self, caller: Caller) -> bool:
        if run := self._runs.get(caller):
            run.abort(RequestError(Code.CANCELLED, "the request was aborted"))
        return run is not None

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, waits for the running ones, and fails those that outlast `seconds`."""
        self._draining = True
        log.info("draining", requests=len(self._runs))
        deadline = monotonic() + seconds
        while self._runs and monotonic() < deadline:
            await asyncio.sleep(0.02)
        for run in self._runs.values():
            run.abort(RequestError(Code.UNAVAILABLE, "this front door shut down before the request had finished"))


class Run:
    """An admitted request: `start` it, then read it with `next` or `answers`; or `embed`."""

    def __init__(self, pipeline: Pipeline, caller: Caller) -> None:
        self.caller = caller
        self.by_job: list[list[Choice]] = []
        self.choices: list[Choice] = []
        self.num_open = 0  # choices whose last delta has not been read
        self.usage = Usage()  # of the deltas that have been read
        self.interruption = asyncio.timeout(None)  # made to expire to abort, wherever the handler is waiting
        self.abort_error: RequestError | None = None
        self._pipeline = pipeline
        self._tenant = pipeline.tenants.get(caller.tenant)
        self._owner = self._tenant.new_owner()
        self._num_reserved = 0  # sequences that count against the tenant's limit
        self._began = monotonic()
        self._span = Span("request", caller.traceparent)
        self._embedded_tokens = 0
        self._readers: list[asyncio.Task[None]] = []
        self._ready: asyncio.Queue[tuple[Choice, Delta] | Exception] | None = None

    async def start(self, jobs: list[Job]) -> None:
        """Sends all the jobs to workers, or raises. A worker may still refuse one, in place of its first delta."""
        model, max_len = self._pipeline.model, self._pipeline.max_len
        self._reserve(sum(min(max(job.options.n, 0), limits.MAX_CHOICES) for job in jobs))
        items = await prepare(model, jobs, self.caller.tenant, max_len)
        self._tenant.check_token_rate()  # Other requests may have spent the rest meanwhile.
        requests, places = [], []
        for place, item in enumerate(items):
            options, length = item.job.options, len(item.prompt.token_ids)
            try:
                sampling = resolve_sampling(options, model.defaults, model.eos_ids, length, max_len, item.grammar)
            except RequestError as error:
                raise in_batch(error, place, len(items)) from None
            for index in range(options.n):
                params = dataclasses.replace(sampling, choice=index) if index else sampling
                request = Request(self.caller.request_id, item.prompt, params, item.job.priority, owner=self._owner)
                requests.append(self._span.adopt(request))
                places.append(place)
        self.by_job = [[] for _ in items]
        for place, generation in zip(places, self._pipeline.fleet.submit(requests), strict=True):
            self.choices.append(Choice(model, items[place], place, generation, self._pipeline.metrics, self._began))
            self.by_job[place].append(self.choices[-1])
        self._tenant.spend_tokens(sum(len(item.prompt.token_ids) for item in items))
        self.num_open = len(self.choices)
        if self.num_open > 1:
            self._ready = asyncio.Queue(1)  # so that a slow client's tokens pile up in the fleet, which merges them
            pacer = self._pipeline.pacer
            self._readers = [asyncio.create_task(_read(choice, pacer, self._ready)) for choice in self.choices]

    async def next(self) -> tuple[Choice, Delta]:
        """The next delta of any choice. Call it while `num_open` is not 0."""
        if self._ready is None:
            choice = self.choices[0]
            delta = await choice.next(self._pipeline.pacer)
        elif isinstance(ready := await self._ready.get(), Exception):
            try:
                raise ready
            finally:
                del ready  # or it and this frame would make a cycle that holds the prompts
        else:
            choice, delta = ready
        self.usage.completion_tokens += len(delta.token_ids)
        self._tenant.spend_tokens(len(delta.token_ids))
        if delta.is_first:
            self.usage.count_prompt(choice.place, len(choice.item.prompt.token_ids), choice.sources)
        if delta.finish:
            self.num_open -= 1
            self._release(1)
        return choice, delta

    async def answers(self) -> AsyncIterator[list[tuple[Choice, Delta]]]:
        """Each job's choices with their whole output, as the jobs end."""
        sums: dict[Choice, Delta] = {}
        left = [len(choices) for choices in self.by_job]
        while self.num_open:
            choice, delta = await self.next()
            if sums.setdefault(choice, delta) is not delta:
                sums[choice].extend(delta)
            if delta.finish:
                left[choice.place] -= 1
                if not left[choice.place]:
                    yield [(sibling, sums.pop(sibling)) for sibling in self.by_job[choice.place]]

    async def embed(self, jobs: list[Job], dimensions: int | None) -> tuple[NDArray[np.float32], int]:
        """A row for each job, and the number of tokens in all."""
        model = self._pipeline.model
        if needs := model.embedding.unsupported:
            raise invalid(f"this model's embeddings need {needs}; only last-token and mean pooling are built", "model")
        limits.check_range(dimensions, 1, model.config.hidden_size, "dimensions")
        self._reserve(len(jobs))
        jobs = [model.embedding.frame(job) for job in jobs]
        prompts = [item.prompt for item in await prepare(model, jobs, self.caller.tenant, self._pipeline.max_len)]
        num_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        self._tenant.check_token_rate()  # Other requests may have spent the rest meanwhile.
        self._tenant.spend_tokens(num_tokens)
        try:
            states = await self._pipeline.fleet.embed(
                self.caller.request_id, prompts, model.embedding.pooling, owner=self._owner
            )
        except RequestError:
            self._tenant.spend_tokens(-num_tokens)
            raise
        vectors = model.embedding.finish(states, dimensions)
        self._embedded_tokens = num_tokens
        return vectors, self._embedded_tokens

    def timing(self) -> Timing:
        """That of the slowest choice."""
        timings = (choice.timing for choice in self.choices)
        return max(timings, key=lambda each: each.queue + each.prefill + each.pull + each.decode)

    def abort(self, error: RequestError) -> None:
        if not self.abort_error:
            self.abort_error = error
            self.interruption.reschedule(0)

    def close(self, code: Code | None) -> None:
        for reader in self._readers:
            reader.cancel()
        metrics, usage = self._pipeline.metrics, self.usage
        for choice in self.choices:
            choice.generation.cancel()
            metrics.sources.update(dataclasses.asdict(choice.sources))
            metrics.finished[choice.finish or (ABORTED if code is Code.CANCELLED else FAILED)].inc()
        self._release(self._num_reserved)
        self._tenant.record_request(
            prompt=usage.prompt_tokens,
            cached=usage.sources.cached,
            completion=usage.completion_tokens,
            embedded=self._embedded_tokens,
        )
        status = code.name.lower() if code else "ok"
        metrics.requests.labels(status).inc()
        metrics.embedded_tokens.inc(self._embedded_tokens)
        if usage.prompt_tokens:
            metrics.prompt_tokens.inc(usage.prompt_tokens)
            metrics.cached_tokens.inc(usage.sources.cached)
            metrics.completion_tokens.inc(usage.completion_tokens)
            metrics.hit_ratio.observe(usage.sources.cached, usage.prompt_tokens)
        fields: dict[str, Any] = {"request_id": self.caller.request_id, "tenant": self.caller.tenant, "status": status}
        fields |= self._summary() if self.choices else {"embedded_tokens": self._embedded_tokens or ""}
        seconds = round(monotonic() - self._began, 4)
        log.info("request", **{name: value for name, value in fields.items() if value != ""}, seconds=seconds)
        self._span.end(fields, failed=code not in (None, Code.CANCELLED))

    def _reserve(self, num_sequences: int) -> None:
        """Checks the tenant's limits before any work is done for the request."""
        self._tenant.check_token_rate()
        self._tenant.reserve_sequences(num_sequences)
        self._num_reserved = num_sequences

    def _release(self, num_sequences: int) -> None:
        self._tenant.release_sequences(num_sequences)
        self._num_reserved -= num_sequences

    def _summary(self) -> dict[str, Any]:
        """Tokens by tier are summed over the choices, as workers count them."""
        trails = [choice.generation.trail for choice in self.choices]
        return {
            "finish": ",".join(sorted({choice.finish for choice in self.choices if choice.finish})),
            "choices": len(self.choices),
            "prompt_tokens": self.usage.prompt_tokens,
            "completion_tokens": self.usage.completion_tokens,
            **{tier: sum(getattr(choice.sources, tier) for choice in self.choices) for tier in TIERS},
            "prefill": ",".join(dict.fromkeys(address for trail in trails for address in trail.prefill)),
            "decode": ",".join(dict.fromkeys(address for trail in trails for address in trail.decode)),
            "retries": sum(trail.retries for trail in trails),
        }


async def _read(choice: Choice, pacer: Pacer, ready: asyncio.Queue[tuple[Choice, Delta] | Exception]) -> None:
    try:
        while not choice.finish:
            await ready.put((choice, await choice.next(pacer)))
    except RequestError as error:
        await ready.put(copy.copy(error))  # one that is never read must not lead back here
    except Exception as error:
        await ready.put(error)
