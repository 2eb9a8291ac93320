import subprocess
import sys

import pytest

SERVICE = """
import asyncio
from kvrelay.shared.rpc.server import run_service
from kvrelay.shared.rpc.settings import ServerSettings
from kvrelay.shared.runtime.tasks import spawn, spawn_thread

async def divide(by):
    return 1 / by

async def serve():
    {body}
    print("still serving")

run_service("test", ServerSettings(), serve())
"""


def run(body: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-c", SERVICE.format(body=body)], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    "body", ["await asyncio.wait([spawn(divide(0), 'divider')])", "spawn_thread(lambda: 1 / 0, 'divider').join()"]
)
def test_background_work_that_raises_ends_the_service_and_is_named(body):
    ended = run(body)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "a background task failed task=divider" in ended.stderr and "ZeroDivisionError" in ended.stderr


def test_background_work_may_return_or_be_cancelled():
    ended = run(
        "spawn(divide(0), 'cancelled').cancel(); await spawn(divide(1), 'task'); spawn_thread(int, 'thread').join()"
    )
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "still serving\n", "")
