"""`muster submit` against Ray's real job server."""

import contextlib
import json
import re
import selectors
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

import muster as package
from tests.support.commands import MUSTER, Background, muster
from tests.support.deployments import NO_TLS, wait_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ddp.py"


def ask_ray(cluster, path):
    time.sleep(0.2)  # most callers poll, and an answer costs the head much
    with cluster[0].network():
        headers = {"Authorization": f"Bearer {cluster.token}"}
        answer = httpx.get(cluster.jobs_url + path, headers=headers, timeout=60, **NO_TLS)
    return answer.raise_for_status()


def all_that_ray_shows(cluster, job_id):
    details = [f"/api/v0/{kind}?detail=1&limit=10000" for kind in ("actors", "tasks", "runtime_envs", "jobs")]
    return "".join(ask_ray(cluster, path).text for path in ("/api/jobs/", f"/api/jobs/{job_id}/logs", *details))


def left_over(cluster, job_id):
    """The job's actors and placement groups that still exist."""
    driver = ask_ray(cluster, f"/api/jobs/{job_id}").json()["job_id"]
    actors, groups = (
        ask_ray(cluster, f"/api/v0/{kind}?limit=10000").json()["data"]["result"]["result"]
        for kind in ("actors", "placement_groups")
    )
    own = [each for each in (*actors, *groups) if driver in (each.get("job_id"), each.get("creator_job_id"))]
    assert own
    return [each for each in own if each["state"] not in ("DEAD", "REMOVED")]


@pytest.fixture(autouse=True)
def _no_job_outlives_its_test(ray_cluster):
    yield
    for job in ask_ray(ray_cluster, "/api/jobs/").json():
        if job["submission_id"] and job["status"] in ("PENDING", "RUNNING"):
            muster("stop", "--address", ray_cluster.jobs_url, job["submission_id"], host=ray_cluster[0])


@contextlib.contextmanager
def without_muster(cluster):
    folder = Path(package.__file__).parent
    with contextlib.ExitStack() as mounts:
        for host in cluster.hosts:
            host.run("mount", "-t", "tmpfs", "tmpfs", folder)
            mounts.callback(host.run, "umount", "--lazy", folder)
        assert cluster[0].run(*MUSTER, "--version", check=False).returncode != 0
        yield


def losses(output):
    return re.findall(r"step \d+: loss \S+ over 3 ranks", output)


@pytest.mark.thorough
def test_two_trainings_at_once_on_a_cluster_without_muster_match_torchrun(ray_cluster, tmp_path):
    (work := tmp_path / "work").mkdir()
    shutil.copy(EXAMPLE, work)
    (work / ".git").mkdir()
    with (work / ".git" / "pack").open("wb") as history:
        history.truncate(1 << 30)
    # No rank goes on before all six have their GPUs, so the two jobs surely overlap.
    (work / "train.sh").write_text(
        "#!/bin/sh\n"
        'echo "on $(hostname) GPU $(echo $CUDA_VISIBLE_DEVICES | cut -d, -f$((LOCAL_RANK + 1))) of $LOCAL_WORLD_SIZE"\n'
        f"touch {tmp_path}/seated.$$; while [ $(ls {tmp_path} | grep -c seated) -lt 6 ]; do sleep 0.2; done\n"
        "exec python train_ddp.py\n"
    )
    (work / "train.sh").chmod(0o755)

    def submit(_):
        command = [*MUSTER, "submit", "--address", ray_cluster.jobs_url, "--working-dir", work, "run"]
        command += ["--dp", "3", "--nnodes", "2", "--skip-preflight", "--", "./train.sh"]
        with ray_cluster[2].network():  # that node's network, but our own files
            return subprocess.run(command, env=ray_cluster.environment, capture_output=True, text=True, timeout=200)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    expected = losses(ray_cluster[0].run(*torchrun, "--nproc-per-node", 3, EXAMPLE).stdout)
    assert len(expected) == 10
    with without_muster(ray_cluster), ThreadPoolExecutor() as pool:
        jobs = list(pool.map(submit, range(2)))
    seats = set()
    for job in jobs:
        assert job.returncode == 0, job.stdout + job.stderr
        assert losses(job.stdout) == expected
        found = re.findall(r"on (node\d) GPU (\d) of (\d)", job.stdout)
        assert sorted(share for *_, share in found) == ["1", "2", "2"]
        seats |= {(node, gpu) for node, gpu, _ in found}
    assert len(seats) == 6


