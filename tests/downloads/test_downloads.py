import contextlib
import inspect
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
from huggingface_hub import constants

from muster.configs.model import ModelSettings
from muster.configs.source import find_model
from muster.downloads import local_checkpoint, supply, text_folder
from muster.downloads.fetch import UNCHECKED, Fetch, unchecked
from muster.downloads.hub import outlast
from muster.errors import ClusterError, ModelError
from tests.support.checkpoints import FP8, tiny_checkpoint
from tests.support.deployments import wait_for
from tests.support.hub import REPO, Hub
from tests.workers.weights.loading import by_layer

MODEL = ModelSettings(model=REPO)
PART = 100_000  # of a shard, in bytes


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It wants the token that `hf auth login` left in this process's file, and the cache is empty."""
    with Hub(tiny_checkpoint(FP8), token="hf_secret") as hub:
        (tmp_path / "token").write_text("hf_secret\n")
        endpoint = hub.environment["HF_ENDPOINT"]
        for name, value in (hub.environment | {"HF_HOME": str(tmp_path / "home")}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "home/hub"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


def assert_whole(folder, hub):
    assert {name: (Path(folder) / name).read_bytes() == hub.files[name] for name in hub.shards} == dict.fromkeys(
        hub.shards, True
    )


def downloaders():
    commands = (child.as_dict(["cmdline"])["cmdline"] or () for child in psutil.Process().children())
    return [command for command in commands if "muster.downloads.download" in command]


def test_only_what_is_read_is_fetched_and_then_no_network_is_needed(hub, monkeypatch):
    unread = ("pytorch_model.bin", "consolidated.safetensors", "trainer_state.json", "vocab.json")
    hub.files |= dict.fromkeys((*unread, "tokenizer.json", "chat_template.jinja"), b"{}")
    source = find_model(MODEL)
    folder = local_checkpoint(source, MODEL)
    assert text_folder(source) == Path(folder)
    assert {path.name for path in Path(folder).iterdir()} == set(hub.files) - set(unread)
    assert_whole(folder, hub)

    requests = hub.requests
    assert (local_checkpoint(source, MODEL), text_folder(source), hub.requests) == (folder, Path(folder), requests)

    hub.close()
    shutil.rmtree(Path(folder).parent.parent / ".no_exist")  # as when another program filled the cache
    waits = []
    monkeypatch.setattr(time, "sleep", lambda _: waits.append(inspect.currentframe().f_back.f_globals["__name__"]))
    source = find_model(MODEL)
    assert (local_checkpoint(source, MODEL), text_folder(source)) == (folder, Path(folder))
    assert not [name for name in waits if name.startswith(("huggingface_hub", "muster.downloads"))], "it tried again"


def test_ctrl_c_ends_a_download_and_the_next_keeps_its_whole_files(hub, monkeypatch):
    monkeypatch.setattr(supply, "_ANNOUNCE_S", 0)
    hub.hang_at, hub.spared, source, said = PART, hub.shards[:1], find_model(MODEL), []
    blobs = Path(source.folder).parent.parent / "blobs"

    def interrupt(activity):
        said.append(activity)
        if len(hub.transfers) == 3 and (Path(source.folder) / hub.shards[0]).exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        local_checkpoint(source, MODEL, interrupt, stall_s=60)
    assert said[-1].startswith(f"downloading {REPO} to ") and not downloaders()
    assert len(list(blobs.glob("*.incomplete"))) == 2

    hub.release()
    assert_whole(local_checkpoint(source, MODEL), hub)
    assert sorted(each.name for each in hub.transfers[3:]) == hub.shards[1:]
    assert not list(blobs.glob("*.incomplete"))


@pytest.mark.parametrize("outage_s", [4, pytest.param(65, marks=pytest.mark.thorough)])
def test_an_outage_in_mid_download_is_outlasted(hub, outage_s):
    began = []

    def outage(method, name):
        if (method, name) == ("GET", hub.shards[1]):
            began.append(time.monotonic())
        return began and time.monotonic() < began[0] + outage_s

    hub.outage = outage
    assert_whole(local_checkpoint(find_model(MODEL), MODEL), hub)
    assert began[-1] - began[0] >= outage_s


def test_the_tokenizer_waits_for_the_hub_too(hub):
    hub.files["tokenizer.json"], source, refusals = b"{}", find_model(MODEL), iter([True, True])
    hub.outage = lambda method, name: next(refusals, False)
    assert (text_folder(source) / "tokenizer.json").exists()


@pytest.mark.parametrize(("reached", "least_s", "most_s"), [(True, 300, 310), (False, 3, 5)])
def test_only_a_hub_that_has_answered_is_waited_for_long(monkeypatch, reached, least_s, most_s):
    pauses = []
    monkeypatch.setattr("muster.downloads.hub.time", SimpleNamespace(sleep=pauses.append))
    with pytest.raises(ConnectionError):
        outlast(Mock(side_effect=ConnectionError), reached=reached)
    assert least_s <= sum(pauses) <= most_s


def test_xet_is_used_where_the_hub_offers_it(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    hub.xet_token_requests = []
    with pytest.raises(ModelError, match="answered 403"):
        local_checkpoint(find_model(MODEL), MODEL)
    assert hub.xet_token_requests and not hub.transfers


def test_a_node_fetches_only_the_shards_of_its_stages(hub, tmp_path):
    hub.files = {path.name: path.read_bytes() for path in by_layer("llama", tmp_path / "model").iterdir()}
    source = find_model(MODEL)
    for layers, files in (
        (range(2), ["0", "1", "model.embed_tokens.weight"]),
        (range(1, 3), ["2"]),
        (range(3, 4), ["3", "lm_head.weight", "model.norm.weight"]),
    ):
        hub.transfers.clear()
        with contextlib.closing(Fetch(source, {"HF_TOKEN": "hf_secret"}, layers)) as fetch:
            wait_for(lambda: fetch.progress.folder or fetch.progress.failure, 120)
        assert fetch.progress.total_bytes and fetch.progress.failure is None
        assert sorted(each.name for each in hub.transfers) == [f"{file}.safetensors" for file in files]


def test_the_deadline_counts_from_the_last_progress():
    def clock(moving_polls):
        polls = iter(range(1, 100))

        def poll(nodes):
            count = next(polls)
            done = min(count, moving_polls)
            return {"gpu7": supply.Progress(done_bytes=done, total_bytes=9, folder="here" if done == 6 else None)}

        return poll

    source = find_model(ModelSettings(model="demo"))
    assert supply._see_through(source, clock(6), ["gpu7"], print, stall_s=0.1) == {"gpu7": "here"}
    with pytest.raises(ClusterError, match=r"stood still for 0.1 s \(--load-timeout\) on gpu7 \(2 B of 9 B\)"):
        supply._see_through(source, clock(2), ["gpu7"], print, stall_s=0.1)


def test_two_that_share_a_cache_fetch_each_file_once(hub):
    hub.pause_s, source = 0.05, find_model(MODEL)
    with ThreadPoolExecutor() as pool:
        one, other = pool.map(lambda _: local_checkpoint(source, MODEL), range(2))
    assert one == other and sorted(each.name for each in hub.transfers) == hub.shards
    assert_whole(one, hub)


def test_broken_connections_are_taken_up_again(hub):
    hub.drop_after = PART

    def mend_after_two(method, name):
        if sum(each.name == hub.shards[0] for each in hub.transfers) == 2:
            hub.drop_after = None

    hub.outage = mend_after_two
    assert_whole(local_checkpoint(find_model(MODEL), MODEL), hub)
    assert sum(each.name == hub.shards[0] for each in hub.transfers) == 3


def test_a_damaged_cache_is_mended_even_by_a_mirror_without_ranges(hub):
    source = find_model(MODEL)
    folder = Path(local_checkpoint(source, MODEL))
    truncated, unfinished = ((folder / name).resolve() for name in hub.shards[:2])
    truncated.write_bytes(truncated.read_bytes()[:PART])
    unfinished.unlink()
    unfinished.with_suffix(".incomplete").write_bytes(b"x" * PART)
    (folder / "model.safetensors.index.json").unlink()
    hub.ranges, hub.transfers = False, []
    assert_whole(local_checkpoint(source, MODEL), hub)
    assert sorted(each.name for each in hub.transfers) == hub.shards[:2]


def test_shards_without_their_index_do_not_pass_for_the_model(hub):
    source = find_model(MODEL)
    (Path(source.folder) / hub.shards[0]).write_bytes(hub.files[hub.shards[0]])
    assert_whole(local_checkpoint(source, MODEL), hub)


def _corrupt(hub, monkeypatch):
    hub.corrupt = True


def _revoke(hub, monkeypatch):
    hub.token = "hf_other"


def _lose_shard(hub, monkeypatch):
    del hub.files[hub.shards[1]]


def _point_outside(hub, monkeypatch):
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "../../x.safetensors"}}'


def _go_offline(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (_corrupt, "arrived damaged and was thrown away"),
        (_revoke, "answered 401; accept the model's terms"),
        (_lose_shard, "model-00002-of-00003.safetensors', which the hub does not have"),
        (_point_outside, "outside the model folder"),
        (_go_offline, "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_download_that_cannot_work_says_why(hub, monkeypatch, fault, message):
    source = find_model(MODEL)
    fault(hub, monkeypatch)
    with pytest.raises(ModelError, match=message) as caught:
        local_checkpoint(source, MODEL)
    assert "hf_secret" not in str(caught.value)
    assert set(Path(source.folder).glob("*.safetensors")) <= set(unchecked(Path(source.folder)))


def test_a_shard_whose_check_was_cut_short_is_checked_at_the_next_start(hub, monkeypatch):
    source = find_model(MODEL)
    folder = Path(local_checkpoint(source, MODEL))
    shard, mark = folder / hub.shards[0], folder / f"{hub.shards[0]}{UNCHECKED}"
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    mark.touch()
    assert_whole(local_checkpoint(source, MODEL), hub)

    mark.touch()
    _go_offline(hub, monkeypatch)
    assert_whole(local_checkpoint(source, MODEL), hub)
    assert not mark.exists()
