"""The parts of `muster bench kernels` that need no GPU."""

import pytest
from click.testing import CliRunner

from muster.bench.kernels.cases import TOPK, cases, matching_cases
from muster.bench.kernels.command import kernels
from muster.bench.kernels.report import print_tables
from muster.errors import ConfigError
from muster.kernels.attention import registry


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "cannot run: no card"), (["--plot", "a.gif"], ".png or .svg"), (["--save", "absent/a.json"], "no folder")],
)
def test_it_refuses_before_measuring(flags, message, monkeypatch):
    monkeypatch.setattr(registry, "backend_support", lambda: {"triton": "no card"})
    with pytest.raises(ConfigError, match=message):
        CliRunner().invoke(kernels, flags, catch_exceptions=False)


def test_patterns_pick_cases():
    assert matching_cases([]) == cases()
    picked = matching_cases(["Decode, 16 heads: 1 x *", "Prefill*: 128 heads, 8k*"])
    assert [case.name for case in picked] == ["1 x 8k", "1 x 128k", "128 heads, 8k context"]
    with pytest.raises(ConfigError, match=r"(?s)'1 x 9k' matches none.*Decode, 128 heads: 32 x 8k"):
        matching_cases(["*", "1 x 9k"])


def test_a_ragged_case_has_the_work_of_its_uniform_twin():
    uniform = {case.name: case for case in cases() if case.group == "Decode, 16 heads"}
    ragged = [case for case in cases() if case.name.endswith("ragged")]
    assert ragged
    for case in ragged:
        assert case.least_bytes == uniform[case.name.split(",")[0]].least_bytes
        assert TOPK < min(case.contexts) < max(case.contexts) / 5


def test_the_table_sets_ours_against_the_fastest_peer(capsys):
    def row(ours, peer):
        us = {"auto": {"chain": ours}, "triton": {"chain": ours, "top-k": 3}, "flashinfer": {"top-k": 7}}
        us["sgl-kernel"] = {"chain": peer, "top-k": 9}
        return {"group": "Decode", "case": "1 x 8k", "floor_us": 1, "us": us, "error": 0.002, "overlap": 1}

    print_tables({"gpu": "H100", "copy_tb_s": 3, "versions": {}, "skipped": {}, "rows": [row(10, 10), row(10, 40)]})
    printed = capsys.readouterr().out
    assert "Decode: 2.00x in the geometric mean" in printed and "3.0 / 7.0" in printed
