"""Several hosts on one machine: namespaces joined by a bridge, with no route out. Needs root and iproute2."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import holder
from tests.support.needs import lacking, need_program

CLONE_NEWNET = 0x40000000
RAY_PORT, JOBS_PORT = 6379, 8265
# With these, and no log monitor, an idle cluster leaves the cores to the tests.
_FRUGAL = {"REPORTER_UPDATE_INTERVAL_MS": "600000", "RAY_enable_metrics_collection": "0"}
_FRUGAL |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


class Host:
    """Its own network, hostname and mounts. Process ids are shared, so a test can signal a rank by its pid."""

    def __init__(self, name, environment):
        self.name, self.environment = name, environment
        command = ["unshare", "--net", "--uts", "--mount", sys.executable, "-I", holder.__file__, str(os.getpid())]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self.pid = self._holder.pid
        if self._holder.stdout.readline() != b"ready\n":
            self.close()
            lacking("this user cannot make network namespaces")

    def command(self, *arguments, cwd=None):
        """`arguments` as a command line that runs on this host, as the very process that is started."""
        place = f"--wd={cwd or Path.cwd()}"
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", place, *map(str, arguments)]

    def run(self, *arguments, env=None, cwd=None, check=True, timeout=120):
        command, env = self.command(*arguments, cwd=cwd), self.environment | (env or {})
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout, check=False)
        assert not check or done.returncode == 0, f"{arguments} on {self.name}:\n{done.stdout}{done.stderr}"
        return done

    def shell(self, script):
        return self.run("sh", "-ec", script)

    @contextlib.contextmanager
    def network(self):
        """Sockets that this thread opens meanwhile, and threads that it starts, are on this host."""
        libc = ctypes.CDLL(None, use_errno=True)
        with Path("/proc/thread-self/ns/net").open() as home, Path(f"/proc/{self.pid}/ns/net").open() as there:
            assert libc.setns(there.fileno(), CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert libc.setns(home.fileno(), CLONE_NEWNET) == 0

    @contextlib.contextmanager
    def mounted(self, source, target):
        """Meanwhile, this host alone finds the folder `source` at `target`."""
        self.run("mount", "--bind", source, target)
        try:
            yield
        finally:
            self.run("umount", "--lazy", target)

    def unroutable_attempts(self):
        """How often anything here has tried to reach an address outside the test's network."""
        names, values = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()[:2]
        counts = dict(zip(names.split(), values.split(), strict=True))
        counts |= dict(line.split() for line in Path(f"/proc/{self.pid}/net/snmp6").read_text().splitlines())
        return int(counts["OutNoRoutes"]) + int(counts["Ip6OutNoRoutes"])

    def processes(self):
        return [pid for pid in holder.residents(self.pid) if pid != os.getpid()]

    def crash(self):
        """Kills everything that runs on it."""
        holder.evict(self.pid, spare=[os.getpid()])

    def close(self):
        self._holder.communicate(timeout=30)


