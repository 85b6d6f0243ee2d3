import io
import random

import pytest

from muster.launcher.cli import tagged
from muster.launcher.workloads.program.output import RunOutput


@pytest.fixture
def terminal():
    return io.BytesIO()


@pytest.fixture
def output(terminal):
    return tagged.TaggedOutput("rank", {"stdout": terminal, "stderr": terminal})


@pytest.mark.parametrize("seed", range(20))
def test_lines_stay_whole_and_tagged_however_they_arrive(output, terminal, seed):
    chance = random.Random(seed)
    words = [b"loss", b"\n", b"\n", "é€😀".encode(), b"\xff", b"\xe2\x82", b" ", b"\x00"]
    written = {rank: b"".join(chance.choices(words, k=200)) for rank in range(3)}
    left = dict(written)
    while left:
        rank, size = chance.choice(list(left)), chance.randint(1, 9)
        output.write(rank, "stdout", left[rank][:size])
        left[rank] = left[rank][size:]
        if not left[rank]:
            del left[rank]
    output.end()
    lines = terminal.getvalue().decode().removesuffix("\n").split("\n")
    for rank, data in written.items():
        own = [line.removeprefix(f"[rank {rank}] ") for line in lines if line.startswith(f"[rank {rank}] ")]
        assert own == data.decode(errors="replace").removesuffix("\n").split("\n")


def test_an_unfinished_line_shows_and_goes_on(output, terminal, monkeypatch):
    monkeypatch.setattr(tagged, "_HOLD_S", -1)
    for rank, data in [(0, b"\r10%"), (0, b"\r20%"), (1, b"hello\r\n"), (0, b" more")]:
        output.write(rank, "stderr", data)
        output.show_overdue()
    output.end()
    assert terminal.getvalue() == b"[rank 0] \r[rank 0] 10%\r[rank 0] 20%\n[rank 1] hello\r\n[rank 0]  more\n"


def test_a_line_without_end_is_not_held_in_memory(output, terminal):
    for _ in range(10):
        output.write(0, "stdout", b"x" * 50_000)
    assert len(terminal.getvalue()) > 400_000


def test_a_log_that_cannot_be_written_costs_no_output_and_last_lines_are_short(tmp_path):
    output = RunOutput(tmp_path, "rank")
    output.path(0).symlink_to("/dev/full")
    output.write(0, "stdout", b"x" * 50_000)
    assert output.unshown.get_nowait() == (0, "stdout", b"x" * 50_000)
    assert sum(map(len, output.last_lines(0))) < 1000
