"""A Ray driver that reserves GPUs on request, so that one process serves many tests. Logical GPUs run no model."""

import contextlib
import json
import subprocess
import sys
import time
from unittest import mock

from muster.cluster.placement import Busy
from muster.configs.options import load_settings
from muster.configs.presets import PRESETS
from muster.errors import MusterError


class Driver:
    """`driver.NAME(**arguments)` calls that method of `Session` there. `address` may be a private Ray's GPU count."""

    def __init__(self, address, host=None, env=None):
        command = [sys.executable, "-m", "tests.cluster.driver", str(address)]
        self.process = subprocess.Popen(
            host.command(*command) if host else command,
            env=host.environment if host else env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __getattr__(self, method):
        return lambda **arguments: self.send(method, **arguments).receive()

    def send(self, method, **arguments):
        print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)
        return self

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate(timeout=60)


class Session:
    def __init__(self, cluster):
        from muster.cluster.reservation import Reservation

        self._cluster, self._reservation = cluster, Reservation(cluster)

    def acquire(self, timeout_s=60, model=None, **flags):
        """Each rank's node and GPU, or else the error as text. A cluster that is busy is tried again until then."""
        settings, deadline = load_settings(flags | {"cluster_timeout": timeout_s}), time.monotonic() + timeout_s
        while True:
            try:
                self._plan = self._reservation.acquire(settings, PRESETS.get(model), timeout_s=timeout_s)
                return [f"{place.node}:{place.gpu_id}" for place in self._plan.ranks]
            except MusterError as error:
                if not isinstance(error, Busy) or time.monotonic() > deadline:
                    return f"{type(error).__name__}: {error}"
            time.sleep(0.5)

    def await_gpus(self, **flags):
        """What was announced, and then the error if there was one."""
        from muster.cluster.scale_up import await_gpus

        said = []
        try:
            await_gpus(self._cluster, load_settings(flags), said.append)
        except MusterError as error:
            said.append(str(error))
        return said

    def release(self):
        self._reservation.close()

    def warnings(self):
        return self._plan.warnings

    def granted(self):
        """For each rank, the device in the plan, and what Ray tells a task that runs in the rank's place."""
        import ray

        @ray.remote(max_calls=0)
        def where():
            import socket

            return socket.gethostname(), ray.get_runtime_context().get_accelerator_ids()["GPU"][0]

        groups = [self._reservation._holdings._held[place.node, place.gpu_device][1] for place in self._plan.ranks]
        strategies = [ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0) for group in groups]
        calls = [where.options(num_cpus=0, num_gpus=1, scheduling_strategy=each).remote() for each in strategies]
        return [[(place.node, place.gpu_device) for place in self._plan.ranks], ray.get(calls, timeout=60)]

    def use(self):
        """The cluster's free GPUs, and its placement groups that are placed or waiting."""
        import ray

        states = [group["state"] for group in ray.util.placement_group_table().values()]
        return {"free": ray.available_resources().get("GPU", 0), "groups": len(states) - states.count("REMOVED")}

    def hold_halves(self, node, count):
        """As another user might, on as many GPUs."""
        import ray

        selector = self._reservation.survey.members[node].selector
        self._halves = ray.util.placement_group([{"GPU": 0.6}] * count, bundle_label_selector=[selector] * count)
        assert self._halves.wait(30)

    def drop_halves(self):
        import ray

        ray.util.remove_placement_group(self._halves)

    def fake_nvml(self, node, used_gib):
        """Shows that node's agent GPUs with this much memory in use; None takes them away again."""

        def install():
            import pytest

            from tests.support.fake_nvml import GIB, FakeGpu, install

            gpus = [FakeGpu(used_bytes=used * GIB) for used in used_gib or ()]
            install(pytest.MonkeyPatch(), gpus)

        (answer,) = self._cluster.ask([self._reservation.survey.members[node]], install).values()
        assert answer is None, answer

    def survey_anew(self, patience_s, layouts):
        """With new agents: the result of `acquire` for each layout, why nodes were left out, and the time it took."""
        from muster.cluster import survey
        from muster.cluster.nodes import Cluster

        with (
            contextlib.closing(Cluster(None)) as cluster,
            mock.patch.multiple(survey, _LULL_S=0.2, CALL_S=patience_s),
        ):
            session, outcomes = Session(cluster), []
            session._reservation.survey.hardware(["node2"], 60)  # so that only the node at fault has to be waited for
            started = time.monotonic()
            for flags in layouts:
                outcomes.append(session.acquire(**flags))
                session.release()
            return outcomes, list(map(str, session._reservation.survey.left_out.values())), time.monotonic() - started


if __name__ == "__main__":
    from muster.cluster.nodes import open_cluster
    from muster.cluster.private import PrivateRay

    with open_cluster(PrivateRay(int(sys.argv[1])) if sys.argv[1].isdigit() else sys.argv[1]) as joined:
        session = Session(joined)
        for line in sys.stdin:
            name, arguments = json.loads(line)
            print(json.dumps(getattr(session, name)(**arguments)), flush=True)
