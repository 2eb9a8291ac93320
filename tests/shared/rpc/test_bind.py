import errno
import os
import platform
import socket

import pytest

from kvrelay.shared.errors import StartupError
from kvrelay.shared.rpc.server import bind

LINUX, WSL = "6.8.0-generic", "6.6.87.2-microsoft-standard-WSL2"


@pytest.mark.parametrize(
    ("number", "port", "kernel", "advice"),
    [
        (errno.EADDRINUSE, 50051, LINUX, r"lsof -i :50051.* another port with --port$"),
        (errno.EADDRINUSE, 50051, WSL, r"--port\. Windows also reserves ports.*excludedportrange"),
        (errno.EACCES, 50051, WSL, r"denied; choose another port with --port\. Windows"),
        (errno.EACCES, 80, LINUX, "below 1024 need root"),
        (errno.EADDRNOTAVAIL, 50051, LINUX, "--host must be an address of this machine"),
    ],
)
def test_a_port_that_cannot_be_bound_gets_advice_for_its_cause(monkeypatch, number, port, kernel, advice):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(socket, "create_server", refuse)
    monkeypatch.setattr(platform, "release", lambda: kernel)
    with pytest.raises(StartupError, match=advice):
        bind("127.0.0.1", port, "--port")
