"""A model hub and a web server in one, on loopback."""

import hashlib
import json
import re
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, quote, unquote, urlsplit

from huggingface_hub import constants

COMMIT = "0123456789" * 4
REPO = "someone/tiny-GGUF"
PAGE = b"<!DOCTYPE html><html><body>Sign in</body></html>"


def sha256_of(name):
    return hashlib.sha256(name.encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    """Serves `files`, by their path in the repo, under REPO and under /files/.

    The repo's files redirect to a link that is signed for the range that was asked for, and for no
    other. From the `healthy_reads` + 1st read of a file on, it answers with `fault`; with
    `faulty_listing`, it answers so for the list of files too.
    """

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files = {}
        self.fault, self.healthy_reads, self.faulty_listing = None, 0, False
        self.commit = COMMIT
        self.storage = self  # the server that the signed links lead to
        self.signs_range = True
        self.refuses_other_range = True  # or else sends the one that the link is signed for
        self.token = None  # that a gated repo's files take
        self.is_private = False  # so that its list of files takes the token too
        self.refuses_tokens = False  # as it does one that has been revoked
        self.page_entries = 1000
        self.requests = []  # each one's path, and its Authorization
        self.sent_bytes = 0
        self.furthest = {}  # the end of the last byte sent, by file
        self.closing = threading.Event()


@contextmanager
def serving(tls=None):
    with Hub(tls) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()


@contextmanager
def as_the_hub(monkeypatch, folder, downloads):
    """The hub of this process and its workers. `folder` gets fitcheck's cache and any login."""
    with serving() as hub:
        hub.cache = folder / "cache"
        for name in ("MODEL_ENDPOINT", "LLAMA_ARG_OFFLINE", "HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(folder / "hf"))
        monkeypatch.setenv("LLAMA_CACHE", str(downloads))
        monkeypatch.setenv("FITCHECK_CACHE", str(hub.cache))
        # The client read its variables when it was imported.
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(folder / "hf" / "token"))
        yield hub


@contextmanager
def over_https(model, folder):
    """A hub with a certificate of its own. Yields the flags and variables that download `model`."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = ["openssl", "req", "-x509", "-noenc", "-newkey", "rsa:2048", "-subj", "/CN=127.0.0.1"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(request, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving(tls) as hub:
        hub.files, hub.signs_range = {"tiny-Q8_0.gguf": model}, False
        variables = {"MODEL_ENDPOINT": hub.url, "SSL_CERT_FILE": str(certificate)}
        variables |= {"LLAMA_CACHE": str(folder / "downloads"), "HF_HOME": str(folder / "home")}
        yield ("-hf", f"{REPO}:Q8_0"), variables


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        path, asked = unquote(url.path), self.headers["Range"] or "all"
        signed_for = parse_qs(url.query).get("for", ["all"])[0]
        hub.requests.append((path, self.headers["Authorization"]))
        file = re.fullmatch(rf"(/files|/{REPO}/resolve/\w+)/(.*)", path)
        is_read = bool(file) and file[1] == "/files"
        is_guarded = hub.token and (file or hub.is_private)
        is_guarded = not is_read and (
            is_guarded or (hub.refuses_tokens and "Authorization" in self.headers)
        )
        with suppress(ConnectionError):
            if is_guarded and self.headers["Authorization"] != f"Bearer {hub.token}":
                self._send(401)
            elif hub.fault and hub.faulty_listing and not file:
                self._fail(hub.fault, None)
            elif path == f"/api/models/{REPO}/refs":
                branches = {"old": "e" * 40, "main": hub.commit}.items()
                refs = {"branches": [{"name": n, "targetCommit": c} for n, c in branches]}
                self._send(200, json.dumps(refs).encode())
            elif self.path == f"/api/models/{REPO}/tree/{hub.commit}?recursive=true":
                self._send_tree()
            elif not (file and file[2] in hub.files):
                self._send(404)
            elif not is_read:
                signed = quote(asked) if hub.signs_range else "all"
                self._send(302, Location=f"{hub.storage.url}/files/{quote(file[2])}?for={signed}")
            elif signed_for not in ("all", asked) and hub.refuses_other_range:
                self._send(403, b"Auth failed: invalid range")
            elif hub.fault and hub.healthy_reads <= 0:
                self._fail(hub.fault, hub.files[file[2]])
            else:
                hub.healthy_reads -= 1
                self._send_file(file[2], asked if signed_for == "all" else signed_for)

    do_HEAD = do_GET

    def _send_tree(self):
        names, limit = sorted(self.server.files), self.server.page_entries
        folders = sorted({str(PurePosixPath(name).parent) for name in names} - {"."})
        entries = [{"type": "directory", "path": folder} for folder in folders]
        entries += [{"type": "file", "path": n, "lfs": {"oid": sha256_of(n)}} for n in names]
        link = f'<{self.server.url}{self.path}&cursor=1>; rel="next"'
        more = {"Link": link} if len(entries) > limit else {}
        self._send(200, json.dumps(entries[:limit]).encode(), **more)

    def _fail(self, fault, path):
        if fault == "stall":
            self.server.closing.wait()
        elif fault == "html":
            self._send(200, PAGE)
        elif fault == "no ranges":
            self._send_whole(path)
        elif fault == "hang up":
            self.close_connection = True
        else:
            self._send(fault)

    def _send_whole(self, path):
        self._start(200, path.stat().st_size)
        with path.open("rb") as file:
            while self.command == "GET" and (chunk := file.read(2**16)):
                self._write(chunk)

    def _send_file(self, name, span):
        path = self.server.files[name]
        if span == "all":
            self._send_whole(path)
            return
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", span).groups())
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first)
        end = first + len(body)
        self.server.furthest[name] = max(end, self.server.furthest.get(name, 0))
        span = f"bytes {first}-{end - 1}/{path.stat().st_size}"
        self._send(206, body, **{"Content-Range": span, "ETag": f'"{path.stat().st_ino}"'})

    def _send(self, status, body=b"", **headers):
        self._start(status, len(body), **headers)
        self._write(body if self.command == "GET" else b"")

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
