"""What a rank settles with NCCL, as far as that shows without a GPU. tests/gpu has the rest."""

import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from muster.errors import DeploymentError
from muster.protocol.vitals import Vitals
from muster.system import nccl
from muster.topology.mesh import Mesh
from muster.workers.distributed.collectives import Communicator, join_world

OLD_BACKEND = {"TORCH_DIST_USE_NCCL2": "0"}
LOG = "h:1:1 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/0/GDRDMA\nh:1:1 [0] NCCL WARN Port down\n"


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(nccl, "SYSTEM_FILE", tmp_path / "nccl.conf")
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_expandable_segments_turn_graph_registration_off_unless_the_user_chose(variable):
    expandable = {variable: "max_split_size_mb:512, expandable_segments: True"}
    assert nccl.implied(expandable) == OLD_BACKEND | {"NCCL_GRAPH_REGISTER": "0"}
    assert nccl.implied({variable: "expandable_segments:False"}) == OLD_BACKEND
    assert nccl.implied(expandable | {"NCCL_GRAPH_REGISTER": "1", "TORCH_DIST_USE_NCCL2": "1"}) == {}
    nccl.SYSTEM_FILE.write_text("NCCL_GRAPH_REGISTER=1\n")
    assert nccl.implied(expandable) == OLD_BACKEND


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
