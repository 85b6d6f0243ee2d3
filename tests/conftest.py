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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist a file stays in one process, for the deployments that its tests share. Long ones start first."""
    long = (
        "tests/cluster/",
        "tests/test_",
        "tests/kernels/",
        "tests/launcher/",
        "tests/front/",
        "tests/bench",
        "tests/workers/",
        "",
    )
    items.sort(key=lambda item: next(place for place, start in enumerate(long) if item.nodeid.startswith(start)))
    for item in items:
        file = item.nodeid.partition("::")[0]
        if file.startswith("tests/gpu/"):
            group = "gpu"
        elif file.startswith("tests/cluster/"):  # a cluster for each process is dear, and one for all is the long pole
            group = "second cluster" if file.endswith(("test_recovery.py", "test_submit.py")) else "first cluster"
        else:
            group = file
        item.add_marker(pytest.mark.xdist_group(group))