class Relay:
    """Passes connections from a port on a host's loopback to the job server, until it is told to drop them."""

    def __init__(self, host, target):
        self.down, self._over, self._target = False, False, target
        with host.network():
            self._listener = socket.create_server(("127.0.0.1", 0))
            self._thread = threading.Thread(target=self._serve)
            self._thread.start()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def close(self):
        self._over = True
        self._thread.join()

    def _serve(self):
        with self._listener, selectors.DefaultSelector() as ends:
            ends.register(self._listener, selectors.EVENT_READ)

            def drop(*sockets):
                for each in sockets:
                    ends.unregister(each)
                    each.close()

            while not self._over:
                for key, _ in ends.select(0.05)[:1]:
                    if key.data is None:
                        near, far = self._listener.accept()[0], socket.create_connection(self._target)
                        ends.register(near, selectors.EVENT_READ, far)
                        ends.register(far, selectors.EVENT_READ, near)
                        continue
                    with contextlib.suppress(OSError):
                        if data := key.fileobj.recv(1 << 16):
                            key.data.sendall(data)
                            continue
                    drop(key.fileobj, key.data)
                if self.down or self._over:
                    drop(*(key.fileobj for key in list(ends.get_map().values()) if key.data))


PROGRAM = """
import json, os, sys, time
assert "ODD=" in open(f"/proc/{os.getppid()}/environ").read(), "the job's Ray workers have its variables too"
variables = [os.environ[name][::-1] for name in ("OMP_NUM_THREADS", "PYTHONUNBUFFERED", "ODD")]
print(json.dumps([*sys.argv[2:], *variables]))
for step in ("one", "two", "three"):
    os.write(1, b"step \\xff " + step.encode() + b"\\n")
    while not os.path.exists(os.path.join(sys.argv[1], step)):
        time.sleep(0.05)
sys.exit(7)
"""


@pytest.mark.thorough
def test_a_job_gets_its_arguments_and_variables_and_is_followed_through_an_outage(ray_cluster, tmp_path):
    arguments, odd = ['{"a": [1, "b c"]}', "it's", 'a "b"', "$HOME `id` ; exit 3", "", "--config"], "hunter2 ${HOME} $X"
    (other_ray := tmp_path / "ray-2.99.0.dist-info").mkdir()
    (other_ray / "METADATA").write_text("Name: ray\nVersion: 2.99.0\n")
    variables = {"ODD": odd, "PYTHONPATH": str(tmp_path)}
    with contextlib.closing(Relay(ray_cluster[2], (ray_cluster[0].address, 8265))) as relay:
        flags = ["--address", relay.url, "--env", "OMP_NUM_THREADS=7", "--env", "PYTHONUNBUFFERED=mine", "--env", "ODD"]
        command = ["run", "--device", "cpu", "--", "python", "-c", PROGRAM, tmp_path, *arguments]
        with Background("submit", *flags, *command, host=ray_cluster[2], env=variables) as job:
            job_id = job.wait_for_line(r"as job (\S+)")[1]
            job.wait_for_line("step . one")
            relay.down = True
            job.wait_for_line("The job goes on")
            (tmp_path / "one").touch()
            relay.down = False
            job.wait_for_line("step . two")
            (tmp_path / "two").touch()
            (tmp_path / "three").touch()
            assert job.process.wait(60) == 7
            first, *steps = re.findall(r"^\[rank 0\] (.*)", job.output, re.MULTILINE)
            assert re.match(r"warning: the cluster runs Ray \S+ and this machine has 2\.99\.0", job.output)
            assert "rank 0 on node0 exited with status 7" in job.output
    assert json.loads(first) == [*arguments, "7", "enim", odd[::-1]]
    assert steps == [f"step \ufffd {step}" for step in ("one", "two", "three")]
    assert "hunter2" not in all_that_ray_shows(ray_cluster, job_id)
    logs = muster("logs", "--address", ray_cluster.jobs_url, "--rank", 0, job_id, host=ray_cluster[2]).stdout
    assert logs.splitlines() == [f"[rank 0] {line}" for line in (first, *steps)]


