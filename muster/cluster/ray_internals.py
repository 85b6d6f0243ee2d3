"""Every use of Ray's private names, which is why pyproject.toml caps Ray's version. Ray is imported on first use.

Only the standard library is imported at the top, since a job's entry point uses this before it knows what is there.
"""

import contextlib
import importlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from muster.errors import ClusterError

HEAD_RESOURCE = "node:__internal_head__"
_STORE_S = 10
# A raylet insists on a dashboard agent, though there is no dashboard. This one waits for the raylet to close its input.
_IDLE_AGENT = ("/bin/sh", "-c", "read -r line")
_AGENTS_PORTS = ("DASHBOARD_AGENT_LISTEN_PORT_NAME", "METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME")


class Store:
    """The head's key-value store. Through the client itself, since Ray's wrappers take no deadline."""

    def __init__(self, namespace: bytes | None, address: str | None = None, timeout_s: float = _STORE_S) -> None:
        """Without an address, of the cluster that this process is connected to."""
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        self._client = _raylet().GcsClient(address=address) if address else internal_kv_get_gcs_client()
        self._namespace, self._timeout_s = namespace, timeout_s

    def get(self, key: str) -> bytes | None:
        return self._call("get", key)

    def put(self, key: str, value: bytes) -> None:
        self._call("put", key, value, True)

    def create(self, key: str, value: bytes = b"-") -> bool:
        """False if the key is there already. Of several who try at once, one succeeds."""
        return bool(self._call("put", key, value, False))

    def delete(self, key: str, *, as_prefix: bool = False) -> None:
        self._call("del", key, as_prefix)

    def starting_with(self, prefix: str = "") -> list[str]:
        return [key.decode() for key in self._call("keys", prefix)]

    def _call(self, verb: str, key: str, *arguments: object) -> Any:
        import ray

        try:
            call = getattr(self._client, f"internal_kv_{verb}")
            return call(key.encode(), *arguments, self._namespace, timeout=self._timeout_s)
        except ray.exceptions.RayError as error:
            raise ClusterError(f"Ray's head does not answer: {error}") from None


def head_answers(timeout_s: float) -> bool:
    try:
        Store(None, timeout_s=timeout_s).get("muster")
    except ClusterError:
        return False
    return True


def job_is_alive(job: str | None) -> bool:
    from ray._private import state

    return any(each["JobID"] == job and not each["IsDead"] for each in state.jobs())


def free_gpus_by_node_id() -> dict[str, float]:
    from ray._private import state

    return {node: free.get("GPU", 0) for node, free in state.available_resources_per_node().items()}


def draining_node_ids() -> set[str]:
    from ray._private import state

    return set(state.state.get_draining_nodes())


def died_unexpectedly(row: dict[str, Any]) -> bool:
    """`row` is from `ray.nodes()`."""
    from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]

    return not row["Alive"] and row.get("DeathReason") == NodeDeathInfo.UNEXPECTED_TERMINATION


def raylets_visible_gpus() -> list[str] | None:
    """In a worker: the raylet's own CUDA_VISIBLE_DEVICES, which the worker may no longer have."""
    from ray._private.worker import global_worker

    devices = global_worker.original_visible_accelerator_ids.get("GPU")
    return None if devices is None else list(map(str, devices))


def a_node_runs_here() -> bool:
    from ray._private.services import find_node_ids

    return bool(find_node_ids())


def read_variables_again() -> None:
    """Ray reads its token and its settings once, and keeps them."""
    _raylet().Config.initialize("")
    _raylet().AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def quiet_init(*, on_loopback: bool) -> Iterator[None]:
    """For `ray.init` to run in."""
    from ray._private import ray_constants, services, utils, worker

    visible = services.find_node_ids

    with (
        # Ray would list our whole command line, API key and all, among the cluster's jobs.
        _replaced(utils, "get_entrypoint_name", lambda: "muster"),
        # It would also print a paragraph on standard output for each worker that ends, even at our request.
        _replaced(worker, "listen_error_messages", lambda *_: None),
        # And it would swap 127.0.0.1 for an outward address, which it finds by aiming a socket at a public resolver.
        _replaced(ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER and not on_loopback),
        # It takes any node whose process it can see for its own, the head first, also one in another container.
        _replaced(services, "find_node_ids", lambda: _node_ids_on_this_network() or visible()),
        # Its own handler of SIGTERM prints a stack, and aborts the process if that cannot be written.
        _replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        yield


def node_starter() -> Callable[..., Any]:
    """`ray start` less the dashboard, its agent, the autoscaler and the log monitor. It takes `RayParams`' keywords."""
    from ray._private import ray_constants, services
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    python_for = services._build_python_executable_command_memory_profileable

    def program_for(component: str, *arguments: Any, **keywords: Any) -> list[str]:
        if component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT:
            return list(_IDLE_AGENT)
        return python_for(component, *arguments, **keywords)

    class QuietNode(Node):
        def start_api_server(self, **_: object) -> None:
            """Even with the dashboard off, this process asks the cloud metadata addresses and posts a usage report."""

        def start_raylet(self, *arguments: Any, **keywords: Any) -> None:
            for port in _AGENTS_PORTS:  # -1 says that there is none
                _raylet().persist_port(self.get_session_dir_path(), self.node_id, getattr(_raylet(), port), -1)
            with _replaced(services, python_for.__name__, program_for):
                super().start_raylet(*arguments, **keywords)

    def start(**keywords: Any) -> Node:
        params = RayParams(
            dashboard_agent_listen_port=0,  # as for every other port, the raylet then reads it from a file
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
            resource_isolation_config=ResourceIsolationConfig(),
            **keywords,
        )
        return QuietNode(params, head=params.gcs_address is None, shutdown_at_exit=False)

    return start


def ignore_rules(folder: Path, logger: logging.Logger) -> list[Callable[[Path], bool]]:
    """Those of the folder's .gitignore and .rayignore, as Ray reads them."""
    from ray._private.runtime_env.packaging import get_excludes_from_ignore_files

    return list(get_excludes_from_ignore_files(folder, include_gitignore=True, logger=logger))


def _node_ids_on_this_network() -> set[str]:
    import psutil

    own, found = Path("/proc/self/ns/net").readlink(), set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.name() == "raylet" and Path(f"/proc/{process.pid}/ns/net").readlink() == own:
                found |= {word.partition("=")[2] for word in process.cmdline() if word.startswith("--node_id=")}
    return found


def _raylet() -> Any:
    return importlib.import_module("ray._raylet")  # whose stubs lack what is used here


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
