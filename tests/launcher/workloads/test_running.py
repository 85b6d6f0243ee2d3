"""Real processes under the real controller and agent, with no Ray."""

import io
import json
import os
import signal
import socket
import sys
import threading

import psutil
import pytest

from muster.configs.options import load_settings
from muster.launcher.cli.tagged import TaggedOutput
from muster.launcher.controller.attached import Attached
from muster.launcher.controller.launch import Launch
from muster.launcher.registry.journal import Journal
from muster.launcher.workloads.program.command import check_command
from muster.launcher.workloads.program.output import RunOutput
from muster.launcher.workloads.program.program import Program
from muster.launcher.workloads.program.workload import ProgramWorkload
from muster.system.network import hold_port
from muster.system.processes import ProcessId
from tests.support.deployments import ProcessHosting, wait_for

# A child, and a daemon that has left its parent, its session and its process group and ignores SIGTERM.
BROOD = "sleep 600 & echo pid $!; (trap '' TERM; setsid sleep 600 & echo pid $!); echo pid $$; echo ready"
NODE = socket.gethostname()


class Harness:
    def __init__(self, folder):
        self.folder, self.attached = folder, None
        self._streams = {"stdout": io.BytesIO(), "stderr": io.BytesIO()}
        self.output = RunOutput(folder / "logs", "rank")
        self.reading = threading.Event()
        self.reading.set()

    def start(self, *commands, grace_s=30, hang_timeout_s=None, **options):
        """Text is a shell script for the rank of its place. A list is the command of a single rank."""
        if isinstance(commands[0], str):
            commands = ["sh", "-c", 'shift $RANK; eval "$1"', "-", *commands], len(commands)
        else:
            commands = commands[0], 1
        settings = load_settings(
            {"dp": commands[1], "device": "cpu", "max_restarts": 0, "drain_timeout": grace_s} | options
        )
        program = Program(tuple(commands[0]), folder=str(self.folder), hang_timeout_s=hang_timeout_s)
        self.workload = ProgramWorkload(settings, program, self.output)
        launch = Launch.of_program(settings, f"run-{os.getpid()}", program, self.output.folder)
        self.attached = Attached(launch, ProcessHosting(), lambda *_: self.workload, Journal())
        self._showing = threading.Thread(target=self._show, daemon=True)
        self._showing.start()
        return self

    def _show(self):
        terminal = TaggedOutput("rank", self._streams)
        while (piece := self.output.unshown.get()) is not None:
            self.reading.wait(120)
            terminal.write(*piece)
        terminal.end()

    def stop(self, number):
        self.attached.stop(drain=False, number=number)

    def exit_status(self):
        assert self.attached.join(120)
        self._showing.join(120)
        return self.workload.latest.outcome.exit_status

    def failure(self):
        self.exit_status()
        return str(self.attached.controller.error)

    def text(self, stream="stdout"):
        return self._streams[stream].getvalue().decode()

    def ready(self, count=1):
        """Waits for so many to say "ready", and returns the processes that they named."""
        wait_for(lambda: self.text().count("ready") >= count, 60, "the ranks")
        return [ProcessId.of(int(line.split()[-1])) for line in self.text().splitlines() if " pid " in line]


@pytest.fixture
def run(tmp_path):
    yield (harness := Harness(tmp_path))
    for _ in range(2):
        harness.stop(signal.SIGKILL)
    assert harness.attached.join(120)


def until(file):
    return f"while [ ! -e {file} ]; do sleep 0.02; done"


def test_arguments_reach_the_program_untouched(run):
    arguments = ["a b", '{"k": "v\'s"}', "$HOME", "; exit 9", "", "*", "line\nbreak", "é", os.fsdecode(b"\xff")]
    show = "import json, sys; print(json.dumps(sys.argv[1:])); print('aside', file=sys.stderr, end='')"
    assert run.start([sys.executable, "-S", "-c", show, *arguments]).exit_status() == 0
    assert json.loads(run.text().removeprefix("[rank 0] ")) == arguments
    assert run.text("stderr") == "[rank 0] aside\n"


def test_the_first_failure_is_ours_and_ends_all_the_rest(run):
    run.start(f"{BROOD}; wait", f"seq 100; {until('go')}; echo why >&2; exit 7", "trap 'exit 3' TERM; echo ready; "
              + until("never"), grace_s=0.5)  # fmt: skip
    brood = run.ready(2)
    (run.folder / "go").touch()
    assert run.exit_status() == 7
    assert len(brood) == 3 and not any(process.find() for process in brood)
    first, *lines, last = run.failure().splitlines()
    assert first == f"rank 1 on {NODE} exited with status 7. Its last lines:"
    assert lines == [f"  | {line}" for line in (*range(82, 101), "why")]
    assert last.startswith("muster stopped ranks 0, 2.")


def test_the_earliest_failure_counts_though_the_news_of_both_comes_at_once(run):
    """Neither the agent nor its watchdog runs until rank 0 has failed because of rank 1."""
    first = f"echo pid $$; echo ready; {until('gone')}; sleep 0.7; exit 1"
    processes = run.start(first, f"echo pid $$; echo ready; {until('go')}; touch gone; kill -SEGV $$").ready(2)
    watchdog = psutil.Process(processes[0].pid).parent().parent()
    held = [watchdog, psutil.Process(run.attached.client().status().agents[0].pid)]
    for process in held:
        process.suspend()
    try:
        (run.folder / "go").touch()
        wait_for(lambda: not any(process.find() for process in processes))
    finally:
        for process in reversed(held):
            process.resume()
    assert run.exit_status() == 128 + signal.SIGSEGV
    assert run.failure().startswith(f"rank 1 on {NODE} was killed by SIGSEGV.")
    assert "\nRank 0 failed after that" in run.failure()


