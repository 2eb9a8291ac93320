"""The call that updates the weights: every worker checks the checkpoint, and only then does it become the target."""

import asyncio
import os
from enum import StrEnum

from prometheus_client import CollectorRegistry, Counter

from kvrelay.services.tokenizer.adapters.allowlist import Allowlist, to_location
from kvrelay.services.tokenizer.admin.weights_metrics import WeightsCollector
from kvrelay.services.tokenizer.fleet import Fleet, RemoteWorker, Role, State
from kvrelay.services.tokenizer.fleet.identity import fingerprint
from kvrelay.services.tokenizer.fleet.remote_worker import WorkerLost
from kvrelay.services.tokenizer.settings import TokenizerSettings
from kvrelay.shared.errors import Code, RequestError, StartupError, invalid
from kvrelay.shared.lora.source import fixed_location
from kvrelay.shared.models.source import resolve_model
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.runtime.tasks import spawn
from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import worker_pb2

log = Logger(__name__)

_POLL_SECONDS = 0.02
_CHECK_SECONDS = 3600.0  # A worker may have to download the checkpoint.


class UpdateResult(StrEnum):
    DONE = "done"
    REFUSED = "refused"  # Nothing has changed.
    FAILED = "failed"
    SUPERSEDED = "superseded"


class WeightUpdates:
    """Runs this front door's updates, in the order of their arrival. It lives on the event loop."""

    def __init__(self, settings: TokenizerSettings, fleet: Fleet, registry: CollectorRegistry) -> None:
        self._fleet = fleet
        self._target = fleet.target
        allowed = settings.weights_allow or settings.lora_allow
        self._allowlist = Allowlist(allowed) if allowed or settings.admin_key else None
        self._one_at_a_time = asyncio.Lock()
        help = "Calls to update the weights, by how they ended."
        results = Counter("kvrelay_weight_updates_total", help, ["result"], registry=registry)
        self._results = {result: results.labels(result) for result in UpdateResult}
        registry.register(WeightsCollector(fleet))

    async def update(self, model: str) -> pb.UpdateWeightsResponse:
        """A caller that leaves during the checks changes nothing. After them, the move goes on without it."""
        async with self._one_at_a_time:
            try:
                source = await asyncio.to_thread(self._find, model)
                digest, checked_ids = await self._check_everywhere(source)
            except RequestError:
                self._results[UpdateResult.REFUSED].inc()
                raise
            previous, workers = self._target.message, self._fleet.workers()
            known = [worker.info for worker in workers if worker.info and not worker.refusal]
            serving = {worker.instance_id for worker in workers if worker.state is State.READY}
            num_listed = sum(worker.listed for worker in workers)
            self._target.choose(source, digest, known, checked_ids & serving, num_workers=num_listed)
            log.info("updating the weights", location=source.location, fingerprint=fingerprint(digest))
            outcome = await asyncio.shield(spawn(self._follow(self._target.message, previous), "follow an update"))
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def _find(self, model: str) -> worker_pb2.WeightsSource:
        """Workers read the files, and so it is they that hold each file to the allowed folders."""
        location = to_location(model, "model")
        if self._allowlist and not self._allowlist.allows(location):
            message = "weights may be loaded only from the folders and Hugging Face ids that --weights-allow names"
            raise RequestError(Code.PERMISSION_DENIED, message, "model")
        if not os.path.isabs(location):
            name, _, revision = location.partition("@")
            try:
                location = fixed_location(location, resolve_model(name, revision or None, weights=False))
            except StartupError as error:
                raise RequestError(Code.NOT_FOUND, str(error), "model") from None
        allowed_folders = self._allowlist.folders if self._allowlist else []
        return worker_pb2.WeightsSource(location=location, allowed_folders=allowed_folders)

    async def _check_everywhere(self, source: worker_pb2.WeightsSource) -> tuple[bytes, set[str]]:
        """The checkpoint's digest, and the instances that were asked. Those that join meanwhile are asked too."""
        asked: set[str] = set()
        digests: dict[RemoteWorker, bytes] = {}
        while workers := [each for each in self._candidates() if each.instance_id not in asked]:
            asked |= {worker.instance_id for worker in workers}
            checks = {worker: asyncio.create_task(_check(worker, source)) for worker in workers}
            try:
                await asyncio.gather(*checks.values())
            finally:
                for check in checks.values():
                    check.cancel()
            digests |= {worker: digest for worker, check in checks.items() if (digest := check.result())}
        if not any(worker.role is Role.DECODE for worker in digests):
            raise RequestError(Code.UNAVAILABLE, "no decode worker is ready to check the weights")
        if len(set(digests.values())) > 1:
            found = "; ".join(f"{worker.address} {fingerprint(digest)}" for worker, digest in digests.items())
            raise invalid(f"the workers find different weights in {source.location}: {found}", "model")
        return next(iter(digests.values())), asked

    def _candidates(self) -> list[RemoteWorker]:
        """A worker that could not load the last update's weights is among them, since this one may bring it back."""
        return [worker for worker in self._fleet.workers() if worker.can_update]

    async def _follow(
        self, ours: worker_pb2.WeightsTarget, previous: worker_pb2.WeightsTarget
    ) -> pb.UpdateWeightsResponse | RequestError:
        """Waits for the update's end. It returns any error, since it outlives a caller that leaves."""
        name = fingerprint(ours.digest)
        await self._wait_for_workers(ours.digest)
        if self._target.message.digest != ours.digest:
            message = f"a later update, to {fingerprint(self._target.message.digest)}, has taken the place of this one"
            return self._failure(UpdateResult.SUPERSEDED, RequestError(Code.FAILED_PRECONDITION, message))
        workers, holders = self._fleet.workers(), self._holders(ours.digest)
        errors = "; ".join(f"{worker.address}: {worker.update_error}" for worker in workers if worker.update_error)
        if errors and not holders:
            self._target.withdraw(previous, is_still_served=bool(self._holders(previous.digest)))
            message = f"no worker could load the weights, and all have kept theirs: {errors}"
            return self._failure(UpdateResult.FAILED, RequestError(Code.FAILED_PRECONDITION, message, "model"))
        if errors:
            message = f"{len(holders)} workers serve {name}, but others could not load it: {errors}"
            return self._failure(UpdateResult.FAILED, RequestError(Code.FAILED_PRECONDITION, message, "model"))
        if not any(worker.role is Role.DECODE for worker in holders):
            message = f"no decode worker is left; any that comes back will serve {name}"
            return self._failure(UpdateResult.FAILED, RequestError(Code.UNAVAILABLE, message))
        self._results[UpdateResult.DONE].inc()
        log.info("weights updated", location=ours.source.location, fingerprint=name, workers=len(holders))
        absent = (State.CONNECTING, State.DOWN, State.LOADING, State.STUCK)
        return pb.UpdateWeightsResponse(
            system_fingerprint=name,
            model=ours.source.location,
            workers=[worker.address for worker in holders],
            pending_workers=[worker.address for worker in workers if worker.state in absent],
        )

    async def _wait_for_workers(self, digest: bytes) -> None:
        """Until every worker that answers has the target and has moved or failed, or until another target wins."""
        while self._target.message.digest == digest:
            version, workers = self._target.message.version, self._candidates()
            is_moving = any(
                worker.load.update.target_version < version
                or worker.update_stage
                or (worker.is_behind and worker.listed and not worker.update_error)
                for worker in workers
                if worker.knows_updates
            )
            if not is_moving and (any(worker.role is Role.DECODE for worker in workers) or self._fleet.has_given_up):
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _holders(self, digest: bytes) -> list[RemoteWorker]:
        return [worker for worker in self._candidates() if worker.info and worker.info.weights_digest == digest]

    def _failure(self, result: UpdateResult, error: RequestError) -> RequestError:
        self._results[result].inc()
        log.warning("an update of the weights has not finished", error=error.message)
        return error


async def _check(worker: RemoteWorker, source: worker_pb2.WeightsSource) -> bytes | None:
    """None if the worker has just gone: it will check the checkpoint when it comes back."""
    refuser = f"the {worker.role} worker at {worker.address}"
    if not worker.knows_updates:
        raise RequestError(Code.FAILED_PRECONDITION, f"{refuser} runs an older release; upgrade it first")
    try:
        async with worker.calling():
            request = worker_pb2.CheckWeightsRequest(source=source)
            return (await worker.stub.CheckWeights(request, metadata=worker.metadata, timeout=_CHECK_SECONDS)).digest
    except WorkerLost:
        return None
    except RequestError as error:
        raise RequestError(error.code, f"{refuser} refuses {source.location}: {error}", "model") from None
