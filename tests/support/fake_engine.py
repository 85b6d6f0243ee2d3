"""A small server that takes SGLang's and vLLM's command lines, and can be made to fail. It imports nothing of muster's.

Each token follows from all ids before it, so a continuation from the wrong ids shows. In its `--folder`, it notes
its starts and requests in `notes`, and obeys files named `PID.hang`, `PID.deaf`, `PID.sick` and `hold`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def following(prompt, count):
    ids = list(prompt.encode() if isinstance(prompt, str) else prompt)
    for _ in range(count):
        ids.append(zlib.crc32(repr(ids).encode()) % 1000)
    return ids[len(ids) - count :]


def as_text(ids):
    return "".join(f" {each}" for each in ids)


def note(kind, **fields):
    with (flags.folder / "notes").open("a") as notes:
        notes.write(json.dumps({"kind": kind, "pid": os.getpid()} | fields) + "\n")


def told(what):
    return (flags.folder / f"{os.getpid()}.{what}").exists()


def generate(prompt, count):
    ids = list(prompt)
    for _ in range(count):
        time.sleep(flags.token_s)
        while told("hang"):
            time.sleep(0.05)
        if told("sick"):
            raise RuntimeError("the engine's core is dead")
        ids += following(ids, 1)
        yield ids[len(prompt) :]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def handle_any(self):
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.is_streaming = False
        while told("deaf"):
            time.sleep(3600)
        if self.path == "/health_generate":
            list(generate([0], 1))
        if self.path in ("/health", "/health_generate", "/up"):
            self.answer({}, 503 if told("sick") else 200)
        elif self.path == "/v1/models":
            self.answer({"object": "list", "data": [{"id": flags.served_model_name[0], "owned_by": "fake"}]})
        elif self.path == "/tokenize":
            self.answer({"tokens": list(json.loads(raw)["prompt"].encode()), "max_model_len": 4096})
        elif self.path in ("/v1/completions", "/v1/chat/completions", "/generate"):
            note("request", body=(body := json.loads(raw)))
            if body.get("prompt") == "crash":
                os._exit(7)
            try:
                if self.path == "/generate":
                    self.generate(body)
                else:
                    self.complete(body)
            except ConnectionError:
                note("cancelled")
            except (RuntimeError, LookupError, TypeError) as error:
                if self.is_streaming:
                    self.event({"error": {"message": str(error)}})
                    self.end()
                else:
                    self.answer({"error": {"message": str(error)}}, 500)
        else:
            echo = {"method": self.command, "target": self.path, "headers": dict(self.headers), "body": raw.hex()}
            self.answer(echo, 418)

    do_GET = do_POST = do_DELETE = handle_any

    def complete(self, body):
        is_chat, count = "messages" in body, body.get("max_tokens", 16)
        prompt = body["messages"][-1]["content"] if is_chat else body["prompt"]
        prompt = list(prompt.encode()) if isinstance(prompt, str) else prompt
        head = {"id": f"cmpl-{os.getpid()}", "created": 1, "model": body.get("model"), "unknown": {"kept": True}}
        head["object"] = "chat.completion.chunk" if is_chat else "text_completion"
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count, "total_tokens": len(prompt) + count}
        usage |= {"prompt_tokens_details": {"cached_tokens": body["cached"]}} if "cached" in body else {}
        if not body.get("stream"):
            *_, output = generate(prompt, count)
            self.answer(
                head | {"choices": [{"index": 0, "text": as_text(output), "token_ids": output}], "usage": usage}
            )
            return
        with_ids = body.get("return_token_ids")
        self.begin()
        if is_chat:
            opening = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}
            self.event(head | opening | ({"prompt_token_ids": prompt} if with_ids else {}))
        for output in generate(prompt, count):
            text = as_text(output[-1:])
            choice = {"index": 0, "finish_reason": "length" if len(output) == count else None}
            choice |= {"delta": {"content": text}} if is_chat else {"text": text}
            if with_ids:
                choice["token_ids"] = output[-1:]
                choice |= {"prompt_token_ids": prompt} if len(output) == 1 and not is_chat else {}
            self.event(head | {"choices": [choice]})
        if body.get("stream_options", {}).get("include_usage"):
            self.event(head | {"choices": [], "usage": usage})
        self.end()

    def generate(self, body):
        prompt, count = body.get("input_ids") or list(body["text"].encode()), body["sampling_params"]["max_new_tokens"]
        self.begin()
        for output in generate(prompt, count):
            meta = {"id": str(os.getpid()), "prompt_tokens": len(prompt), "completion_tokens": len(output)}
            meta["finish_reason"] = {"type": "length"} if len(output) == count else None
            shown = output[-1:] if flags.incremental_streaming_output else output
            self.event({"text": as_text(shown), "output_ids": shown, "meta_info": meta})
        self.end()

    def answer(self, value, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data := json.dumps(value).encode())))
        self.send_header("X-Pid", str(os.getpid()))
        self.end_headers()
        self.wfile.write(data)

    def begin(self):
        self.is_streaming = True
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def event(self, value):
        """In two halves, as a network may deliver it."""
        data = f"data: {value if isinstance(value, str) else json.dumps(value)}\n\n".encode()
        for part in (data[:9], data[9:]):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))

    def end(self):
        self.event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")


def main():
    """Like the real ones it has a child, and that one leaves its session."""
    child = subprocess.Popen(["sleep", "3600"], start_new_session=True)
    variables = {name: value for name, value in os.environ.items() if name.startswith(("CUDA_", "SGLANG_", "VLLM_"))}
    note("start", child=child.pid, arguments=sys.argv[1:], variables=variables, address=[flags.host, flags.port])
    print(f"fake engine {os.getpid()} is loading", flush=True)
    while (flags.folder / "hold").exists():
        time.sleep(0.1)
        if (flags.folder / "chatter").exists():
            print("still loading", flush=True)
    if flags.node_rank:
        time.sleep(3600)
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((flags.host, flags.port), Handler).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--node-rank", type=int, default=0)
    parser.add_argument("--served-model-name", nargs="+", default=["fake"])
    parser.add_argument("--token-s", type=float, default=0.01)
    parser.add_argument("--incremental-streaming-output", action="store_true")
    flags = parser.parse_known_args()[0]
    main()
