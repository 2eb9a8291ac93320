"""A Compose project on the Docker engine, driven and observed as its user would: from the host."""

import contextlib
import json
import os
import subprocess
import time
import urllib.parse
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay import Client
from tests.support.checkout import ENV_EXAMPLE, write_dotenv
from tests.support.programs import find_compose, free_port

# The name is fixed, so that a run removes whatever a killed one left, and finds its image's layers again.
NAME = "kvrelay-test"
IMAGE = f"{NAME}:cpu"
DEADLINE_SECONDS = 600
_BUILD_SECONDS = 1800

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def docker(*arguments):
    return subprocess.check_output(["docker", *arguments], text=True, timeout=DEADLINE_SECONDS)


def has_image(image):
    return subprocess.run(["docker", "image", "inspect", image], capture_output=True).returncode == 0


def eventually(condition, what):
    """Polls until `condition()` is true, and returns its value. A port that does not answer yet counts as false."""
    deadline = time.monotonic() + DEADLINE_SECONDS
    while True:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        assert time.monotonic() < deadline, f"waited {DEADLINE_SECONDS} s for {what}"
        time.sleep(1)


class Project:
    """Owns the containers, network and volumes named `NAME`, and the .env of the copied checkout in `folder`.

    `sources` holds the variables that say where images and packages come from. They go into every .env.
    """

    def __init__(self, folder, sources):
        self.folder = folder
        self._sources = sources
        compose = find_compose() or pytest.fail("These tests need Docker Compose 2.24 or later.")
        self._command = [*compose, "--project-name", NAME, "--ansi", "never"]
        # The shell's variables would win over the .env.
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if name not in ENV_EXAMPLE and not name.startswith("COMPOSE_")
        }
        self._ports = {name: free_port() for name in ("GRPC_PORT", "HTTP_PORT", "PROMETHEUS_PORT")}
        write_dotenv(folder, sources)

    def compose(self, *arguments, capture=False, timeout=DEADLINE_SECONDS):
        return subprocess.run(
            [*self._command, *arguments],
            cwd=self.folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if capture else None,
            text=True,
            timeout=timeout,
            check=True,
        ).stdout

    def build(self):
        """Lets `up` build the image, as on a first start. The last run's image lends its layers, and then goes."""
        previous = f"{NAME}:previous"
        if has_image(IMAGE):
            docker("tag", IMAGE, previous)
            docker("image", "rm", IMAGE)
        try:
            self.compose("up", "--no-start", timeout=_BUILD_SECONDS)
        except subprocess.CalledProcessError:  # A download of gigabytes may break off. Finished layers are kept.
            self.compose("up", "--no-start", timeout=_BUILD_SECONDS)
        finally:
            self.remove()
        if has_image(previous):
            docker("image", "rm", previous)

    @contextlib.contextmanager
    def running(self, settings, override=None):
        """Starts the services on new volumes, and removes both afterwards. `override` is a further compose file."""
        write_dotenv(self.folder, self._sources | self._ports | settings)
        self.write_override(override or {"services": {}})
        try:
            self.up()
            yield self
        except Exception:
            self.print_logs()
            raise
        finally:
            self.remove()

    def write_override(self, override):
        (self.folder / "docker-compose.override.yml").write_text(json.dumps(override))

    def up(self, decodes=1):
        """Returns once the front door has every worker."""

        def have_joined():
            assert not [each["Name"] for each in self.containers() if each["RestartCount"] > 2], "these keep exiting"
            return self.ready_workers() == 1 + decodes

        self.compose("up", "--detach", "--scale", f"decode={decodes}")
        eventually(have_joined, "the workers to join")

    def remove(self):
        self.compose("--profile", "rag", "down", "--volumes", "--remove-orphans", "--timeout", "1")

    def print_logs(self):
        self.compose("ps", "--all")
        self.compose("logs", "--tail", "60")

    def containers(self, *services):
        """What `docker inspect` says of each container of these services, or of all."""
        ids = self.compose("ps", "--all", "--quiet", *services, capture=True).split()
        return json.loads(docker("inspect", *ids))

    def exec(self, service, *command):
        return self.compose("exec", "-T", service, *command, capture=True)

    def client(self):
        return Client(f"127.0.0.1:{self._ports['GRPC_PORT']}", timeout=DEADLINE_SECONDS)

    def http(self, path, body=None, key=None):
        """The front door's JSON reply. With a body, the request is a POST."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        return json.loads(self._fetch("HTTP_PORT", path, data, headers))

    def admin_key(self):
        return self.exec("tokenizer", "cat", "keys/admin").strip()

    def door_metric(self, name, **labels):
        """The sum of the front door's series that have these labels."""
        families = text_string_to_metric_families(self._fetch("HTTP_PORT", "/metrics"))
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def ready_workers(self):
        return self.door_metric("kvrelay_workers", state="ready")

    def prometheus(self, path):
        return json.loads(self._fetch("PROMETHEUS_PORT", f"/api/v1/{path}"))["data"]

    def query_by_job(self, expression):
        series = self.prometheus(f"query?query={urllib.parse.quote(expression)}")["result"]
        return {each["metric"]["job"]: float(each["value"][1]) for each in series}

    def _fetch(self, port_variable, path, data=None, headers=None):
        request = urllib.request.Request(f"http://127.0.0.1:{self._ports[port_variable]}{path}", data, headers or {})
        with _http.open(request, timeout=DEADLINE_SECONDS if data else 30) as response:
            return response.read().decode()