def test_what_a_finished_program_leaves_behind_is_ended(run):
    brood = run.start(f"{BROOD}; {until('go')}").ready()
    (run.folder / "go").touch()
    assert run.exit_status() == 0
    assert not any(process.find() for process in brood)


def test_a_stop_gives_a_wrapped_program_time_to_save(run):
    saver = "trap 'sleep 0.3; echo saved; exit 0' TERM; echo ready; " + until("never")
    run.start(["sh", "-c", 'sh -c "$0"; true', saver]).ready()
    run.stop(signal.SIGTERM)
    assert (run.exit_status(), run.attached.controller.error) == (128 + signal.SIGTERM, None)
    assert "saved" in run.text()


def test_ctrl_c_arrives_and_a_second_one_kills(run):
    stubborn = "import signal, time; signal.signal(2, lambda *_: print('no')); print('ready'); time.sleep(600)"
    run.start([sys.executable, "-S", "-c", stubborn], grace_s=600).ready()
    run.stop(signal.SIGINT)
    wait_for(lambda: "no" in run.text(), 30, "the handler")
    run.stop(signal.SIGINT)
    assert run.exit_status() == 128 + signal.SIGKILL


LISTENER = """
import os, signal, time
for number in (signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: os.write(1, b"got %d\\n" % number))
print("ready")
time.sleep(600)
"""
WRAPPED_LISTENER = ["sh", "-c", '"$@"; true', "-", sys.executable, "-S", "-c", LISTENER]


def test_each_warning_reaches_a_wrapped_program_and_stops_nothing(run):
    run.start(WRAPPED_LISTENER, grace_s=0.01).ready()
    for count, number in enumerate([signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR1], 1):
        run.attached.warn(number)
        wait_for(lambda count=count: run.text().count("got") == count, 30, "the handler")
    assert run.attached.client().status().state == "serving"
    run.stop(signal.SIGTERM)
    assert run.exit_status() == 128 + signal.SIGTERM
    assert run.text().splitlines()[1:] == ["[rank 0] got 10", "[rank 0] got 12", "[rank 0] got 10"]


@pytest.mark.parametrize(
    ("command", "grace_s", "said"),
    [
        (WRAPPED_LISTENER, 3, "got 10"),
        (["sh", "-c", "trap 'echo saved; exit 143' TERM; echo ready; " + until("never")], 600, "saved"),
    ],
    ids=["after time to save", "at once if nothing handles it"],
)
def test_sigterm_follows_the_warning_that_stops_a_program(run, command, grace_s, said):
    run.start(command, grace_s=grace_s).ready()
    run.stop(signal.SIGUSR1)
    assert run.exit_status() == 128 + signal.SIGTERM and said in run.text()


@pytest.mark.parametrize("generation", [0, 1], ids=["reaper", "watchdog"])
def test_nothing_is_left_when_a_watching_process_is_killed(run, generation):
    *_, shell = brood = run.start(f"{BROOD}; {until('go')}").ready()
    psutil.Process(shell.pid).parents()[generation].kill()
    assert run.exit_status() == 128 + signal.SIGKILL and "along with muster's" in run.failure()
    wait_for(lambda: not any(process.find() for process in brood))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_program_outlives_its_agent_and_keeps_its_exit_status(run, number):
    run.start(f"echo ready; {until('go')}; echo later; exit 4").ready()
    os.kill(run.attached.client().status().agents[0].pid, number)
    (run.folder / "go").touch()
    assert run.exit_status() == 4 and run.text().endswith("later\n")


def test_a_flood_waits_for_its_reader_loses_nothing_and_hides_no_other_rank(run):
    run.reading.clear()
    run.start("yes 0123456789 | head -n 1000000; touch written", "echo quiet")
    wait_for(lambda: run.output.backlogged)
    assert not (run.folder / "written").exists()
    run.reading.set()
    assert run.exit_status() == 0
    assert run.output.path(0).read_bytes() == b"0123456789\n" * 1_000_000
    assert run.text().count("[rank 0] 0123456789\n") == 1_000_000
    assert run.text().index("[rank 1] quiet\n") < len(run.text()) // 2


def test_a_script_whose_interpreter_is_missing(run):
    (script := run.folder / "script").write_text("#!/no/such/shell\n")
    script.chmod(0o755)
    assert run.start(["./script"]).exit_status() == 127
    assert run.failure().startswith(f"rank 0 on {NODE} could not start: No such file or directory; check its #! line")


def test_checking_a_command(tmp_path):
    def fault(executable, **variables):
        return check_command(executable, str(tmp_path), {"PATH": "/usr/bin:/bin"} | variables).fault

    (tmp_path / "train.py").touch()
    assert fault("sh") is None
    assert fault("sh", PATH="/nowhere") == "is not on the PATH"
    assert "write ./train.py" in fault("train.py")
    assert fault("./train.py") == "is not an executable file (write `python` before it)"
    assert fault("./other.py") == f"does not exist in {tmp_path}"


def test_a_held_port_is_open_to_its_server_and_given_to_nobody_else():
    with hold_port() as holder:
        port = holder.getsockname()[1]
        for _ in range(30_000):  # more than there are ports to choose from
            with socket.socket() as stranger:
                stranger.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                stranger.bind(("127.0.0.1", 0))
                assert stranger.getsockname()[1] != port
        with socket.socket() as careless, pytest.raises(OSError, match="in use"):
            careless.bind(("127.0.0.1", port))
        with socket.create_server(("127.0.0.1", port)) as server, socket.create_connection(("127.0.0.1", port)):
            server.accept()[0].close()
