"""A report in the terminal and in Markdown, and two saved reports compared."""

import io
import json
import re

import msgspec
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from rich.console import Console

from muster.diagnostics import saved
from muster.diagnostics.check import build_report
from muster.diagnostics.markdown import report_markdown
from muster.diagnostics.report import Gap, Link, Network, NodeReport, Nvidia
from muster.diagnostics.saved import Change, compare, read_report
from muster.diagnostics.view import render_report
from muster.errors import ConfigError
from muster.launcher.cli.check_env import check_env
from tests.diagnostics.machines import GIB, SITE, h100, machine

OTHER_NCCL = {"nccl": "2.29.2", "libraries": {"nccl": "/usr/lib/libnccl.so.2"}}
AWKWARD = "[red]a|b`<img src=x>**c** @all \\|\x1b[2J\u202e\n# d"


def terminal(report, width=200):
    console = Console(file=io.StringIO(), width=width)
    console.print(render_report(report))
    return console.file.getvalue()


def as_json(report):
    return json.dumps(msgspec.to_builtins(report), indent=2, ensure_ascii=False)


def test_three_cuda_versions_each_have_their_own_label():
    text = terminal(build_report([machine(toolkit={"nvcc": "12.4.131"}, software={"torch_cuda": "12.8"})]))
    for label, version in (("driver's CUDA", "13.0"), ("nvcc", "12.4.131"), ("torch's CUDA", "12.8")):
        assert re.search(rf"^  {label} +{version}", text, re.MULTILINE)


def test_what_is_shared_stands_once_and_the_rest_is_a_table_of_differences():
    silent = NodeReport(name="d", gaps={"node": Gap(kind="hung", reason="did not answer within 15 s")})
    text = terminal(build_report([machine("a"), machine("b", torch=OTHER_NCCL), machine("c"), silent]))
    assert text.count("580.65.06") == 1
    differences = text.partition("Differences")[2].partition("\n\n")[0].strip().splitlines()
    assert [re.split(r"  +", line.strip()) for line in differences[1:]] == [
        ["CUDA: NCCL", "a, c", f"2.28.9 ({SITE}/nvidia/nccl/lib/libnccl.so.2)"],
        ["b (odd one out)", "2.29.2 (/usr/lib/libnccl.so.2)"],
    ]
    assert text.splitlines()[-1] == "Not ready: 2 errors (see d, b) and 0 warnings."


def test_a_head_without_gpus_differs_in_that_alone():
    head = machine("head", nvidia=Nvidia(absent="no driver"), torch={"nccl": None}, backends={"triton": "no GPU"})
    text = terminal(build_report([head, machine("a"), machine("b")]))
    assert text.count("odd one out") == 1 and "CUDA, on 2 GPU nodes" in text


