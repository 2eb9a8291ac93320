import subprocess
import sys

SCRIPT = """
import resource, socket
from kvrelay.shared.runtime.sockets import allow_sockets

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 600))
print(allow_sockets(100), len([socket.socket() for _ in range(100)]), allow_sockets(1000))
"""


def test_the_limit_on_open_files_is_raised_as_far_as_it_may_be():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT]).split() == [b"100", b"100", b"344"]
