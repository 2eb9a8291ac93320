"""A real Redis server, or a real three-node cluster, on loopback."""

import contextlib
import socket
import subprocess
import threading
import time
from pathlib import Path
from urllib.parse import quote

import redis

from kvrelay.launcher.group import doomed_group
from tests.support.programs import Program, free_port, require_program, wait_until


class RedisServer(Program):
    """Running inside the `with` block. It keeps its port across restarts, and loses its data."""

    def __init__(self, folder, *args, password=None, tls=False):
        self._program = require_program("redis-server")
        self.port = free_port()
        self._folder = Path(folder) / f"redis-{self.port}"
        self._folder.mkdir(parents=True)
        self._args = ["--bind", "127.0.0.1", "--save", "", "--dir", self._folder, *args]
        self._args += ["--requirepass", password] if password else []
        location = (f":{quote(password, safe='')}@" if password else "") + f"127.0.0.1:{self.port}"
        if tls:
            self._args += ["--port", 0, "--tls-port", self.port, *self._make_certificates()]
            self.url = f"rediss://{location}?ssl_ca_certs={self._folder / 'ca.pem'}"
        else:
            self._args += ["--port", self.port]
            self.url = f"redis://{location}"
        self.client = redis.Redis.from_url(self.url, socket_timeout=30)
        self._exits = contextlib.ExitStack()

    def __enter__(self):
        self._group = self._exits.enter_context(doomed_group())
        self._exits.callback(self.kill)
        self._exits.callback(self.client.close)
        return self.start().wait_ready()

    def __exit__(self, *_):
        self._exits.close()

    def start(self):
        with (self._folder / "log").open("ab") as log:
            command = [self._program, *map(str, self._args)]
            self.popen = subprocess.Popen(command, stdout=log, stderr=log, process_group=self._group)
        return self

    def wait_ready(self):
        def answers():
            assert self.running, (self._folder / "log").read_text()
            with contextlib.suppress(redis.ConnectionError):
                return self.client.ping()

        wait_until(answers, "Redis to answer")
        return self

    def page_names(self):
        return self.client.keys("kvrelay:page:*")

    def _make_certificates(self):
        import trustme

        authority, ca, pair = trustme.CA(), self._folder / "ca.pem", self._folder / "server.pem"
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
        return ["--tls-cert-file", pair, "--tls-key-file", pair, "--tls-ca-cert-file", ca, "--tls-auth-clients", "no"]


class DistantRedis:
    """A way to a local server on which whatever is sent arrives `delay` seconds later."""

    def __init__(self, server):
        self.delay = 0.0
        self._server_port = server.port
        self._listener = socket.create_server(("127.0.0.1", free_port()))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._server_port))
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target, is_delayed):
        with source, contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 22):
                time.sleep(self.delay if is_delayed else 0)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def redis_cluster(folder, password=None):
    """Yields the three nodes. Any one's `url` leads to the whole cluster."""
    with contextlib.ExitStack() as exits:
        bus_ports = [free_port() for _ in range(3)]
        nodes = [
            exits.enter_context(
                RedisServer(folder, "--cluster-enabled", "yes", "--cluster-port", port, password=password)
            )
            for port in bus_ports
        ]
        for index, (node, slots) in enumerate(zip(nodes, [(0, 5460), (5461, 10922), (10923, 16383)], strict=True)):
            node.client.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
            for other, bus_port in zip(nodes[:index], bus_ports, strict=False):
                node.client.execute_command("CLUSTER MEET", "127.0.0.1", other.port, bus_port)
        wait_until(lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes), "the cluster")
        yield nodes
