"""A model hub and a web server in one, on loopback."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0123456789" * 4
REPO = "someone/tiny-GGUF"
PAGE = b"<!DOCTYPE html><html><body>Sign in</body></html>"


class Hub(ThreadingHTTPServer):
    """Serves `files`, by their path in the repo, under REPO and under /files/.

    From the `healthy_reads` + 1st read of a file on, it answers with `fault`; with
    `faulty_listing`, it answers so for the list of files too.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.fault, self.healthy_reads, self.faulty_listing = None, 0, False
        self.commit = COMMIT
        self.storage = None  # another server, to which the repo's files redirect
        self.requests = []  # each one's path, and its Authorization
        self.sent_bytes = 0
        self.furthest = {}  # the end of the last byte sent, by file
        self.closing = threading.Event()


@contextmanager
def serving():
    with Hub() as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((path, self.headers["Authorization"]))
        file = re.fullmatch(rf"(/files|/{REPO}/resolve/\w+)/(.*)", path)
        hub.healthy_reads -= bool(file)
        with suppress(ConnectionError):
            if hub.fault and (hub.healthy_reads < 0 if file else hub.faulty_listing):
                self._fail(hub.fault, file and hub.files[file[2]])
            elif path == f"/api/models/{REPO}":
                siblings = [{"rfilename": name} for name in sorted(hub.files)]
                listing = {"id": REPO, "sha": hub.commit, "siblings": siblings}
                self._send(200, json.dumps(listing).encode())
            elif not (file and file[2] in hub.files):
                self._send(404)
            elif hub.storage and file[1] != "/files":
                self._send(302, Location=f"{hub.storage.url}/files/{file[2]}?signature=1")
            else:
                self._send_range(file[2])

    def _fail(self, fault, path):
        if fault == "stall":
            self.server.closing.wait()
        elif fault == "html":
            self._send(200, PAGE)
        elif fault == "no ranges":
            self._start(200, path.stat().st_size)
            with path.open("rb") as file:
                while chunk := file.read(2**16):
                    self._write(chunk)
        elif fault == "hang up":
            self.close_connection = True
        else:
            self._send(fault)

    def _send_range(self, name):
        path = self.server.files[name]
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first)
        end = first + len(body)
        self.server.furthest[name] = max(end, self.server.furthest.get(name, 0))
        span = f"bytes {first}-{end - 1}/{path.stat().st_size}"
        self._send(206, body, **{"Content-Range": span, "ETag": f'"{path.stat().st_ino}"'})

    def _send(self, status, body=b"", **headers):
        self._start(status, len(body), **headers)
        self._write(body)

    def _start(self, status, size_bytes, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": size_bytes, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _write(self, body):
        self.server.sent_bytes += len(body)
        self.wfile.write(body)

    def log_message(self, *_):
        pass