class Network:
    """Hosts node0, node1, ... at 10.77.0.1, ... and fd77::1, ..., as awkward as real ones.

    Each hostname resolves to 127.0.1.1, as on Debian, and node 1 calls its NIC eno1 where the others have eth0. They
    share the file system, but for /dev/shm and Ray's temporary folder; mount over a path to make it differ.
    """

    def __init__(self, count):
        if os.geteuid() != 0:
            lacking("only root can make the network namespaces of a test cluster")
        need_program("ip")
        self.folder = Path(tempfile.mkdtemp(prefix="net", dir="/tmp"))  # short, for Ray's socket paths
        (self.folder / "ray").mkdir()
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # or a head asks the cloud metadata addresses
        self.token = secrets.token_hex(32)
        self.environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.environment |= {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.folder),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "RAY_TMPDIR": str(self.folder / "ray"),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        self.switch = Host("switch", self.environment)
        self.switch.shell("ip link add br0 type bridge; ip link set br0 up")
        self.hosts = []
        for index in range(count):
            self._add_host(index)

    def __getitem__(self, index):
        return self.hosts[index]

    def _add_host(self, index):
        host = Host(f"node{index}", self.environment)
        self.hosts.append(host)
        host.nic, host.address, host.address6 = (
            "eno1" if index == 1 else "eth0",
            f"10.77.0.{index + 1}",
            f"fd77::{index + 1}",
        )
        own = self.folder / host.name
        own.mkdir()
        (own / "hosts").write_text(f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {host.name}\n")
        self.switch.shell(
            f"ip link add v{index} type veth peer name {host.nic} netns {host.pid}; ip link set v{index} master br0 up"
        )
        host.shell(
            f"hostname {host.name}; mount --bind {own}/hosts /etc/hosts; mount -t tmpfs tmpfs /dev/shm;"
            f"mount --bind {own} {self.folder}/ray; ip link set lo up; ip link set {host.nic} up;"
            f"ip addr add {host.address}/24 dev {host.nic}"
        )
        host.run("ip", "addr", "add", f"{host.address6}/64", "dev", host.nic, "nodad")
        assert not host.run("ip", "route", "show", "default").stdout

    @contextlib.contextmanager
    def cut(self, index):
        """Host `index` is unplugged meanwhile."""
        self.switch.run("ip", "link", "set", f"v{index}", "nomaster")
        try:
            yield
        finally:
            self.switch.run("ip", "link", "set", f"v{index}", "master", "br0")

    def close(self):
        for host in (*self.hosts, self.switch):
            host.close()
        shutil.rmtree(self.folder, ignore_errors=True)


class RayCluster(Network):
    """A real Ray cluster on such hosts, with `gpus[i]` logical GPUs on host i and the head on host 0.

    Run drivers other than muster on host 0. Ray takes any node that a driver can see for its own, the head first.
    """

    def __init__(self, gpus, *, takes_jobs=False):
        """Jobs need the dashboard, which is a dozen processes."""
        super().__init__(len(gpus))
        self.gpus = gpus
        self._dashboard = ["--dashboard-host", self[0].address] if takes_jobs else ["--include-dashboard=false"]
        self.address = f"{self[0].address}:{RAY_PORT}"
        self.jobs_url = f"http://{self[0].address}:{JOBS_PORT}"
        try:
            self.boot()
        except BaseException:
            self.close()
            raise

    def boot(self):
        """Starts Ray on every host: at first, and again when all have crashed."""
        (self.folder / self[0].name / "ray" / "ray_current_cluster").unlink(missing_ok=True)  # a reboot empties /tmp
        self._start(0, "--head", "--port", RAY_PORT, *self._dashboard)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.join, range(1, len(self.gpus))))

    def join(self, index, env=None):
        """Starts Ray on a host other than the head: at first, and again after `crash`."""
        self._start(index, "--address", self.address, env=env)

    def renew(self, index):
        """Ends all that runs on such a host, and returns when Ray knows it as a new node and no longer as the old."""
        self[index].crash()
        self.join(index)
        self.wait_for(f"sum(node['Alive'] for node in ray.nodes()) == {len(self.hosts)}")

    def _start(self, index, *role, env=None):
        sizes = ["--num-cpus", 0 if index else 1, "--num-gpus", self.gpus[index], "--object-store-memory", 80 << 20]
        role = [*role, "--node-ip-address", self[index].address, "--include-log-monitor=false"]
        for _ in range(3):  # on a busy machine a node may miss Ray's fixed 30 s
            done = self[index].run("ray", "start", *role, *sizes, env=_FRUGAL | (env or {}), check=False, timeout=240)
            if "timed out during startup" not in done.stderr:
                break
            self[index].crash()
        assert done.returncode == 0, f"Ray did not start on {self[index].name}:\n{done.stdout}{done.stderr}"

    def python(self, script, host=0, timeout=120):
        """What `script` prints, run as a driver with `ray` imported and connected."""
        start = (
            f"import ray; ray.init({self.address!r}, namespace='test', logging_level='ERROR', log_to_driver=False)\n"
        )
        return self[host].run(sys.executable, "-c", start + script, timeout=timeout).stdout.strip()

    def wait_for(self, expression, timeout_s=120):
        """Its value once that is true, as it prints. One driver does all the polling."""
        script = f"import time\nwhile not (value := {expression}): time.sleep(0.2)\nprint(value)"
        return self.python(script, timeout=timeout_s)

    def wait_for_free_gpus(self, count):
        self.wait_for(f"ray.available_resources().get('GPU') == {count}")


class LateWorkers(RayCluster):
    """Only the head is there at first. Another host joins when it is given an `env`."""

    def join(self, index, env=None):
        if env is not None:
            super().join(index, env)
