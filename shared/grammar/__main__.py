"""The fork server: `python -m kvrelay.shared.grammar FD MODEL [REVISION]`. A worker starts it."""

import socket
import sys

from kvrelay.shared.grammar.children import serve_forks

if __name__ == "__main__":
    descriptor, model, *revision = sys.argv[1:]
    serve_forks(socket.socket(fileno=int(descriptor)), model, revision[0] if revision else None)
