"""Runs a worker until it is told to stop."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import NoReturn

from kvrelay.shared.errors import StartupError
from kvrelay.shared.role import Role
from kvrelay.shared.rpc.server import Server, run_service
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.worker.adapter_servicer import WorkerAdapterServicer
from kvrelay.shared.worker.front_doors import FrontDoors
from kvrelay.shared.worker.servicer import WorkerServicer
from kvrelay.shared.worker.settings import WorkerSettings
from kvrelay.shared.worker.worker import Worker
from kvrelay.v1.worker_pb2_grpc import add_WorkerAdapterServiceServicer_to_server, add_WorkerServiceServicer_to_server

log = Logger(__name__)

# After this long without a sign of a front door, its calls are ended, which frees its sequences.
DOOR_SILENCE_SECONDS = 5.0


def run_worker(
    role: Role, settings: WorkerSettings, add_services: Callable[[Server, Worker], None] | None = None
) -> None:
    run_service(role.value, settings, _serve(role, settings, add_services))


async def _serve(
    role: Role, settings: WorkerSettings, add_services: Callable[[Server, Worker], None] | None
) -> NoReturn:
    server = Server(settings, caller_silence_seconds=DOOR_SILENCE_SECONDS)
    worker = Worker(role, settings, server.registry)
    doors = FrontDoors()
    server.is_ready = lambda: worker.is_ready() and not doors.rejection
    server.why_not_ready = lambda: doors.rejection
    server.is_live = lambda: not worker.is_stuck()
    server.add_service("WorkerService", add_WorkerServiceServicer_to_server, WorkerServicer(worker, doors))
    adapters = WorkerAdapterServicer(worker.adapters)
    server.add_service("WorkerAdapterService", add_WorkerAdapterServiceServicer_to_server, adapters)
    if add_services:
        add_services(server, worker)
    async with server.listening():
        failure = worker.start()
        failure.add_done_callback(lambda _: server.stopping.set())
        await server.stopping.wait()
        if failure.done():
            if isinstance(error := failure.exception(), StartupError) or not (worker.loaded or worker.encoder):
                await failure
            log.error("exiting", reason=type(error).__name__)
            os._exit(1)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(worker.drain(), settings.drain_seconds + 1)
    log.info("stopped")
    # The step loop may be inside torch, which aborts if the interpreter is torn down under it.
    os._exit(0)
