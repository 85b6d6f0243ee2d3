"""Programs that stand still, and programs that only seem to."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from muster.launcher.agent.progress import Progress
from muster.launcher.workloads.program.hang import Hang
from muster.protocol.agents import Standstill
from muster.system.processes import ProcessId, end_processes
from tests.launcher.workloads.test_running import NODE, run  # noqa: F401
from tests.support import sleeper
from tests.support.deployments import wait_for

SLEEPER = f"exec {sys.executable} {sleeper.__file__}"
POLLING = "exec(compile('def _try_get_data():\\n while 1: time.sleep(0.01); {}\\n_try_get_data()', {!r}, 'exec'))"
IN_A_COLLECTIVE = '  File "/x/torch/distributed/distributed_c10d.py", line 1, in all_reduce'


@pytest.mark.thorough
def test_a_rank_that_sleeps_while_its_peer_waits_is_named_and_the_run_starts_again(run):  # noqa: F811
    run.start(SLEEPER, SLEEPER, hang_timeout_s=5, max_restarts=1)
    assert run.attached.join(240) and run.attached.controller.error is None
    (fault,) = (journal := run.attached.controller.journal).faults
    assert (fault.kind, fault.rank, fault.waiting_ranks) == ("stuck", 1, (0,)) and "in fall_asleep" in fault.stack
    told = "\n".join(line.text for line in journal.lines)
    assert f"rank 1 on {NODE} is stuck: no rank has made progress for" in told and "done 4.0" in told
    assert "in all_reduce" in told.partition("The stack of rank 0:")[2]


def test_without_the_flag_status_says_stuck_until_it_goes_on(run):  # noqa: F811
    (waits := run.folder / "torch/distributed/waits.py").parent.mkdir(parents=True)
    waits.write_text("import signal; signal.signal(signal.SIGUSR2, lambda *_: 0); signal.pause()\nwhile 1: pass")
    run.start(f"exec {sys.executable} -S {waits}", "exec sleep 600", step_timeout=1)

    def states():
        return [rank.state for rank in run.attached.controller.status.status().ranks]

    wait_for(lambda: run.attached.controller and states() == ["waiting", "stuck"], 120)
    psutil.Process(run.attached.controller.status.status().ranks[0].pid).send_signal(signal.SIGUSR2)
    wait_for(lambda: states() == ["serving"] * 2, 120)
    assert not run.attached.controller.journal.faults


@pytest.mark.parametrize(
    ("code", "gpu_is_idle", "stands_still"),
    [
        ("time.sleep(600)", False, True),
        ("while 1: time.sleep(0.01)", False, False),
        (POLLING.format("os.read(0, 100)", "/torch/distributed/rendezvous.py"), False, True),
        (POLLING.format("pass", "/torch/utils/data/dataloader.py"), False, True),
        (POLLING.format("os.read(0, 1)", "/torch/utils/data/dataloader.py"), False, False),
        ("while 1: pass", False, False),
        ("while 1: pass", True, True),
        ("while 1: open('/dev/null', 'wb').write(bytes(1 << 20))", True, False),
    ],
    ids=[
        "asleep",
        "light work",
        "joining",
        "a loader that hangs",
        "a slow loader",
        "computing",
        "spinning beside an idle GPU",
        "writing",
    ],
)
def test_what_counts_as_progress(code, gpu_is_idle, stands_still):
    command = ["sh", "-c", '"$@"; true', "-", sys.executable, "-S", "-uc", f"import os, time; print()\n{code}"]
    with Path("/dev/zero").open() as zeros, subprocess.Popen(command, stdin=zeros, stdout=subprocess.PIPE) as wrapper:
        identity = ProcessId.of(wrapper.pid)
        try:
            wrapper.stdout.readline()
            progress, (program,) = Progress(identity, 100, lambda: gpu_is_idle), psutil.Process(wrapper.pid).children()

            def usage():
                if "write" in code or "read" in code:
                    return program.io_counters()
                return program.num_ctx_switches()

            def look():
                progress.look(0.1)
                return progress.standstill

            if stands_still:
                assert "in <module>" in wait_for(lambda: (now := look()) and now.seconds > 0.25 and now.stack, 120)
            else:
                for _ in range(3):
                    assert look() is None
                    before = usage(), program.cpu_times()
                    wait_for(
                        lambda then=before: (
                            usage() != then[0] or (code.endswith("pass") and program.cpu_times() != then[1])
                        ),
                        120,
                    )
        finally:
            end_processes([identity], 10)


@pytest.mark.parametrize(
    ("stacks", "spinning", "culprit", "said"),
    [
        ([IN_A_COLLECTIVE, "load", "load"], [], 1, "the others wait for it"),
        (["item", "sleep"], [0], 1, "the others wait for it"),
        ([IN_A_COLLECTIVE, IN_A_COLLECTIVE, f"save\n{IN_A_COLLECTIVE}"], [], 2, "at another place"),
        ([None, None], [], 0, "nothing tells one from the others"),
    ],
)
def test_the_culprit_is_one_that_does_not_wait_or_else_the_odd_one(stacks, spinning, culprit, said):
    hang = Hang({number: Standstill(9, stack, number in spinning) for number, stack in enumerate(stacks)})
    assert hang.culprit == culprit and said in hang.detail("rank")
    assert hang.stacks("rank").count("The stack of") == len(set(stacks))
