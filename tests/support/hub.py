"""A model hub with one repository, served from a folder, that can misbehave as real ones do."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

REPO, COMMIT = "acme/tiny", "c0ffee" + "0" * 34


class Transfer(NamedTuple):
    client: str
    name: str
    start: int


class Hub:
    """For use in `with`. Its attributes may be changed at any time; they bear on safetensors files alone."""

    def __init__(self, folder, host="127.0.0.1", token=None):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.token = token
        self.requests = 0
        self.transfers = []
        self.hang_at = None  # the offset at which a transfer stands still, until `release`
        self.spared = ()  # the files that never do
        self.drop_after = None  # the bytes after which each connection breaks
        self.pause_s = 0  # before each sixteenth of a file
        self.corrupt = False
        self.ranges = True
        self.outage = lambda method, name: False  # for any file: whether to answer 503
        self.xet_token_requests = None  # a list, to offer the shards over Xet; tokens for it are refused
        self._released = threading.Event()
        self._server = ThreadingHTTPServer((host, 0), _Handler)
        self._server.hub = self
        self._server.handle_error = lambda *_: None  # clients are killed in mid-transfer
        self.environment = {"HF_ENDPOINT": f"http://{host}:{self._server.server_port}", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def shards(self):
        return sorted(name for name in self.files if name.startswith("model-"))

    def release(self):
        self.hang_at = None
        self._released.set()

    def close(self):
        self.release()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self._begin()

    def do_GET(self):
        if (found := self._begin()) is None:
            return
        hub, (name, start) = self.server.hub, found
        body = hub.files[name]
        if not name.endswith(".safetensors"):
            self.wfile.write(body[start:])
            return
        hub.transfers.append(Transfer(self.client_address[0], name, start))
        body, hang_at = body[:-1] + b"?" if hub.corrupt else body, name not in hub.spared and hub.hang_at
        end = min(len(body), hang_at or len(body), start + (hub.drop_after or len(body)))
        for offset in range(start, end, step := len(body) // 16):
            threading.Event().wait(hub.pause_s)
            self.wfile.write(body[offset : min(offset + step, end)])
        if hang_at:
            hub._released.wait(120)

    def _begin(self):
        hub, name = self.server.hub, self.path.split("/", 5)[-1]
        hub.requests += 1
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._headers(401, {"Content-Length": 0})
        if hub.outage(self.command, name):
            return self._headers(503, {"Content-Length": 0})
        if "/xet-read-token/" in self.path:
            hub.xet_token_requests.append(self.path)
            return self._headers(403, {"Content-Length": 0})
        if not self.path.startswith(f"/{REPO}/resolve/") or name not in hub.files:
            return self._headers(404, {"X-Error-Code": "EntryNotFound", "Content-Length": 0})
        body, wanted = hub.files[name], self.headers["Range"] if hub.ranges else None
        start = int(wanted.removeprefix("bytes=").removesuffix("-")) if wanted else 0
        digest = hashlib.sha256(body) if name.endswith(".safetensors") else hashlib.sha1(body)
        headers = {"ETag": f'"{digest.hexdigest()}"', "Content-Length": len(body) - start}
        if hub.xet_token_requests is not None and name.endswith(".safetensors"):
            route = f"{hub.environment['HF_ENDPOINT']}/api/models/{REPO}/xet-read-token/{COMMIT}"
            headers |= {"X-Xet-Hash": digest.hexdigest(), "X-Xet-Refresh-Route": route}
        self._headers(206 if wanted else 200, headers)
        return name, start

    def _headers(self, status, headers):
        self.send_response(status)
        for name, value in ({"X-Repo-Commit": COMMIT} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
