"""Streaming requests that stay open while a test does something to their server."""

import contextlib
import json
import threading

import httpx

from tests.support.deployments import NO_TLS, wait_for

_MOST_STREAMS = 20_000


def get(url, **options):
    return httpx.get(url, **NO_TLS | {"timeout": 60} | options)


class Stream:
    """A completion, greedy unless `fields` say otherwise, read by a thread of its own."""

    def __init__(self, url, prompt, max_tokens, *, headers=None, **fields):
        self.tokens, self.status, self.error, self.finished = [], None, None, False
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        body |= {"ignore_eos": True, "return_token_ids": True} | fields
        self._thread = threading.Thread(target=self._read, args=(url, body, headers), daemon=True)
        self._thread.start()

    def under_way(self, tokens=2):
        wait_for(lambda: len(self.tokens) >= tokens or not self._thread.is_alive(), 120, "a stream's first tokens")
        assert self.error is None and not self.finished
        return self

    def ended(self, timeout_s=120):
        self._thread.join(timeout_s)
        assert not self._thread.is_alive(), "the request hangs"
        return self

    def result(self):
        assert self.ended().error is None and self.finished
        return self.tokens

    def _read(self, url, body, headers):
        try:
            with httpx.stream(
                "POST", f"{url}/v1/completions", json=body, headers=headers, timeout=180, **NO_TLS
            ) as reply:
                self.status = reply.status_code
                for line in filter(None, reply.iter_lines()):
                    if line == "data: [DONE]":
                        self.finished = self.error is None
                    elif "error" in (event := json.loads(line.removeprefix("data: "))):
                        self.error = event["error"]
                    else:
                        self.tokens += event["choices"][0]["token_ids"]
        except httpx.HTTPError as error:
            self.error = {"code": "connection", "message": repr(error)}


class Load:
    """Clients that stream one prompt again and again, for as long as the `with` block lasts."""

    def __init__(self, url, prompt, max_tokens, clients=3, around=contextlib.nullcontext, **fields):
        self.streams, self._over = [], threading.Event()

        def client():
            with around():
                for _ in range(_MOST_STREAMS):
                    if not self._over.is_set():
                        self.streams.append(Stream(url, prompt, max_tokens, **fields).ended(180))
                        self._over.wait(0.02)

        self._threads = [threading.Thread(target=client, daemon=True) for _ in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self.goes_on()

    def __exit__(self, *_):
        self._over.set()
        for thread in self._threads:
            thread.join(180)
            assert not thread.is_alive(), "a request hangs"

    def goes_on(self):
        count = len(self.streams) + 2 * len(self._threads)
        wait_for(lambda: len(self.streams) >= count, 180, "more answers")
        return self

    def answers(self):
        """The different ones. No request may have failed."""
        failed = [(stream.status, stream.tokens, stream.error) for stream in self.streams if not stream.finished]
        assert not failed, failed
        return {tuple(stream.tokens) for stream in self.streams}
