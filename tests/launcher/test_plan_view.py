import io

import pytest
from rich.console import Console

from muster.launcher.plan_view import render_plan
from tests.support.planning import node, nodes, plan


def drawn(result, width=80):
    console = Console(file=io.StringIO(), width=width)
    console.print(render_plan(result))
    return console.file.getvalue()


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_nodes_by_gpus():
    lines = rows(drawn(plan([node("a", [0, 1, 4, 5]), node("b", [1, 2])], "demo", tp=2, pp=3)))
    assert lines[2:5] == ["node GPU 0 GPU 1 GPU 2 GPU 4 GPU 5", "a 0 s0 1 s0 . 2 s1 3 s1", "b . 4 s2 5 s2 . ."]
    assert any(line.startswith("s0 0-1 (2) ") for line in lines)


def test_stages_differ_in_colour():
    segments = Console(width=80).render(render_plan(plan(nodes(1, 4), tp=2, pp=2)))
    colours = {segment.text: segment.style.color for segment in segments if segment.style}
    assert colours["0 s0"] == colours["1 s0"] != colours["2 s1"]


def test_a_large_cluster_is_folded_to_its_patterns():
    lines = rows(drawn(plan(nodes(512, 8, 80), "deepseek-v3.2", tp=8, pp=4, dp=128)))
    assert len(lines) < 24
    assert "... 507 more nodes, n4 to n510: repeats of the above" in lines
    assert "n511 s3 4088 4089 4090 4091 4092 4093 4094 4095" in lines


def test_a_long_pipeline_is_cut_short_without_being_called_a_repeat():
    text = drawn(plan(nodes(61, 1), "deepseek-v3.2", pp=61))
    assert len(text.splitlines()) < 61 and "repeats of the above" not in text and "60-60" in text


@pytest.mark.parametrize("width", [30, 80, 200])
def test_every_rank_shows_at_any_width(width):
    text = drawn(plan(nodes(2, 16), tp=8, pp=4), width)
    assert all(f" {rank} s{rank // 8}" in text for rank in range(32))


def test_a_name_is_not_markup():
    assert drawn(plan([node("[/red]", 1), node("[b]", 1)], tp=2)).count("[/red]") == 2


def test_a_crowded_node_is_cut_short():
    text = drawn(plan(nodes(1, 0), dp=1000))
    assert len(text.splitlines()) < 40 and "first 72 ranks" in text


def test_a_started_deployment_shows_no_estimate_beside_its_real_cache_size(capsys):
    result = plan(nodes(1, 1, 80), "demo")
    for started, mentions in ((False, 2), (True, 0)):
        Console(width=100).print(render_plan(result, started=started))
        assert capsys.readouterr().out.count(f"{result.kv_tokens:,}") == mentions
