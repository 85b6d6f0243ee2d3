"""An OpenAI-compatible server with set delays, and with the habits of servers that are not muster."""

import contextlib
import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TEMPLATE_TOKENS = 7


@dataclass
class OddServer:
    first_token_s: float = 0
    token_s: float = 0
    tokens_a_chunk: int = 1
    tokens_a_word: int = 1
    ends_after: int | None = None  # tokens, unless ignore_eos is set
    refuses: tuple[str, ...] = ()  # any body that has one of these words
    most_words: int = 1 << 30  # of a prompt
    models: tuple[str, ...] | None = ("mock",)
    routes: tuple[str, ...] = ("/v1/completions", "/v1/chat/completions")
    key: str | None = None
    tls: object = None
    gathers: int = 1  # a measured request waits until this many are open
    acts: dict[int, str] = field(default_factory=dict)  # what goes wrong with the measured requests, by their place

    def __post_init__(self):
        self.bodies, self.open, self.most_open = [], 0, 0  # all but the small probes, so the warm-up is first
        self.lock, self.closing, self.crowd = threading.Lock(), threading.Event(), threading.Barrier(self.gathers)

    def __enter__(self):
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.odd = self
        if self.tls:
            self._http.socket = self.tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"http{'s' if self.tls else ''}://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def event(self, value):
        self.wfile.write(b": still here\r\n\r\ndata:%b\r\n\r\n" % json.dumps(value).encode())

    def do_GET(self):
        odd, given = self.server.odd, self.headers["Authorization"]
        if odd.key and given != f"Bearer {odd.key}":
            self.answer(401, {"error": {"message": f"Incorrect key: {given}"}})
        elif odd.models is None or self.path != "/v1/models":
            self.answer(404, {"detail": "Not Found"})
        else:
            self.answer(200, {"data": [{"id": name} for name in odd.models]})

    def do_POST(self):
        odd, body = self.server.odd, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path not in odd.routes:
            return self.answer(404, {"detail": "Not Found"})
        if any(f'"{word}"' in json.dumps(body) for word in odd.refuses) or isinstance(body.get("prompt"), list):
            return self.answer(422, {"detail": "No."})
        if len(body.get("prompt", "").split()) > odd.most_words:
            return self.answer(400, {"detail": "Too long."})
        limit, place = body.get("max_tokens") or body["max_completion_tokens"], -1
        with odd.lock:
            if limit > 2:
                place = len(odd.bodies) - 1
                odd.bodies.append(body)
            odd.open += 1
            odd.most_open = max(odd.most_open, odd.open)
        if place >= 0:
            odd.crowd.wait(60)
        with odd.lock:
            odd.open -= 1
        with contextlib.suppress(OSError):
            return self.generate(odd, body, limit, odd.acts.get(place))

    def generate(self, odd, body, limit, act):
        if act == "busy":
            return self.answer(429, {"message": f"\x1b[2JBusy; request {time.monotonic_ns()}"})
        self.send_response(200)
        self.end_headers()
        chat, options = "messages" in body, body.get("stream_options", {})
        words = len((" ".join(each["content"] for each in body["messages"]) if chat else body["prompt"]).split())
        usage = {"prompt_tokens": words * odd.tokens_a_word + TEMPLATE_TOKENS * chat, "completion_tokens": 0}
        running = {"usage": usage} if options.get("continuous_usage_stats") else {}
        if chat:
            self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}], **running})
        total = limit if body.get("ignore_eos") else min(limit, odd.ends_after or limit)
        time.sleep(odd.first_token_s)
        for start in range(0, total, odd.tokens_a_chunk):
            time.sleep(odd.token_s * odd.tokens_a_chunk if start else 0)
            usage["completion_tokens"] = min(total, start + odd.tokens_a_chunk)
            self.event({"choices": [{"delta": {"content": "a"}} if chat else {"text": "a"}], **running})
            if act == "errs":
                return self.event({"error": {"message": "out of memory"}})
            if act == "hangs":
                return odd.closing.wait(120)
            if act == "breaks":
                return None
        self.event({"choices": [{"finish_reason": "length" if total == limit else "stop"}], **running})
        if options.get("include_usage"):
            self.event({"choices": [], "usage": usage})
        return self.wfile.write(b"data: [DONE]\r\n\r\n")
