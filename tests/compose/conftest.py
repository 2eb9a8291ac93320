"""These tests need a Docker engine, so only `make test-compose` and `make test-compose-memory` collect them."""

import fcntl
import os
import signal
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import pytest

from tests.compose.base_images import base_images
from tests.compose.project import NAME, Project
from tests.support.checkout import COMPOSE_FILES, ENV_EXAMPLE, IMAGE_FILES, copy_checkout
from tools.install_torch import CPU_INDEX, DEFAULT_INDEX


def torch_index():
    """Where torch's own index cannot be reached, the default build serves. It is larger, and runs on the CPU too."""
    try:
        urllib.request.urlopen(f"{CPU_INDEX}/torch/", timeout=30).close()
    except OSError:
        return DEFAULT_INDEX
    return ""


def sources():
    """Where images and packages come from. Variables of the environment go before the defaults of .env.example."""
    images = base_images({name: os.environ.get(name) or default for name, default in ENV_EXAMPLE.items()})
    return images | {
        "PIP_INDEX": os.environ.get("PIP_INDEX") or os.environ.get("PIP_INDEX_URL", ""),
        "TORCH_INDEX": os.environ.get("TORCH_INDEX") or torch_index(),
    }


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A copy of the checkout, with its image built and nothing running."""
    if subprocess.run("docker info", shell=True, capture_output=True, timeout=120).returncode:
        pytest.exit("No Docker engine answers.", returncode=1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # As after Ctrl-C, the fixtures then clean up.
    with open(Path(tempfile.gettempdir()) / f"{NAME}-{os.getuid()}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Runs share the project's name, so they take turns.
        folder = tmp_path_factory.mktemp("checkout")
        copy_checkout(folder, (*COMPOSE_FILES, *IMAGE_FILES))
        project = Project(folder, sources())
        project.remove()
        project.build()
        yield project


@pytest.fixture(autouse=True)
def logs_after_a_failure(request, project):
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed > failures:
        project.print_logs()
