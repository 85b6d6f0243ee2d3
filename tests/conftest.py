import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run many processes on few cores
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["HF_HUB_OFFLINE"] = "1"  # `./dev test` fetches the one hub model beforehand
for name in ("RAY_ADDRESS", "MUSTER_API_KEY", "FORCE_COLOR"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


SCHEDULES = "tests/simulation/test_schedules.py::test_the_rules_hold"
# Groups and files. CI prints `--durations`, by which to keep this in order.
LONGEST_FIRST = (
    SCHEDULES,  # side by side on all the workers
    "first cluster",
    "second cluster",
    "tests/cluster/",
    "tests/kernels/attention/test_simulated",
    "tests/kernels/layers/test_layers_interpreted",
    "tests/test_",
    "tests/launcher/",
    "tests/front/",
    "tests/bench",
    "tests/diagnostics/",
    "tests/workers/",
    "",
)
ON_THE_SECOND_CLUSTER = ("test_changes.py", "test_recovery.py", "test_run.py", "test_submit.py")


def group_of(item):
    """Under xdist a group stays in one process, for the cluster or the deployments that its tests share."""
    if item.nodeid.startswith("tests/gpu/"):
        return "gpu"
    if "ray_cluster" in item.fixturenames:  # a cluster for each process is dear, and one for all would end last
        return "second cluster" if item.path.name in ON_THE_SECOND_CLUSTER else "first cluster"
    if item.nodeid.startswith(SCHEDULES):
        return f"{SCHEDULES} from {item.callspec.id}"  # xdist takes a group with a bracket for a parameter
    return item.nodeid.partition("::")[0]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [group_of(item).startswith(start) for start in LONGEST_FIRST].index(True))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
