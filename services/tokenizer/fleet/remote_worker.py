"""One worker, as a front door sees it through its heartbeats."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from enum import StrEnum

import grpc

from kvrelay.services.tokenizer.fleet.affinity import PrefixIndex
from kvrelay.services.tokenizer.fleet.identity import Identity
from kvrelay.services.tokenizer.fleet.links import Links
from kvrelay.services.tokenizer.fleet.occupancy import Occupancy
from kvrelay.services.tokenizer.fleet.settings import FleetSettings
from kvrelay.services.tokenizer.fleet.target import Target
from kvrelay.shared.errors import Code, RequestError, code_of_status
from kvrelay.shared.role import Role
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tasks import spawn
from kvrelay.v1 import worker_pb2, worker_pb2_grpc

log = Logger(__name__)

# Silence is counted in ticks of our own loop, not by the clock, so that a pause of ours is not blamed on a worker.
TICK_SECONDS = 0.25
_QUIET_SECONDS = 1.0


class State(StrEnum):
    CONNECTING = "connecting"  # It has not been tried yet.
    DOWN = "down"
    LOADING = "loading"
    READY = "ready"
    DRAINING = "draining"
    STUCK = "stuck"  # It answers, but its step loop does not advance.
    REFUSED = "refused"


class WorkerLost(RequestError):
    """The worker died, froze or got stuck during a call."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.UNAVAILABLE, message)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """`copy.copy` calls this, and RequestError's would pass too many arguments."""
        return type(self), (self.message,)


