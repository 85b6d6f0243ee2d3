"""Many requests at once on a real deployment, good and bad. MUSTER_SOAK_REQUESTS=10000 runs the full round."""

import asyncio
import collections
import contextlib
import gc
import json
import os
import random
from urllib.parse import urlsplit

import psutil
import pytest
import tokenizers

from tests.front.harness import HELLO, posted, request_bytes
from tests.support.checkpoints import golden, tiny_checkpoint
from tests.support.deployments import deploy, wait_for

REQUESTS = int(os.environ.get("MUSTER_SOAK_REQUESTS", "1200"))
AT_ONCE = 256
MODEL = "deepseek_v32"
BAD_BODIES = [b"{", b'{"prompt": [999]}', b'{"prompt": ""}', b'{"prompt": "a", "max_tokens": 99999}', b"\xff"]


@pytest.fixture
def folder(tmp_path):
    """The tiny checkpoint, with a token for each byte."""
    for file in tiny_checkpoint(MODEL).iterdir():
        (tmp_path / file.name).symlink_to(file)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return tmp_path


class Crowd:
    """Clients on bare connections, which cost little and can leave at any point."""

    def __init__(self, url):
        self.address = urlsplit(url).hostname, urlsplit(url).port
        self._draw = random.Random(0)
        self._prompt, self._answer = golden(MODEL)[0]
        self.done = collections.Counter()

    async def send(self, count):
        kinds = [self.checked, self.streamed, self.bad, self.leaves_at_once, self.leaves_in_mid_stream]
        queue = iter(self._draw.choices(kinds, weights=[2, 3, 2, 2, 1], k=count))

        async def client():
            for kind in queue:
                await asyncio.wait_for(kind(), 120)
                self.done[kind.__name__] += 1

        await asyncio.gather(*(client() for _ in range(AT_ONCE)))

    @contextlib.asynccontextmanager
    async def _post(self, path, body):
        reader, writer = await asyncio.open_connection(*self.address)
        with contextlib.closing(writer):
            writer.write(request_bytes(path, body if isinstance(body, bytes) else json.dumps(body).encode()))
            yield reader

    async def checked(self):
        count = self._draw.randint(1, 4)
        body = {"prompt": self._prompt, "max_tokens": count, "temperature": 0, "return_token_ids": True}
        async with self._post("/v1/completions", body) as reader:
            assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
            await reader.readuntil(b'"token_ids":')
            assert json.loads(await reader.readuntil(b"]")) == self._answer[:count]

    async def streamed(self):
        body = {"messages": HELLO, "max_tokens": 3, "n": self._draw.randint(1, 2), "stop": ["a", "bc"], "stream": True}
        async with self._post("/v1/chat/completions", body | {"seed": self._draw.getrandbits(70)}) as reader:
            stream = await reader.readuntil(b"data: [DONE]")
            assert stream.count(b'"finish_reason":"') == body["n"], stream

    async def bad(self):
        async with self._post("/v1/completions", self._draw.choice(BAD_BODIES)) as reader:
            assert await reader.readline() == b"HTTP/1.1 400 Bad Request\r\n"

    async def leaves_at_once(self):
        async with self._post("/v1/completions", {"prompt": str(self._draw.random()), "max_tokens": 4000}):
            await asyncio.sleep(self._draw.choice([0, 0.01, 0.2]))

    async def leaves_in_mid_stream(self):
        body = {"text": str(self._draw.random()), "sampling_params": {"max_new_tokens": 4000}, "stream": True}
        async with self._post("/generate", body) as reader:
            await reader.readuntil(b'"output_ids"')


@pytest.mark.thorough
@pytest.mark.timeout(300 + REQUESTS // 10)
def test_a_soak_ends_with_no_page_held_and_flat_memory(folder, caplog):
    with deploy(folder, max_total_tokens=8192) as deployment:
        crowd = Crowd(deployment.url)

        def idle():
            status = deployment.status()
            (replica,) = status.replicas
            return status.running == status.waiting == replica.requests == replica.kv_tokens_used == 0

        def after(count):
            """The objects of this process, which holds the front, and the MiB of it and of the rank."""
            asyncio.run(crowd.send(count))
            wait_for(lambda: deployment.status().ranks[0].heartbeat_age_s < 0.1 and idle(), what="idleness")
            gc.collect()
            pids = os.getpid(), deployment.status().ranks[0].pid
            return len(gc.get_objects()), *(psutil.Process(pid).memory_info().rss / 2**20 for pid in pids)

        with posted(crowd.address, "/generate", {"text": "a", "sampling_params": {"max_new_tokens": 4000}}):
            wait_for(lambda: deployment.status().replicas[0].kv_tokens_used, what="a held page to show")
        warm, end = after(REQUESTS * 2 // 5), after(REQUESTS - REQUESTS * 2 // 5)
        print(f"{dict(crowd.done)}; objects, front MiB, rank MiB: warm {warm}, at the end {end}")
        assert (crowd.done.total(), deployment.status().restarts) == (REQUESTS, 0)
        assert end[0] - warm[0] < 300  # fewer than one for each request
        assert end[1] - warm[1] < 16
        assert end[2] - warm[2] < 64  # the allocator keeps what the largest batch so far has needed
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
