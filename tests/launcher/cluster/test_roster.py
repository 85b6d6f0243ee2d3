import pytest

from muster.cluster.forming.roster import find_roster, shared_token
from muster.cluster.forming.slurm import expand_hosts
from muster.configs.options import load_settings
from muster.errors import ConfigError
from muster.system.network import Address

BATCH_SCRIPT = {
    "SLURM_JOB_ID": "4711",
    "SLURM_JOB_NODELIST": "gpu[08-11]",
    "SLURM_NNODES": "4",
    "SLURM_NTASKS": "4",
    "SLURM_NODEID": "0",
    "SLURM_PROCID": "0",
}
SRUN = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[09-11]",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_NODEID": "2",
}
FLAGS = {"nnodes": 2, "node_rank": 1, "dist_init_addr": "[fd77::1]:5000"}


def roster(environ, **flags):
    return find_roster(load_settings(flags), environ)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("alone", ["alone"]),
        ("gpu[08-10,12],login", ["gpu08", "gpu09", "gpu10", "gpu12", "login"]),
        ("n[9-10]", ["n9", "n10"]),
        ("r[1-2]-n[3,5]-ib", ["r1-n3-ib", "r1-n5-ib", "r2-n3-ib", "r2-n5-ib"]),
    ],
)
def test_a_node_list_is_expanded_in_order(text, hosts):
    assert expand_hosts(text, "LIST") == hosts


@pytest.mark.parametrize("text", ["gpu[1-", "gpu[a-b]", "a,,b", "gpu[5-1]", "n[0-999999999]", "n" + "[0-9]" * 40])
def test_a_bad_or_absurd_node_list_is_refused(text):
    with pytest.raises(ConfigError, match=r"^LIST"):
        expand_hosts(text, "LIST")


def test_under_srun_all_three_come_from_the_step():
    found = roster(SRUN)
    assert (found.nnodes, found.node_rank, found.address.host) == (3, 2, "gpu09")
    assert found.describe(1) == "node 1 (gpu10)"
    assert found.address == roster(SRUN | {"SLURM_NODEID": "0"}).address
    assert found.address != roster(SRUN | {"SLURM_STEP_ID": "1"}).address


def test_flags_override_slurm_and_the_address_variable():
    assert roster(SRUN, dist_init_addr="ib9:7")[:3] == (3, 2, Address("ib9", 7))
    assert roster(SRUN | {"RAY_ADDRESS": "a:1"}, **FLAGS)[:3] == (2, 1, Address("fd77::1", 5000))


@pytest.mark.parametrize(
    ("environ", "flags"),
    [
        ({}, {}),
        ({}, {"nnodes": 2}),
        ({}, FLAGS | {"nnodes": 1, "node_rank": 0}),
        (BATCH_SCRIPT, {}),
        (SRUN | {"SLURM_STEP_NODELIST": "gpu09", "SLURM_STEP_NUM_TASKS": "1", "SLURM_NODEID": "0"}, {}),
        (SRUN, {"address": "head:6379", "nnodes": 3}),
        (SRUN, {"nnodes": 1}),
        (SRUN | {"RAY_ADDRESS": "head:6379"}, {}),
    ],
)
def test_nothing_is_formed_by_a_single_task_or_beside_a_cluster(environ, flags):
    assert roster(environ, **flags) is None


@pytest.mark.parametrize(
    ("environ", "flags", "message"),
    [
        ({}, {"node_rank": 1}, "add --nnodes and --dist-init-addr"),
        ({}, {"nnodes": 2, "dist_init_addr": "a:1"}, "add --node-rank$"),
        ({}, FLAGS | {"node_rank": 2}, "nodes are 0 to 1"),
        ({}, FLAGS | {"address": "head:6379"}, "keep one"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "24"}, {}, "24 tasks on 3 nodes.*--ntasks-per-node=1"),
        (SRUN, {"nnodes": 2}, "Slurm's 3 nodes"),
    ],
)
def test_flags_that_do_not_add_up_are_refused(environ, flags, message):
    with pytest.raises(ConfigError, match=message):
        roster(environ, **flags)


def test_the_token_is_found_where_ray_looks_or_else_explained(tmp_path):
    environ = {"HOME": str(tmp_path)}
    with pytest.raises(ConfigError, match=r"has none\. Make one with `ray get-auth-token --generate`"):
        shared_token(environ)
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("at-home\n")
    assert shared_token(environ) == "at-home"

    environ["RAY_AUTH_TOKEN_PATH"] = str(tmp_path / "named")
    with pytest.raises(ConfigError, match=r"RAY_AUTH_TOKEN_PATH names .*named: No such file"):
        shared_token(environ)
    (tmp_path / "named").write_bytes(b"\xef\xbb\xbfnamed\r\n")
    assert shared_token(environ) == "named"
    assert shared_token(environ | {"RAY_AUTH_TOKEN": "given"}) == "given"
