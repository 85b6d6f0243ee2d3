"""A head without GPUs, whose first worker comes later. The test plays the autoscaler."""

import contextlib

import pytest

from tests.cluster.driver import Driver
from tests.support.namespaces import LateWorkers

DEMAND = "[each['bundles'] for each in ray.util.placement_group_table().values() if each['state'] == 'PENDING']"


@pytest.mark.thorough
def test_gpus_are_asked_for_and_awaited():
    with (
        contextlib.closing(LateWorkers(gpus=(0, 2))) as cluster,
        contextlib.closing(Driver(cluster.address, cluster[0])) as driver,
    ):
        assert driver.acquire(tp=2) == ["node0:None"] * 2
        assert driver.warnings()[-1].startswith("the cluster has no GPU, so the ranks run on its CPUs")
        assert driver.await_gpus(tp=2) == []

        asking, late = driver.await_gpus(tp=2, device="cuda", cluster_timeout=1)
        assert asking == "asking Ray's autoscaler for 2 free GPUs; the cluster has no GPU"
        assert late.startswith("waited 1 s (--cluster-timeout) for 2 free GPUs; the cluster has no GPU")
        assert driver.use()["groups"] == 0

        driver.send("await_gpus", tp=2, device="cuda", cluster_timeout=200)
        assert cluster.wait_for(DEMAND) == "[{0: {'GPU': 1.0}, 1: {'GPU': 1.0}}]"
        cluster.join(1, {"RAY_NODE_TYPE_NAME": "gpu-workers"})
        assert driver.receive()[0] == asking
        assert driver.acquire(tp=2, device="cuda") == ["node1:0", "node1:1"]

        too_few = driver.await_gpus(tp=4, device="cuda", cluster_timeout=1)
        assert too_few[0] == "asking Ray's autoscaler for 4 free GPUs; the cluster has 2 GPUs"
