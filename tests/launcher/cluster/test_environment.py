"""Which of the launcher's settings hold on a node."""

import pytest

from muster.cluster.environment import forwarded, launcher_variables, node_environment, own_variables
from muster.diagnostics.preflight import check_unused
from muster.system import nccl
from muster.system.network import Interface

INTERFACES = [Interface("lo", "127.0.0.1"), Interface("eth0", "10.0.0.2"), Interface("ib0", "10.9.0.2")]
CHOSEN = {"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "=eth0", "NCCL_SOCKET_FAMILY": "AF_INET"}


@pytest.fixture(autouse=True)
def system_file(tmp_path, monkeypatch):
    monkeypatch.setattr(nccl, "SYSTEM_FILE", tmp_path / "nccl.conf")
    return nccl.SYSTEM_FILE


def settle(launcher, node=(), pinned=False):
    """All that a rank on the node ends up with, and what it leaves unused."""
    node = dict(node)
    given = node_environment(
        launcher_variables(launcher), own_variables(node), INTERFACES, INTERFACES[1], pinned=pinned
    )
    return nccl.with_files(node | given.variables), given.unused


def test_what_holds_on_any_node_is_forwarded():
    shared = ["NCCL_DEBUG", "NCCL_IB_DISABLE", "TORCH_NCCL_BLOCKING_WAIT", "PYTORCH_CUDA_ALLOC_CONF", "HF_ENDPOINT"]
    own = ["NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY", "NCCL_IB_HCA", "NCCL_TOPO_FILE", "GLOO_SOCKET_IFNAME"]
    own += ["CUDA_VISIBLE_DEVICES", "HF_HOME", "TRITON_CACHE_DIR", "PYTORCH_VERSION", "PATH", "MUSTER_API_KEY"]
    assert list(forwarded(dict.fromkeys(shared + own, "1"))) == shared


def test_a_node_without_its_own_adapters_gets_the_launchers():
    launcher = {"NCCL_IB_HCA": "mlx5_0,mlx5_1", "NCCL_IB_GID_INDEX": "3", "NCCL_DEBUG": "WARN"}
    assert settle(launcher) == (CHOSEN | launcher, {})


def test_a_nodes_own_value_wins_and_the_launchers_is_named(system_file):
    system_file.write_text("# NCCL_IB_ADDR_RANGE=old\nNCCL_IB_GID_INDEX=1\nNCCL_IB_HCA=mlx5_9\n")
    launcher = {"NCCL_IB_HCA": "mlx5_0", "NCCL_IB_GID_INDEX": "3", "NCCL_IB_ADDR_RANGE": "10.9.0.0/16"}
    variables, unused = settle(launcher, {"NCCL_IB_HCA": "mlx5_4"})
    assert variables == CHOSEN | launcher | {"NCCL_IB_HCA": "mlx5_4", "NCCL_IB_GID_INDEX": "1"}
    assert [finding.message for finding in check_unused({"a": unused, "b": unused, "c": {}})] == [
        "this command's NCCL_IB_HCA is not used on a, b: the node has its own value, mlx5_4",
        "this command's NCCL_IB_GID_INDEX is not used on a, b: the node has its own value, 1",
    ]


def test_an_interface_in_nccls_files_is_kept_unless_nic_is_given(system_file, tmp_path):
    system_file.write_text("NCCL_SOCKET_IFNAME==ib0\n")
    assert settle({}) == ({"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "=ib0"}, {})
    assert settle({"GLOO_SOCKET_IFNAME": "ib0"}, pinned=True) == (CHOSEN, {})
    (users := tmp_path / "mine.conf").write_text("NCCL_SOCKET_IFNAME=bond")
    assert settle({}, {"NCCL_CONF_FILE": str(users)})[0]["NCCL_SOCKET_IFNAME"] == "bond"


@pytest.mark.parametrize(
    ("name", "fitting", "unfitting"),
    [
        ("NCCL_SOCKET_IFNAME", ["ib", "=ib0", "bond,ib", "^lo,docker", "^=ib"], ["eno1", "=ib", "lo", "^eth,ib"]),
        ("GLOO_SOCKET_IFNAME", ["ib0", "ib0,eth0"], ["ib", "ib0,eno1", "lo"]),
    ],
)
def test_the_launchers_interface_is_passed_on_where_the_node_has_it(name, fitting, unfitting):
    for value in fitting:
        variables, unused = settle({name: value})
        assert (variables[name], unused) == (value, {})
    for value in unfitting:
        variables, unused = settle({name: value})
        assert (variables, list(unused)) == (CHOSEN, [name])


def test_paths_and_identities_stay_behind_and_are_named():
    named = dict.fromkeys(["NCCL_TOPO_FILE", "NCCL_HOSTID", "TRITON_CACHE_DIR"], "x")
    variables, unused = settle(named | dict.fromkeys(["NCCL_VERSION", "HF_HOME", "HF_TOKEN_PATH"], "x"))
    assert (variables, list(unused)) == (CHOSEN, list(named))
    assert settle(named, named)[1] == {}
