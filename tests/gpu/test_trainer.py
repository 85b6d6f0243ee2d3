"""A trainer's group over NCCL. The trainer shares the rank's GPU, and passes for another node."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from muster.workers.distributed.collectives import host_store
from tests.support.checkpoints import FP8, golden, tiny_checkpoint
from tests.support.commands import Background
from tests.support.retrained import tensors_in

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

PROMPT, NORM, PATIENCE_S = golden(FP8)[0][0], "model.norm.weight", 8
FLAGS = ["--port", 0, "--max-running-requests", 4, "--chunked-prefill-size", 256, "--max-total-tokens", 4096]
FLAGS += ["--enable-trainer-routes", "--disable-prefix-cache", "--step-timeout", PATIENCE_S]
SOCKETS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def join(launch, pool, name, *, as_from_torch_2_15):
    """That torch connects as the group is made, and has another key for its id."""
    store, device = host_store("127.0.0.1"), torch.device("cuda", 0)
    shared = dist.PrefixStore(f"{name}/{name}//cuda/", store)
    own = dist.HashStore() if as_from_torch_2_15 else shared
    group = dist.ProcessGroupNCCL(own, 0, 2, timedelta(seconds=60))
    if as_from_torch_2_15:
        connected = pool.submit(group.eager_connect_single_device, device)
        shared.set(f"{name}/nccl_storekey_0", own.get("0"))
    place = {"master_address": "127.0.0.1", "master_port": store.port, "rank_offset": 1, "world_size": 2}
    assert launch.request("POST", "/init_weights_update_group", json=place | {"group_name": name}).json()["success"]
    if as_from_torch_2_15:
        connected.result(60)
    return group, store


def test_either_of_torchs_backends_sends_weights_and_a_trainer_that_stalls_ends_no_rank(monkeypatch):
    norm = tensors_in(tiny_checkpoint(FP8))[NORM].cuda()
    described = {"names": [NORM], "dtypes": ["float32"], "shapes": [list(norm.shape)]}
    with Background("launch", tiny_checkpoint(FP8), *FLAGS, env=SOCKETS) as launch, ThreadPoolExecutor(2) as pool:
        old, pid = launch.serving().greedy(PROMPT, 8), launch.status()["ranks"][0]["pid"]
        for name, value in (SOCKETS | {"NCCL_HOSTID": "trainer", "TORCH_NCCL_BLOCKING_WAIT": "1"}).items():
            monkeypatch.setenv(name, value)

        def announce(name):
            return launch.request("POST", "/update_weights_from_distributed", json=described | {"group_name": name})

        groups = {}
        for name, tensor in (("older", -norm), ("newer", norm)):
            groups[name] = group, _ = join(launch, pool, name, as_from_torch_2_15=name == "newer")
            reply = pool.submit(announce, name)
            group.broadcast(tensor, 0).wait()
            assert reply.result().json()["success"], launch.output
            assert (launch.greedy(PROMPT, 8) == old) == (tensor is norm)

        reply = announce("older")
        assert reply.status_code == 409 and "did not arrive" in reply.text
        time.sleep(3)  # for a watchdog to act, if there were one
        assert launch.greedy(PROMPT, 8) == old and launch.status()["ranks"][0]["pid"] == pid
        for group, _ in groups.values():
            group.abort()
