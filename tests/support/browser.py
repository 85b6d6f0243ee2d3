"""Headless Chromium, driven over its DevTools pipe."""

import base64
import contextlib
import itertools
import json
import os
import select
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.deployments import wait_for
from tests.support.needs import need_program

_QUIET = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


class Browser:
    """One tab. `troubles` holds its uncaught exceptions and what its content policy refused."""

    def __init__(self, width=1280, height=800):
        self._profile = tempfile.TemporaryDirectory(prefix="muster-test-", ignore_cleanup_errors=True)
        flags = ["--headless", "--disable-gpu", "--remote-debugging-pipe", f"--user-data-dir={self._profile.name}"]
        flags += [*_QUIET.split(), "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        # It reads descriptor 3 and writes descriptor 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", need_program("chromium"), *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._process = subprocess.Popen(command, start_new_session=True, **pipes)
        self._ids, self._unread, self._session, self.troubles = itertools.count(1), b"", None, []
        self._prompts = []
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        self.call("Runtime.enable")
        self.call("Log.enable")
        self.resize(width, height)

    def call(self, method, **params):
        sent = self._send(method, **params)
        while (reply := self._read()).get("id") != sent:
            self._on_event(reply.get("method"), reply.get("params", {}))
        assert "error" not in reply, reply
        return reply["result"]

    @contextlib.contextmanager
    def cancelling_prompts(self):
        """Yields a list of the URLs for which a password was asked."""
        self._prompts = []
        self.call("Fetch.enable", handleAuthRequests=True)
        yield self._prompts
        self.call("Fetch.disable")

    def open(self, url):
        self.call("Page.navigate", url=url)

    def resize(self, width, height, scale=1):
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=scale, mobile=False
        )

    def value(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(each => each.textContent)")

    def shows(self, text):
        wait_for(lambda: text in (self.value("document.body.innerText") or ""), 60, f"{text!r} on the page")

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)  # the session that was made for it
        self._process.communicate()
        self._profile.cleanup()

    def _send(self, method, **params):
        message = {"id": next(self._ids), "method": method, "params": params}
        message |= {"sessionId": self._session} if self._session else {}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        return message["id"]

    def _on_event(self, method, params):
        if method == "Runtime.exceptionThrown" or params.get("entry", {}).get("source") == "security":
            self.troubles.append(params)
        elif method == "Fetch.requestPaused":
            self._send("Fetch.continueRequest", requestId=params["requestId"])
        elif method == "Fetch.authRequired":
            self._prompts.append(params["request"]["url"])
            answer = {"response": "CancelAuth"}
            self._send("Fetch.continueWithAuth", requestId=params["requestId"], authChallengeResponse=answer)

    def _read(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], 120)[0], "Chromium does not answer"
            data = self._process.stdout.read(1 << 20)
            assert data, "Chromium has ended"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