def test_a_submitted_launch_serves_keeps_its_secrets_and_stops_by_name(ray_cluster, tmp_path):
    (config := tmp_path / "serve.yaml").write_text("model: demo\ndevice: cpu\napi_key: hunter2-key\nhost: 0.0.0.0\n")
    here, at = ray_cluster[2], ("--address", ray_cluster.jobs_url)
    variables = ["--env", "HF_TOKEN=hunter2-token", "--env", "OTHER=hunter2-other"]
    command = ["submit", *at, "--no-wait", *variables, "launch", "--config", config, "--name", "chat", "--port", 31000]
    submitted = muster(*command, host=here)
    config.unlink()
    job_id, url = submitted.stdout.strip(), f"http://{ray_cluster[0].address}:31000"
    assert submitted.returncode == 0 and url in submitted.stderr, submitted.stderr

    with Background(
        "status", *at, "chat", "--watch", "--json", host=here, env={"MUSTER_API_KEY": "hunter2-key"}
    ) as watch:
        status = json.loads(watch.wait_for_line(r'.*"deployment":\{.*\n')[0])
        assert (status["job"], status["url"], status["deployment"]["state"]) == (job_id, url, "serving")
        with here.network(), httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            body = {"prompt": [1, 2, 3], "max_tokens": 2}
            assert client.post("/v1/completions", json=body).status_code == 401
            key = {"Authorization": "Bearer hunter2-key"}
            assert client.post("/v1/completions", json=body, headers=key).status_code == 200
            added = muster("keys", "add", "far", "--deployments", "chat", *at, host=here)
            (secret,), (its_job,) = added.stdout.splitlines(), re.findall(r"as job (\S+)", added.stderr)
            assert client.post("/v1/completions", json=body, headers={"X-Api-Key": secret}).status_code == 200
        assert secret not in all_that_ray_shows(ray_cluster, its_job)
        assert "hunter2" not in all_that_ray_shows(ray_cluster, job_id)
        for pid in ray_cluster[0].processes():
            with contextlib.suppress(psutil.Error):
                assert "hunter2" not in " ".join(psutil.Process(pid).cmdline())
        again = muster("submit", *at, "launch", "demo", "--name", "chat", host=here)
        assert again.returncode == 2 and "already running" in again.stderr
        assert "belongs to" in muster("stop", *at, "chat", host=here, env={"MUSTER_USER": "guest"}).stderr
        assert muster("stop", *at, "chat", host=here).returncode == 0
        assert watch.process.wait(60) == 0
        assert json.loads(watch.output.splitlines()[-1])["state"] == "stopped"
    wait_for(lambda: not left_over(ray_cluster, job_id), 30, "its actors to go")


@pytest.mark.thorough
def test_rays_own_job_commands_work_and_leave_nothing(ray_cluster):
    def ray_job(verb, *arguments):
        ray_cluster[0].run("ray", "job", verb, "--address", ray_cluster.jobs_url, *arguments)

    jobs = {
        "plain-launch": (["launch", "demo", "--device", "cpu", "--port", 0], "Serving demo"),
        "plain-run": (["run", "--dp", 1, "--", "sh", "-c", "echo threads $OMP_NUM_THREADS; sleep 600"], "threads 5"),
    }
    own = json.dumps({"env_vars": {"OMP_NUM_THREADS": "5"}})
    for job_id, (command, _) in jobs.items():
        ray_job("submit", "--no-wait", "--submission-id", job_id, "--runtime-env-json", own, "--", "muster", *command)
    for job_id, (_, line) in jobs.items():

        def arrived(job_id=job_id, line=line):
            logs = ask_ray(ray_cluster, f"/api/jobs/{job_id}/logs").json()["logs"]
            assert ask_ray(ray_cluster, f"/api/jobs/{job_id}").json()["status"] != "FAILED", logs
            return line in logs

        wait_for(arrived, 180, line)
        assert left_over(ray_cluster, job_id)
        ray_job("stop", "--no-wait", job_id)
    wait_for(lambda: not any(left_over(ray_cluster, job_id) for job_id in jobs), 60, "their actors and GPUs to go")


@pytest.mark.parametrize(
    ("address", "variables", "message"),
    [
        ("http://10.77.0.1:8265", {"RAY_AUTH_TOKEN": "wrong"}, "refused our token"),
        ("http://10.77.0.1:8265", {"RAY_AUTH_TOKEN": ""}, "wants a token"),
        ("http://10.77.0.1:6379", {}, "Is that Ray's dashboard"),
    ],
)
def test_a_cluster_that_will_not_have_us(ray_cluster, address, variables, message):
    done = muster("submit", "--address", address, "run", "--", "true", host=ray_cluster[2], env=variables)
    assert done.returncode == 1
    assert done.stderr.startswith("error: ") and message in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.thorough
def test_a_submitted_launch_is_changed_through_the_same_url(ray_cluster, tmp_path):
    (config := tmp_path / "more.yaml").write_text("dp: 2\nmax-queued-requests: 5\n")
    here, at = ray_cluster[2], ("--address", ray_cluster.jobs_url)
    with Background("submit", *at, "launch", "demo", "--device", "cpu", "--name", "sent", host=here) as launch:
        launch.wait_for_line("Serving demo")
        changed = muster("update", "sent", *at, "--config", config, host=here, timeout=240)
        assert changed.returncode == 0 and "sent serves revision 1 with 2 replicas" in changed.stdout, changed
        refused = muster("rollback", "sent", *at, host=here)
        assert refused.returncode == 2 and "no revision served before" in refused.stdout
