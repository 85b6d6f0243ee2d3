import contextlib
import os
from unittest import mock

import pytest

from tests.support.namespaces import RayCluster


@pytest.fixture(scope="package")
def ray_cluster():
    """Three nodes with 0, 4 and 2 logical GPUs. It is shared, so a test puts right whatever it breaks."""
    with mock.patch.dict(os.environ, RAY_worker_niceness="0"):  # or other tests' processes starve its workers
        cluster = RayCluster(gpus=(0, 4, 2), takes_jobs=True)
    with contextlib.closing(cluster):
        yield cluster
