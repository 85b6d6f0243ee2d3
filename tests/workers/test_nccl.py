"""What a rank settles with NCCL, as far as that shows without a GPU. tests/gpu has the rest."""

import itertools
import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from muster.errors import DeploymentError
from muster.protocol.directives import JoinTrainer, ReceiveTensors, SentTensor
from muster.protocol.vitals import Vitals
from muster.system import nccl
from muster.topology.mesh import Mesh
from muster.workers.distributed.collectives import Communicator, host_store, join_world
from muster.workers.weights import trainer
from muster.workers.weights.trainer import Trainers

OLD_BACKEND = {"TORCH_DIST_USE_NCCL2": "0"}
LOG = "h:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/0/GDRDMA\nh:1:1 [0] NCCL WARN Port down\n"


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(nccl, "SYSTEM_FILE", tmp_path / "nccl.conf")
    monkeypatch.setattr(nccl, "IMEX_CHANNELS", tmp_path / "imex")
    with mock.patch.dict(os.environ):
        yield


def test_graphs_register_no_buffers_and_the_allocator_is_a_trainers_unless_the_user_chose():
    assert nccl.implied({}) == OLD_BACKEND | {"NCCL_GRAPH_REGISTER": "0", "NCCL_CUMEM_ENABLE": "0"}
    assert nccl.implied(dict.fromkeys(nccl.implied({}), "1")) == {}
    nccl.SYSTEM_FILE.write_text("NCCL_GRAPH_REGISTER=1\n")
    assert nccl.implied({}) == OLD_BACKEND | {"NCCL_CUMEM_ENABLE": "0"}
    nccl.IMEX_CHANNELS.mkdir()
    assert nccl.implied({}) == OLD_BACKEND


class Meeting:
    """A trainer's store, and a rank that joins it with a stand-in for torch's NCCL backend."""

    def __init__(self, monkeypatch):
        self.store, self.backend = host_store("127.0.0.1"), mock.Mock()
        self.trainers = Trainers(torch.device("cuda", 0), 0, 60, Vitals())
        monkeypatch.setattr(trainer, "_EAGER_S", 0)
        monkeypatch.setattr(dist, "ProcessGroupNCCL", self._make, raising=False)
        monkeypatch.setattr(torch, "empty", lambda shape, **_: torch.zeros(shape))

    def _make(self, *_):
        self.waits_raise = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        return self.backend

    def join(self):
        self.trainers.join(JoinTrainer("g", "127.0.0.1", self.store.port, 1, 2, "nccl"))

    def receive(self):
        self.trainers.receive(ReceiveTensors("g", (SentTensor("a", "float32", (2,)),)), lambda *_: None)


def test_a_trainers_group_has_no_watchdog_and_is_left_if_no_broadcast_begins(monkeypatch):
    (meeting := Meeting(monkeypatch)).join()
    assert meeting.waits_raise and "TORCH_NCCL_BLOCKING_WAIT" not in os.environ
    monkeypatch.setattr(trainer, "time", mock.Mock(monotonic=itertools.count().__next__))
    with pytest.raises(DeploymentError, match="a did not arrive, so the group is left: the trainer began no broadcast"):
        meeting.receive()
    assert [name for name, *_ in meeting.backend.method_calls] == ["abort"]


@pytest.mark.parametrize(
    ("key", "is_eager", "connects"),
    [("0", False, 0), ("g/nccl_storekey_0", True, 1), ("nccl2/nccl_storekey_0", False, 1)],
)
def test_the_id_of_either_of_torchs_backends_is_found(monkeypatch, key, is_eager, connects):
    meeting, prefix = Meeting(monkeypatch), "g/g//cuda//"
    if is_eager:
        meeting.store.set(prefix + key, b"\0id")
    meeting.join()
    assert meeting.backend.eager_connect_single_device.called == is_eager
    meeting.store.set(prefix + key, b"\0id")
    meeting.receive()
    meeting.receive()
    assert meeting.store.get(prefix + "0") == b"\0id"
    assert meeting.backend.eager_connect_single_device.call_count == connects


@pytest.mark.parametrize("inherited", [{}, {"LOCAL_RANK": "0"}])
def test_torchs_new_rule_for_the_device_gives_the_planned_gpu(monkeypatch, inherited):
    """tp 2 x pp 7 on two nodes, of which the first has 6 ranks and the second 8."""
    bound = []

    def init_process_group(backend, *, rank, **_):
        bound.append(int(os.environ.get("LOCAL_RANK", rank)) % (6 if rank < 6 else 8))

    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    planned = [*range(6), *range(8)]
    for rank, gpu in enumerate(planned):
        with mock.patch.dict(os.environ, inherited):
            join_world(None, rank, 14, torch.device("cuda", gpu), timedelta(seconds=1))
    assert bound == planned


def test_a_failed_first_all_reduce_names_nvls(monkeypatch):
    failure = dist.DistBackendError("NCCL error in: x.cpp\nLast error:\nCuda failure 802 'system not yet initialized'")
    monkeypatch.setattr(dist, "all_reduce", mock.Mock(side_effect=failure))
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    with pytest.raises(DeploymentError, match=r"first all-reduce failed \(Cuda failure 802 .*NCCL_NVLS_ENABLE=0"):
        Communicator(Mesh(tp=2), 0, Vitals())._try_exchanges(torch.device("cpu"))


@pytest.mark.parametrize(
    ("settings", "printed"),
    [
        ({}, "h:1:1 [0] NCCL WARN Port down\n"),
        ({"NCCL_DEBUG": "WARN"}, "h:1:1 [0] NCCL WARN Port down\n"),
        ({"NCCL_DEBUG": "INFO"}, LOG),
        ({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "mine.%p"}, ""),
    ],
)
def test_the_transport_is_read_wherever_the_user_sends_nccls_log(tmp_path, settings, printed):
    rank = f"""
import os, time
from muster.system import nccl
path = nccl.open_log()
name = os.environ["NCCL_DEBUG_FILE"].replace("%p", str(os.getpid()))
with open(name, "w") as log:
    log.write({LOG!r})
assert nccl.nccl_transports(nccl.read_log(path)) == ("NET/IB/GDRDMA",)
while os.fstat(1).st_size < {len(printed)}:
    time.sleep(0.01)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    with (output := tmp_path / "output").open("a") as file:
        options = {"env": environment | settings, "cwd": tmp_path, "stdout": file, "stderr": file, "timeout": 60}
        subprocess.run([sys.executable, "-c", rank], check=False, **options)
    assert output.read_text() == printed


def test_a_log_of_every_call_is_not_kept_in_memory():
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="ALL")
    assert nccl.read_log(nccl.open_log()) == "" and "NCCL_DEBUG_FILE" not in os.environ
