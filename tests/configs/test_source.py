"""The hub's real client talks to a small hub on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from muster.configs.model import ModelSettings
from muster.configs.presets import PRESETS
from muster.configs.source import find_model
from muster.errors import ModelError

COMMIT = "c0ffee" + "0" * 34
REPOS = {
    "org/full": {"config.json": b'{"model_type": "qwen3"}', "generation_config.json": b'{"eos_token_id": 7}'},
    "org/bare": {"config.json": b'{"model_type": "llama"}'},
    "org/gguf": {},
    "org/fp4": {"config.json": b'{"model_type": "llama"}', "hf_quant_config.json": b'{"quant_algo": "NVFP4"}'},
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        body = REPOS.get(repo, {}).get(name, b"")
        if self.server.down:
            status, code = 503, None
        elif repo not in REPOS:
            status, code = 401, "GatedRepo" if repo == "org/gated" else "RepoNotFound"
        elif revision not in ("main", COMMIT):
            status, code = 404, "RevisionNotFound"
        else:
            status, code = (200, None) if body else (404, "EntryNotFound")
        body = body if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked, server.down = [], False
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def find(name, **more):
    return find_model(ModelSettings(model=name, **more))


def test_a_preset_gives_way_only_to_a_checkpoint_folder(tmp_path):
    (tmp_path / "demo").mkdir()
    assert (find("demo").kind, find("DeepSeek-V3.2").geometry) == ("preset", PRESETS["deepseek-v3.2"])
    (tmp_path / "demo/config.json").write_text('{"model_type": "llama"}')
    assert (find("demo").kind, find("demo").folder) == ("folder", str(tmp_path / "demo"))


def test_a_hub_model_costs_only_its_config_files(hub):
    source = find("org/full")
    assert (source.kind, source.commit, source.geometry.eos_ids) == ("hub", COMMIT, (7,))
    asked = {path.rpartition("/")[2] for path in hub.asked if "/resolve/" in path}
    assert asked == {*REPOS["org/full"], "hf_quant_config.json", "quantize_config.json"}
    assert find("org/bare").geometry.model_type == "llama"


def test_the_cache_serves_when_the_hub_does_not_and_nothing_is_retried(hub, monkeypatch):
    source = find("org/full")
    hub.down, hub.asked = True, []
    assert find("org/full") == source
    with pytest.raises(ModelError, match="not in the hub's cache, and the hub answered 503"):
        find("org/bare")
    assert len(hub.asked) == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find("org/full") == source
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        find("org/bare")


def test_a_hub_that_cannot_be_reached(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(ModelError, match="cannot be reached"):
        find("org/full")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (None, "no model is given"),
        ("deepseek-v32", "did you mean 'deepseek-v3.2'"),
        ("./models/lama", "there is no folder ./models/lama; did you mean 'llama'"),
        ("models/lama", "neither a folder nor a model.*did you mean 'llama'"),
        ("models", "has no config.json"),
        ("models/notes.txt", "is a file"),
        ("org/gated", "is gated"),
        ("org/gguf", "has no config.json"),
        ("org/a--b", "nor a valid hub name"),
        pytest.param("x" * 300, "'xxx", id="long"),
    ],
)
def test_one_clear_error(tmp_path, name, message):
    (tmp_path / "models/llama").mkdir(parents=True)
    (tmp_path / "models/notes.txt").touch()
    with pytest.raises(ModelError, match=message):
        find(name)


def test_a_quantisers_own_file_is_fetched_with_the_config():
    with pytest.raises(ModelError, match="'NVFP4' is not supported"):
        find("org/fp4")


def test_an_unknown_revision():
    with pytest.raises(ModelError, match="no revision 'v9'"):
        find("org/full", revision="v9")
