"""Runs what `docker-compose config` describes without Docker.

Each container is a process with network and mount namespaces of its own, on a bridge that leads nowhere else. As under
Docker, a DNS server answers a service's name with the addresses of its replicas.
"""

import contextlib
import ctypes
import os
import shlex
import socket
import struct
import subprocess
import threading
import time

from tests.support.programs import wait_until

_SUBNET = "10.77.0"
_CLONE_NEWNET = 0x40000000
_OWN_ROOT = "/var/lib"  # each container has the image's own; volumes elsewhere are replaced in the command
# The image's user may read all, as this machine's Python and the test's folder may be root's. It writes only its own.
_MAY_READ = ["--clear-groups", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]


def can_make_namespaces():
    return subprocess.run("unshare --net --mount true", shell=True, capture_output=True).returncode == 0


class Network:
    def __init__(self, group):
        self.group = group
        self.addresses = {}  # by service
        self._holders = []
        self.hub = self._new_namespace()
        # Left alone, a bridge takes its ports' lowest MAC address, and earlier hosts lose DNS whenever that changes.
        bridge = "link add br0 address 02:00:00:00:00:01 type bridge"
        self._ip(self.hub, bridge, f"addr add {_SUBNET}.1/24 dev br0", "link set br0 up")
        with self.entered():
            self._dns = socket.socket(type=socket.SOCK_DGRAM)
            self._dns.bind((f"{_SUBNET}.1", 53))
        threading.Thread(target=self._answer_names, daemon=True).start()

    def add_host(self, service):
        """The pid that holds its namespace, and its address."""
        pid = self._new_namespace()
        number = len(self._holders)
        link = f"veth{number}"
        self._ip(self.hub, f"link add {link} type veth peer name eth0 netns {pid}", f"link set {link} master br0 up")
        self._ip(pid, f"addr add {_SUBNET}.{number}/24 dev eth0", "link set eth0 up")
        self.addresses.setdefault(service, []).append(f"{_SUBNET}.{number}")
        return pid, f"{_SUBNET}.{number}"

    @contextlib.contextmanager
    def entered(self):
        """Sockets and processes that this thread makes in the block are on the bridge, as Docker's host is."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as home, open(f"/proc/{self.hub}/ns/net") as hub:
            assert setns(hub.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), _CLONE_NEWNET) == 0

    def close(self):
        for holder in self._holders:
            holder.kill()
            holder.communicate()
        with contextlib.suppress(OSError):
            self._dns.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._dns.close()

    def _new_namespace(self):
        command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec sleep 3600"]
        self._holders.append(subprocess.Popen(command, stdout=subprocess.PIPE, process_group=self.group))
        assert self._holders[-1].stdout.readline()
        return self._holders[-1].pid

    def _ip(self, pid, *commands):
        subprocess.run(
            ["nsenter", f"-t{pid}", "-n", "ip", "-batch", "-"], input="\n".join(commands).encode(), check=True
        )

    def _answer_names(self):
        with contextlib.suppress(OSError, ValueError):
            while True:
                query, peer = self._dns.recvfrom(4096)
                end = query.index(0, 12) + 5  # the name's last byte, then its type and class
                known = self.addresses.get(query[13 : end - 5].decode().lower())
                found = known if known and query[end - 4 : end - 2] == b"\0\1" else []
                header = query[:2] + struct.pack("!5H", 0x8180 if known else 0x8183, 1, len(found), 0, 0)
                record = struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4)
                self._dns.sendto(header + query[12:end] + b"".join(record + socket.inet_aton(a) for a in found), peer)


class Container:
    """One replica. A service with `build` runs from `image`; the others, this machine's program of the same name."""

    def __init__(self, name, service, image, network, folder):
        self.name = name
        self._namespace, self.address = network.add_host(name)
        self._service, self._group = service, network.group
        self._log = folder / f"{name}-{self.address}.log"
        self._env, self._as_user = {"PATH": os.environ["PATH"]}, []
        words = [word.replace("$$", "$") for word in service["command"]]
        (folder / "resolv.conf").write_text(f"nameserver {_SUBNET}.1\n")
        steps = [
            ["mount", "--bind", folder / "resolv.conf", "/etc/resolv.conf"],
            ["mount", "-t", "tmpfs", "-o", "mode=755", "-", _OWN_ROOT],
            ["cp", "-a", f"{image.root}{_OWN_ROOT}/.", _OWN_ROOT],
        ]
        for volume in service["volumes"]:
            source, target = folder / volume["source"], volume["target"]  # a bind's source is absolute
            source.mkdir(exist_ok=True)
            if target.startswith(_OWN_ROOT):
                options = "bind,ro" if volume.get("read_only") else "bind"
                steps.append(["mkdir", "-p", target])
                if volume["type"] == "volume":
                    steps.append(["chown", f"--reference={target}", source])
                steps.append(["mount", "-o", options, source, target])
            else:
                words = [word.replace(f"={target}", f"={source}") for word in words]
                steps.append(["cd", source])
        if "build" in service:
            self._env = image.env | {"HOME": image.workdir, "USER": "kvrelay"} | service.get("environment", {})
            uid, gid = image.user.split(":")
            self._as_user = ["setpriv", f"--reuid={uid}", f"--regid={gid}", *_MAY_READ]
            words = self._as_user + (service["entrypoint"] or image.entrypoint) + words
            steps.append(["cd", image.workdir])
        elif words[0].startswith("-"):
            words.insert(0, name)
        self._script = " && ".join(shlex.join(map(str, step)) for step in [*steps, ["exec", *words]])

    def start(self):
        command = ["nsenter", f"-t{self._namespace}", "-n", "unshare", "--mount", "sh", "-c", self._script]
        with self._log.open("ab") as log:
            self.popen = subprocess.Popen(command, env=self._env, stdout=log, stderr=log, process_group=self._group)
        return self

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(timeout=90)

    def exec(self, *words):
        """As `docker compose exec` does."""
        network = f"--net=/proc/{self._namespace}/ns/net"  # the process itself may not have entered it yet
        command = ["nsenter", network, f"-t{self.popen.pid}", "-m", "-w", *self._as_user, *words]
        return subprocess.run(command, env=self._env, capture_output=True, text=True, timeout=120)

    def is_healthy(self):
        kind, *words = self._service["healthcheck"]["test"]
        return self.exec(*(words if kind == "CMD" else ["sh", "-c", *words])).returncode == 0

    def wait_healthy(self):
        def healthy():
            assert self.popen.poll() is None, f"{self.name} exited:\n{self.log_text()[-4000:]}"
            return self.is_healthy() or time.sleep(0.5)

        wait_until(healthy, f"{self.name} to be healthy (see {self._log})", seconds=240)

    def log_text(self):
        return self._log.read_text(errors="replace")


@contextlib.contextmanager
def compose_up(services, image, network, folder, scale):
    """Starts each service once its `depends_on` holds. Yields the healthy containers, by service."""
    running = {}

    def start(name):
        if name in running:
            return
        for other, need in services[name].get("depends_on", {}).items():
            start(other)
            if need["condition"] == "service_healthy":
                running[other][0].wait_healthy()
            elif need["condition"] == "service_completed_successfully":
                assert running[other][0].popen.wait(timeout=60) == 0, running[other][0].log_text()
        replicas = range(scale.get(name, 1))
        running[name] = [Container(name, services[name], image, network, folder).start() for _ in replicas]

    try:
        for name in services:
            start(name)
        for name in (name for name in services if "healthcheck" in services[name]):
            for container in running[name]:
                container.wait_healthy()
        yield running
    finally:
        for container in (container for replicas in running.values() for container in replicas):
            container.popen.kill()
            container.popen.wait()
