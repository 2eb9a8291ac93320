"""A stand-in for the Hugging Face hub on loopback, which serves one repository and can fall silent."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockHub(ThreadingHTTPServer):
    """`files` maps names to bytes. While `is_silent`, it accepts requests and never answers them. It sends half of
    each file in `stalled`, and then nothing."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.commit = files, "a" * 40
        self.is_silent, self.stalled = False, set()
        self.requests = []
        self.closing = threading.Event()

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        with self:
            try:
                yield self
            finally:
                self.closing.set()
                self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        if hub.is_silent:
            hub.closing.wait()
        elif "/resolve/" in path:
            name = path.partition(f"/resolve/{hub.commit}/")[2]
            self._send(hub.files[name], stalls=name in hub.stalled)
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(data), "oid": _etag(data)} for n, data in hub.files.items()]
            self._send(json.dumps(tree).encode())
        else:
            info = {"id": "acme/tiny", "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            self._send(json.dumps(info).encode())

    def do_HEAD(self):
        self.do_GET()

    def _send(self, body, stalls=False):
        self.send_response(200)
        for name, value in {
            "Content-Length": len(body),
            "ETag": _etag(body),
            "X-Repo-Commit": self.server.commit,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if stalls else body)
            if stalls:
                self.server.closing.wait()

    def log_message(self, *_):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()
