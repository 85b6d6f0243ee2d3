"""Ray's real autoscaler, over namespace hosts."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.namespaces import RayCluster

IDLE_S = 6
_HEAD, _WORKER = "head", "gpu"


class AutoscaledCluster(RayCluster):
    """Only the head runs at first. Each machine that the autoscaler orders is the next host, with one logical GPU."""

    def __init__(self, most_machines):
        self.running = {}  # hosts, by the cloud's name for them
        self.in_stock, self._closed = threading.Event(), threading.Event()
        self.in_stock.set()
        self._cloud = threading.Thread(target=self._run_machines, daemon=True)
        super().__init__((0, *[1] * most_machines))
        self._cloud.start()

    @property
    def workers(self):
        return sorted(host.name for host in list(self.running.values()))

    def lose(self, host):
        (name,) = (name for name, each in list(self.running.items()) if each is host)
        (self._machines / f"{name}.json").unlink()

    def join(self, index, env=None):
        """Only the autoscaler adds nodes."""

    def close(self):
        self._closed.set()
        if self._cloud.is_alive():
            self._cloud.join(300)
        super().close()

    def _start(self, index, *role, env=None):
        if index == 0:
            self._machines = self.folder / "machines"
            self._machines.mkdir()
            tags = {"ray-node-type": "head", "ray-user-node-type": _HEAD, "ray-node-status": "up-to-date"}
            (self._machines / f"{_HEAD}.json").write_text(json.dumps(tags))
            (self.folder / "autoscaler.yaml").write_text(json.dumps(self._config()))
            role = (*role, "--autoscaling-config", self.folder / "autoscaler.yaml")
            env = _identity(_HEAD, _HEAD) | {"RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
            env["PYTHONPATH"] = str(Path(__file__).parents[2])
        super()._start(index, *role, env=env)

    def _config(self):
        provider = {
            "type": "external",
            "module": "tests.support.cloud_provider.Provider",
            "folder": str(self._machines),
        }
        provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
        kinds = {
            _HEAD: {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            _WORKER: {"resources": {"GPU": 1, "worker": 1}, "node_config": {}, "max_workers": len(self.hosts) - 1},
        }
        return {
            "cluster_name": "test",
            "max_workers": len(self.hosts) - 1,
            "idle_timeout_minutes": IDLE_S / 60,
            "provider": provider,
            "available_node_types": kinds,
            "head_node_type": _HEAD,
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            **{f"{kind}_commands": [] for kind in ("setup", "head_setup", "worker_setup")},
            **{f"{kind}_start_ray_commands": [] for kind in ("head", "worker")},
        }

    def _run_machines(self):
        unused = iter(range(1, len(self.hosts)))
        while not self._closed.wait(0.1):
            wanted = {path.stem for path in self._machines.glob("*.json")} - {_HEAD}
            for name in self.running.keys() - wanted:
                self.running[name].crash()
                del self.running[name]
            if self.in_stock.is_set():
                with ThreadPoolExecutor() as pool:
                    list(pool.map(self._boot, wanted - self.running.keys(), unused))

    def _boot(self, name, index):
        env = _identity(name, _WORKER) | self.own_state(index)
        self._start(index, "--address", self.address, "--resources", '{"worker": 1}', env=env)
        self.running[name] = self[index]

    def own_state(self, index):
        return {"XDG_STATE_HOME": str(self.folder / f"state{index}")}


def _identity(machine, kind):
    return {"RAY_CLOUD_INSTANCE_ID": machine, "RAY_NODE_TYPE_NAME": kind}
