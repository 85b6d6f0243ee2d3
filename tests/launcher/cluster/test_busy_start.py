"""Ray gives its parts a fixed time to start, and muster tries again."""

import contextlib

import psutil
import pytest

from muster.cluster import ray_node
from muster.cluster.private import PrivateRay
from tests.support.deployments import wait_for

# A signal from outside might come when the part has started already.
FROZEN_FROM_BIRTH = """
import os, subprocess

def start(self, args, *more, real=subprocess.Popen.__init__, **options):
    if os.path.basename(args[0]) == {part!r} and not os.path.exists({noted!r}):
        args = ["sh", "-c", 'echo $$ > "$0"; kill -STOP $$', {noted!r}]
    real(self, args, *more, **options)

subprocess.Popen.__init__ = start
"""


def test_only_a_timeout_is_tried_again(monkeypatch):
    failures = [Exception("The current node timed out during startup."), TimeoutError(), ValueError("another version")]
    cleared = []
    monkeypatch.setattr(ray_node, "_end_children", lambda: cleared.append(len(failures)))

    def start():
        raise failures.pop(0)

    with pytest.raises(ValueError, match="another version"):
        ray_node._until_started(start)
    assert cleared == [2, 1]


@pytest.mark.thorough
@pytest.mark.parametrize("part", ["gcs_server", "raylet"])
def test_a_part_that_gets_no_cpu_for_rays_30_s_does_not_end_the_start(part, tmp_path, monkeypatch):
    noted = tmp_path / "pid"
    (tmp_path / "sitecustomize.py").write_text(FROZEN_FROM_BIRTH.format(part=part, noted=str(noted)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with contextlib.closing(PrivateRay(0, timeout_s=280)) as ray:
        frozen = psutil.Process(int(wait_for(lambda: noted.exists() and noted.read_text(), 120)))
        assert ray.address().startswith("127.0.0.1:")
        assert "Starting Ray again" in ray.process.output
        assert not frozen.is_running() or frozen.status() == psutil.STATUS_ZOMBIE
