"""The checked exchanges that ranks make before any of them loads weights."""

import time

import pytest
import torch.distributed as dist

from muster.errors import DeploymentError
from muster.launcher.workloads.native import diagnosis
from tests.support.deployments import deploy


def miscount(spec):
    sound = dist.all_reduce
    if spec.rank == 3:
        dist.all_reduce = lambda tensor, **options: (sound(tensor, **options), tensor.add_(1))


def hang(spec):
    if spec.rank == 3:
        dist.all_reduce = lambda *_, **__: time.sleep(300)


@pytest.mark.parametrize(
    ("before", "said"),
    [
        (miscount, "rank 3 .* while connecting: its first all-reduce gave 4 instead of 3"),
        (hang, "rank 2 .* stuck while connecting: its first all-reduce has not ended in 4 s"),
    ],
)
def test_a_collective_that_fails_stops_the_start_before_loading(monkeypatch, before, said):
    monkeypatch.setattr(diagnosis, "_CONNECT_S", 4)
    phases = set()

    def watch(status):
        phases.update(rank.state for rank in status.ranks)

    with pytest.raises(DeploymentError, match=said):
        deploy("demo", tp=2, pp=2, max_total_tokens=1024, before=before, on_progress=watch)
    assert "loading" not in phases
