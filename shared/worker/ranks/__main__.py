"""A follower's process. Rank 0 passes its rank and its pipes' file descriptors, and holds its standard input."""

import os
import socket
import sys
import threading

from kvrelay.shared.parallel.pipe import RankPipe, RankPipes


def _exit_with_rank_0() -> None:
    os.read(0, 1)  # Nothing is ever written, and the kernel closes the pipe however rank 0 ends.
    os._exit(0)


def _main() -> None:
    threading.Thread(target=_exit_with_rank_0, name="lifeline", daemon=True).start()
    # The import waits until the lifeline runs, because torch takes seconds to load.
    from kvrelay.shared.worker.ranks.follower import follow

    rank, *fds = map(int, sys.argv[1:])
    follow(rank, RankPipes(*(RankPipe(socket.socket(fileno=fd)) for fd in fds)))


if __name__ == "__main__":
    _main()