def test_a_large_cluster_is_as_short_as_it_is_uniform():
    small_shm = {"shm_bytes": GIB // 2, "shm_free_bytes": GIB // 2}
    text = terminal(build_report([machine(f"n{index}", limits=small_shm) for index in range(200)]))
    assert text.count("--shm-size") == 1 and len(text.splitlines()) < 100


def test_names_stay_text_in_the_terminal():
    text = terminal(build_report([machine("a"), machine(AWKWARD, torch=OTHER_NCCL, variables={"NCCL_X": AWKWARD})]))
    assert "[red]a|b`<img src=x>**c** @all \\|\\x1b[2J\\u202e" in text
    assert "\x1b" not in text and "\u202e" not in text


def test_names_stay_text_in_markdown():
    def shape(name):
        report = build_report([machine("a"), machine(name, torch=OTHER_NCCL, variables={"NCCL_X": name})])
        blocks = MarkdownIt("commonmark").enable("table").parse(report_markdown(report))
        spans = [span for block in blocks for span in block.children or ()]
        return [block.type for block in blocks], spans

    (blocks, spans), (plain_blocks, _) = shape(AWKWARD), shape("b")
    assert blocks == plain_blocks
    assert {span.content for span in spans if span.type == "html_inline"} == {"<br>"}
    assert not any("@all" in span.content for span in spans if span.type != "code_inline")
    assert "[red]a|b`<img src=x>**c** @all \\|\\x1b[2J\\u202e" in {span.content for span in spans}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_report_reads_the_same_however_it_was_saved(tmp_path, encoding):
    report = build_report([machine("nœud")])
    (tmp_path / "a.json").write_text(as_json(report) + "\n\n", encoding=encoding, newline="\r\n")
    assert read_report(tmp_path / "a.json") == report


def test_the_first_form_of_the_format_and_later_additions_are_read(tmp_path):
    finding = {"level": "error", "node": "a", "check": "later", "message": "m", "fix": None}
    (tmp_path / "a").write_text(json.dumps({"schema": 1, "nodes": [{"name": "a", "new": 1}], "findings": [finding]}))
    assert not read_report(tmp_path / "a").ok


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "not JSON"),
        (b"System\n  OS  Debian", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b'{"schema": 1, "warnings": [], "ranks": []}', "not a check-env report"),
        (b'{"schema": 2, "machines": []}', "newer muster"),
        (b'{"schema": 1, "nodes": [{"name": 3}], "findings": []}', r"damaged report.*nodes\[0\].name"),
        (b'{"schema": 1, "nodes": [{"name": "a"}, {"name": "a"}], "findings": []}', "two nodes are named 'a'"),
        (b" " * 2**20 + b"{}", "larger than the limit"),
        (None, "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_by_name(tmp_path, monkeypatch, content, said):
    monkeypatch.setattr(saved, "MAX_BYTES", 2**20)
    if content is not None:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ConfigError, match=f"a.json: .*{said}"):
        read_report(tmp_path / "a.json")


def test_compare_shows_what_changed_and_nothing_that_merely_wanders():
    def network(speed):
        return Network(links=(Link(source="a", target="b", gbit_per_s=speed, round_trip_us=speed),))

    before = build_report([machine("a"), machine("b"), machine("gone")], network(20))
    wandered = [machine(name, system={"available_bytes": GIB}) for name in ("gone", "b", "a")]
    assert compare(before, build_report(wandered, network(25))) == []

    swapped = {"gpus": (h100(0), h100(1, uuid="GPU-new"))}
    nodes = [machine("a", nvidia=swapped), machine("b", torch=OTHER_NCCL, variables={"NCCL_DEBUG": "INFO"})]
    *changes, finding = compare(before, build_report(nodes, network(2)))
    assert changes == [
        Change("a", "GPUs: UUID of GPU 1", "GPU-1", "GPU-new"),
        Change("b", "CUDA: NCCL", f"2.28.9 ({SITE}/nvidia/nccl/lib/libnccl.so.2)", "2.29.2 (/usr/lib/libnccl.so.2)"),
        Change("b", "Variables: NCCL_DEBUG", "not set", "INFO"),
        Change("gone", "node", "present", "absent"),
        Change("a", "Gbit/s to b", "20", "2"),
    ]
    assert (finding.node, finding.before, finding.after[:21]) == ("b", "none", "error: NCCL is 2.29.2")


@pytest.mark.parametrize("form", [[], ["--json"], ["--markdown"]])
def test_the_command_compares_two_machines_and_masks_what_a_file_holds(tmp_path, form):
    (tmp_path / "a").write_text(as_json(build_report([machine("old")])))
    later = as_json(build_report([machine("new", packages={"ray": "2.70.0"}, variables={"HF_TOKEN": "x"})]))
    (tmp_path / "b").write_text(later.replace("***", "unmasked"))
    done = CliRunner().invoke(check_env, ["--compare", f"{tmp_path}/a", f"{tmp_path}/b", *form])
    assert done.exit_code == 0 and "2.70.0" in done.stdout and "HF_TOKEN" in done.stdout
    assert "unmasked" not in done.stdout


@pytest.mark.parametrize(
    "flags", [["--json", "--markdown"], ["--timeout", "nan"], ["--timeout", "0"], ["--compare", "a", "b", "--network"]]
)
def test_flags_that_make_no_sense_are_refused(flags):
    error = CliRunner().invoke(check_env, flags).exception
    assert isinstance(error, ConfigError) and flags[0] in str(error)