class RemoteWorker:
    """Owns the connection to one worker, and its state and load. It lives on the front door's event loop.

    Each heartbeat answers a request of ours, so heartbeats stop when either direction of the connection does. The
    connection is then replaced: read `channel` and `stub` anew for each call, and make the call inside `calling`.
    """

    def __init__(
        self,
        role: Role,
        address: str,
        host: str,
        dialer: Dialer,
        settings: FleetSettings,
        target: Target,
        *,
        on_join: Callable[["RemoteWorker"], None],
        on_load: Callable[["RemoteWorker"], None],
        on_heartbeat: Callable[["RemoteWorker", bool], None],
    ) -> None:
        """`address` was resolved from `host`.

        `on_join` hears of each new instance, and may `refuse` it. `on_load` hears of each heartbeat of an accepted one.
        `on_heartbeat` hears of every heartbeat before it is answered, and whether it has opened the worker to new jobs.
        """
        self.role = role
        self.address = address
        self.state = State.CONNECTING
        self.reason = ""  # Why it is down, stuck or refused.
        self.refusal = ""  # How it differs from the front door or the fleet.
        self.is_misfit = False  # The refusal holds whatever the other workers are.
        self.listed = True  # Once DNS has dropped it, it finishes what it has and gets nothing new.
        self.info: worker_pb2.WorkerInfo | None = None  # This describes the last instance that was seen.
        self.identity: Identity | None = None  # It changes with the instance's weights.
        self.load = worker_pb2.WorkerLoad()
        self.update_stage = worker_pb2.UPDATE_STAGE_UNSPECIFIED
        self.update_stage_since = 0.0
        self.may_update = False  # It is its turn to move to the target.
        self.index = PrefixIndex()
        self.links = Links(settings.peer_retry_seconds)
        self.occupancy = Occupancy()
        # This front door counts its own load, which heartbeats would show too late.
        self.own_requests = 0
        self.own_backlog_tokens = 0
        self.recent_share = 0.0  # The share of the router's recent choices that fell on it.
        self.metadata = dialer.metadata
        self._host = host
        self._dialer = dialer
        self._settings = settings
        self._target = target
        self._released_drain_id = 0
        self._foreign_requests = 0
        self._foreign_backlog_tokens = 0
        self._silent_seconds = 0.0
        self._stalled_seconds = 0.0
        self._must_redial = False
        self._on_join = on_join
        self._on_load = on_load
        self._on_heartbeat = on_heartbeat
        self._scopes: set[asyncio.Timeout] = set()
        self._dial()
        self._watcher = spawn(self._watch(), f"watcher of {address}")

    @property
    def is_usable(self) -> bool:
        return self.state is State.READY and self.listed

    @property
    def is_open(self) -> bool:
        """Whether it takes new jobs. A usable worker does not while it drains for an update, or loads one."""
        if not self.is_usable or self.update_stage >= worker_pb2.UPDATE_STAGE_DRAINING:
            return False
        # Another worker may have brought news of an update since this one's last heartbeat.
        return not (self.info and self._target.bars(self.info))

    @property
    def takes_bound_jobs(self) -> bool:
        """Whether it takes the work of jobs that have begun on its weights."""
        is_draining = self.update_stage == worker_pb2.UPDATE_STAGE_DRAINING
        return self.is_open or (self.is_usable and is_draining and not self.is_released)

    @property
    def is_released(self) -> bool:
        """Whether this front door has let it end its latest drain."""
        return self._released_drain_id == self.load.update.drain_id

    @property
    def knows_updates(self) -> bool:
        """Whether its release can update weights."""
        return bool(self.info and self.info.weights_digest)

    @property
    def is_behind(self) -> bool:
        """Whether it answers, and has yet to move to the target."""
        return self.is_barred or (self.state is State.READY and self.follows_target)

    @property
    def can_update(self) -> bool:
        """Whether it serves, or only its weights kept it from serving at its last heartbeat."""
        return self.state in (State.READY, State.LOADING, State.REFUSED) and self.load.ready and not self.refusal

    @property
    def is_barred(self) -> bool:
        """Whether all that keeps it from serving is that it came after an update, whose weights it must load first."""
        is_idle = self.can_update and self.state is not State.READY
        return is_idle and self.info is not None and self._target.bars(self.info)

    @property
    def serves_own_weights(self) -> bool:
        """Whether it serves the weights that it started on, although it knows the target."""
        has_settled = self.load.update.target_version == self._target.message.version and not self.update_stage
        if not (self.info and self.state is State.READY and has_settled):
            return False
        return self.info.weights_digest == self.info.first_weights_digest and not self.follows_target

    @property
    def follows_target(self) -> bool:
        """Whether its last instance would have to give up its weights for the target's."""
        return self.info is not None and self._target.applies_to(self.info)

    @property
    def update_error(self) -> str:
        """Why it could not move to the target."""
        return self._error_for_target if self.is_behind else ""

    @property
    def _error_for_target(self) -> str:
        update = self.load.update
        return update.error if update.target_version == self._target.message.version else ""

    @property
    def instance_id(self) -> str:
        return self.info.instance_id if self.info else ""

    @property
    def is_quiet(self) -> bool:
        """It has missed some heartbeats: too few to give up on its streams, enough to prefer another."""
        return self._silent_seconds > _QUIET_SECONDS

    @property
    def num_requests(self) -> int:
        return self.own_requests + self._foreign_requests

    @property
    def backlog_tokens(self) -> int:
        return self.own_backlog_tokens + self._foreign_backlog_tokens

    def fits(self, num_tokens: int) -> bool:
        return self.info is not None and num_tokens <= self.info.max_sequence_tokens

    @contextlib.contextmanager
    def owing(self, num_tokens: int) -> Iterator[None]:
        self.own_requests += 1
        self.own_backlog_tokens += num_tokens
        try:
            yield
        finally:
            self.own_requests -= 1
            self.own_backlog_tokens -= num_tokens
            self.note_progress()

    @contextlib.asynccontextmanager
    async def calling(self) -> AsyncIterator[None]:
        """Bounds the calls in the block by the worker's health. They fail with WorkerLost or another RequestError."""
        if self.state in (State.DOWN, State.STUCK):
            raise WorkerLost(self.reason)
        try:
            async with self._until_lost():
                yield
        except TimeoutError:
            raise WorkerLost(self.reason) from None
        except grpc.aio.AioRpcError as error:
            code = code_of_status(error.code().value[0])
            if code in (Code.UNAVAILABLE, Code.CANCELLED):
                raise WorkerLost(error.details()) from None
            raise RequestError(code, error.details()) from None

    def lose(self, reason: str, state: State = State.DOWN) -> None:
        """Ends every call to it, the heartbeats too: only a fresh one, not one in transit, can bring it back."""
        self._enter(state, reason)
        self.occupancy.forget_capacity()
        self.load.ready = False
        while self._scopes:
            self._scopes.pop().reschedule(0)

    def refuse(self, refusal: str, *, is_misfit: bool) -> None:
        """Sets how it differs from the front door or the fleet. An empty refusal lets it in."""
        self.refusal, self.is_misfit = refusal, is_misfit
        if refusal and self.state is State.READY:
            self._enter(State.REFUSED, refusal)

    def release(self) -> None:
        """Lets it load other weights. From now on it gets no work until it has."""
        self._released_drain_id = self.load.update.drain_id

    def note_progress(self) -> None:
        self._stalled_seconds = 0.0

    def tick(self) -> None:
        settings = self._settings
        self.occupancy.tick()
        self._silent_seconds += TICK_SECONDS
        is_owing = self.role is Role.PREFILL and self.own_requests
        self._stalled_seconds = self._stalled_seconds + TICK_SECONDS if is_owing else 0.0
        if self._silent_seconds >= settings.heartbeat_timeout:
            self._silent_seconds = 0.0
            self._must_redial = True
            self.lose(f"no heartbeat for {settings.heartbeat_timeout:g} s")
        elif self._stalled_seconds > settings.prefill_timeout:
            self.lose(f"no progress for {settings.prefill_timeout:g} s", State.STUCK)

    async def close(self) -> None:
        self._watcher.cancel()
        await self.channel.close()

    @contextlib.asynccontextmanager
    async def _until_lost(self) -> AsyncIterator[None]:
        async with asyncio.timeout(None) as scope:
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.discard(scope)

    def _dial(self) -> None:
        # The heartbeats decide when a connection is dead, so gRPC's own pings are given longer.
        silence_seconds = 2 * self._settings.heartbeat_timeout
        self.channel = self._dialer.aio_channel(self.address, self._host, silence_seconds=silence_seconds)
        self.stub = worker_pb2_grpc.WorkerServiceStub(self.channel)

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):  # That is how `lose` ends the call.
                async with self._until_lost():
                    await self._exchange_heartbeats()
            if not self._must_redial:
                await asyncio.sleep(TICK_SECONDS)
            if self._must_redial:
                await self._redial()

    async def _redial(self) -> None:
        self._must_redial = False
        silent_channel = self.channel
        self._dial()
        await asyncio.sleep(0)  # The other calls that `lose` has ended leave the old channel first.
        await silent_channel.close()

    async def _exchange_heartbeats(self) -> None:
        """Returns, with the worker marked as lost, when the call ends."""
        call = self.stub.Watch(metadata=self.metadata)
        try:
            # A write to a call that has ended fails without saying why. The status below does.
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                await call.write(worker_pb2.WatchRequest(knows_updates=True))
                async for heartbeat in call:
                    was_open = self.is_open
                    self._hear(heartbeat)
                    self._on_heartbeat(self, self.is_open and not was_open)
                    await call.write(self._verdict(heartbeat))
            code, details = await call.code(), await call.details()
        finally:
            call.cancel()
        self._silent_seconds = 0.0
        if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED):
            self.lose(details, State.REFUSED)
        else:
            self.lose("it has shut down" if code is grpc.StatusCode.OK else details)

    def _verdict(self, heartbeat: worker_pb2.WatchResponse) -> worker_pb2.WatchRequest:
        """While a worker loads, our refusal is still that of the instance before it.

        A refused worker is not told the target: it may belong to another fleet, to which it would pass it on.
        """
        if not heartbeat.HasField("info"):
            return worker_pb2.WatchRequest(knows_updates=True)
        target = self._target.message
        needs_target = heartbeat.load.update.target_version < target.version and not self.refusal
        refusal, is_misfit = self.refusal, self.is_misfit
        if self.is_barred:  # It must not look healthy, or a rolling restart would stop the workers that serve.
            refusal, is_misfit = self.reason or "it has yet to load the fleet's weights", True
        return worker_pb2.WatchRequest(
            refusal=refusal,
            is_misfit=is_misfit,
            is_catching_up=self.is_barred and not self.reason,
            target_version=target.version,
            target=target if needs_target else None,
            may_update=self.may_update,
            released_drain_id=self._released_drain_id,
            knows_updates=True,
        )

    def _hear(self, heartbeat: worker_pb2.WatchResponse) -> None:
        load = heartbeat.load
        if load.backlog_tokens != self.load.backlog_tokens or load.tower_progress != self.load.tower_progress:
            self.note_progress()  # It is busy with someone's prompt, and so not stalled.
        self.load = load
        if load.update.stage != self.update_stage:
            self.update_stage, self.update_stage_since = load.update.stage, time.monotonic()
        self._silent_seconds = 0.0
        self._foreign_requests = max(0, load.num_waiting + load.num_running - self.own_requests)
        self._foreign_backlog_tokens = max(0, load.backlog_tokens - self.own_backlog_tokens)
        if not heartbeat.HasField("info"):
            self._enter(State.LOADING)
            return
        info, is_new = heartbeat.info, self.instance_id != heartbeat.info.instance_id
        self.info, self.identity = info, Identity.of(info)  # Its pool, and so its index, outlive an update.
        if is_new:
            self.index = PrefixIndex(info.num_pages if info.prefix_cache else 0, info.snapshot_pages)
            self._released_drain_id = 0
            self._enter(State.LOADING)
            self._on_join(self)
        if not (self.own_requests or load.cached_pages or load.used_pages):
            self.index.clear()  # Someone has flushed it.
        if self.refusal:
            self._enter(State.REFUSED, self.refusal)
            return
        self._target.merge(heartbeat.target)
        self._on_load(self)
        if load.draining:
            self._enter(State.DRAINING)
        elif load.ready and self._target.bars(info):
            if error := self._error_for_target:
                self._enter(State.REFUSED, f"it cannot load the fleet's weights: {error}")
            else:
                self._enter(State.LOADING)
        elif load.ready:
            self._enter(State.READY)
        elif self.state not in (State.LOADING, State.STUCK):
            self.lose("its step loop is stuck", State.STUCK)

    def _enter(self, state: State, reason: str = "") -> None:
        if state is not self.state:
            is_expected = not reason or (state is State.DOWN and self.state in (State.CONNECTING, State.DRAINING))
            fields = {"role": self.role, "address": self.address} | ({"reason": reason} if reason else {})
            (log.info if is_expected else log.warning)(f"worker {state}", **fields)
        self.state, self.reason = state, reason
