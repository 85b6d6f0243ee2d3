import random

from muster.launcher.registry.journal import LINE_CHARS, Journal
from muster.launcher.workloads.output import LastLines


def test_each_line_comes_once_wherever_the_output_is_cut():
    rng = random.Random(0)
    for _ in range(300):
        lines = [f"line {number}\r{'é' * rng.randrange(9)}" for number in range(rng.randrange(4, 400))]
        log, output = "\n".join(lines).encode(), LastLines()
        first, second = sorted(rng.randrange(len(log)) for _ in range(2))
        got = output.add(log[:first]) + output.add(log[first:second]) + output.add(log[second:])
        assert got + output.finish() == lines
        assert output.last_words() == (tuple(lines[-20:]), None)


def test_a_line_without_end_takes_bounded_memory():
    output = LastLines()
    for _ in range(100):
        assert output.add(b"x" * 65536) == []
    assert output.add(b"\n") == ["x" * LINE_CHARS]


def test_a_follower_gets_what_is_new_even_after_old_lines_are_dropped():
    journal = Journal()
    journal.printed(0, map(str, range(1, 25_001)))
    assert [line.text for line in journal.lines_after(24_997, 2)] == ["24998", "24999"]
    assert [line.number for line in journal.lines_after(0, 1)] == [5001]
    assert journal.lines_after(10**30, 5) == [] and journal.lines_after(-(10**30), 1)[0].number == 5001
