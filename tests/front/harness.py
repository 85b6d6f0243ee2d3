"""The real front on a real uvicorn, over an engine that plays scripted tokens."""

import asyncio
import contextlib
import json
import socket
import threading
import warnings
from pathlib import Path

import httpx
import openai
from huggingface_hub import try_to_load_from_cache

from muster.configs.geometry import Geometry, GroupedAttention, Rope
from muster.configs.server import ServerSettings
from muster.front.app import build_app
from muster.front.generation import Generator, Served
from muster.front.http.server import HttpServer
from muster.protocol.requests import Token
from muster.system.network import bind
from tests.support.needs import lacking

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL = "org/model"
EOS = 2
HANG = object()  # in a script: no further token ever comes
HELLO = [{"role": "user", "content": "Hello"}]


def smollm_folder():
    file = try_to_load_from_cache(SMOLLM, "tokenizer.json")
    if not isinstance(file, str):
        lacking(f"{SMOLLM} is not in the hub cache")
    return Path(file).parent


def geometry(model_type="llama", vocab=49152):
    attention = GroupedAttention(heads=1, kv_heads=1, head_dim=8)
    sizes = {"hidden": 8, "layers": 1, "mlp_width": 8, "norm_eps": 1e-5, "max_positions": 4096}
    return Geometry(model_type=model_type, vocab=vocab, attention=attention, rope=Rope(theta=1e4), **sizes)


class ScriptedStream:
    cached, is_aborted = 0, False

    def __init__(self, script, sampling, batch):
        self._script, self._sampling, self._batch = script, sampling, batch
        self.closed = False

    async def __aiter__(self):
        sampling, tokens = self._sampling, []
        for count, item in enumerate(self._script, 1):
            if item is HANG:
                await asyncio.Event().wait()
            if isinstance(item, Exception):
                raise item
            finish = "stop" if item in sampling.stop_ids else "length" if count == sampling.max_tokens else None
            best = tuple((100 + rank, -1.0 - rank) for rank in range(sampling.logprobs or 0))
            tokens.append(Token(0, item, finish, None if sampling.logprobs is None else -count / 4, best))
            if finish or len(tokens) == self._batch:
                yield tokens
                if finish:
                    return
                tokens = []
                await asyncio.sleep(0)

    def close(self, finished=False):
        self.closed = True


class ScriptedEngine:
    """Each request plays the next of `scripts`, which holds ids, HANG or an exception; the last one is repeated."""

    def __init__(self, *scripts, batch=1):
        self.reset(*scripts, batch=batch)

    def reset(self, *scripts, batch=1):
        self.scripts, self.batch = list(scripts or [[EOS]]), batch
        self.max_request_tokens = 4096
        self.refusal = None
        self.requests, self.streams = [], []

    def open(self, requests):
        if self.refusal:
            raise self.refusal
        scripts = [self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0] for _ in requests]
        streams = [ScriptedStream(script, one, self.batch) for script, (_, one) in zip(scripts, requests, strict=True)]
        self.requests += requests
        self.streams += streams
        return streams

    @property
    def open_streams(self):
        return sum(not stream.closed for stream in self.streams)


class OneModel:
    def __init__(self, served):
        self._served = served

    def attend(self):
        return contextlib.nullcontext(self._served)

    async def relays(self):
        return False

    async def listed(self):
        return self._served


class Front:
    def __init__(self, text, host="127.0.0.1", **settings):
        self.engine, self.text = ScriptedEngine(), text
        server = ServerSettings(**settings)
        names = (MODEL, *server.served_model_aliases)
        self.app = build_app(OneModel(Served(names, Generator(self.engine, text, geometry()))), server, "token")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        listener = bind(host, 0)
        self.address = listener.getsockname()[:2]
        self.server = HttpServer(self.app, listener)
        self.run(self.server.start())
        self.http = httpx.Client(base_url=self.server.url, timeout=20, trust_env=False, verify=False)
        self.client = client_for(self.server.url, settings.get("api_key", "unused"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.client.close()
        self.run(self.server.stop(1))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(10)
        self._loop.close()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(20)

    def say(self, *replies):
        """The model's next answers, each followed by the end-of-sequence token."""
        self.engine.reset(*([*self.text.tokenizer.encode(reply), EOS] for reply in replies))

    def complete(self, prompt="Hello", **options):
        return complete(self.client, **{"model": MODEL, "prompt": prompt, **options})

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model=MODEL, messages=messages, **options)

    @property
    def last_prompt(self):
        return self.text.tokenizer.decode(self.engine.requests[-1][0])

    def posted(self, path, body):
        return posted(self.address, path, body)


@contextlib.contextmanager
def posted(address, path, body):
    """A connection that has sent a request and reads nothing."""
    with socket.create_connection(address, timeout=10) as connection:
        connection.sendall(request_bytes(path, json.dumps(body).encode()))
        yield connection


def request_bytes(path, body):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def client_for(url, key="unused"):
    direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120, http_client=direct)


def anthropic_for(url, key="unused"):
    import anthropic  # slow to load, and few tests need it

    direct = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=120, http_client=direct)


def complete(client, **options):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI's own route is on its way out
        return client.completions.create(**options)


def events(response):
    """The events of a finished stream."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *lines, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error
