"""The examples in the README and docs. Those that need no cluster or GPU are run, and the rest are parsed."""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

import click
import pytest
from click.testing import CliRunner

from muster.configs.apply_file import read_apply_file
from muster.configs.cluster import InventorySettings
from muster.configs.options import OPTIONS, load_settings, read_options
from muster.errors import ConfigError
from muster.launcher.cli.main import cli
from muster.launcher.cli.peer_flags import set_aside
from muster.topology.described import read_cluster
from tests.front.harness import smollm_folder
from tests.support.commands import Background, muster
from tests.support.deployments import wait_for
from tests.support.needs import need_program

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
DEFAULT_URL = "http://127.0.0.1:30000"
SHELL_OPERATORS = {"|", ">", ">>", "&", "&&", ";"}


class Example(NamedTuple):
    page: str
    text: str


def blocks(*languages):
    found = ((page, fence) for page in PAGES for fence in FENCE.finditer(page.read_text()))
    return [Example(page.name, fence[2]) for page, fence in found if fence[1] in languages]


def shell_lines(examples):
    for page, text in examples:
        yield from (Example(page, line.removeprefix("$ ").strip()) for line in text.replace("\\\n", " ").splitlines())


def each(examples):
    assert examples
    return pytest.mark.parametrize(
        "example", examples, ids=lambda one: f"{one.page}: {' '.join(one.text.split())[:60]}"
    )


LINES = list(shell_lines(blocks("sh", "console", "")))
SHIPPED = [path for suffix in ("py", "yaml", "sbatch") for path in sorted(ROOT.glob(f"examples/**/*.{suffix}"))]
COMMANDS = [
    Example(page, found[1])
    for page, line in (*LINES, *shell_lines((path.name, path.read_text()) for path in SHIPPED))
    if (
        found := re.search(
            r"(?:^(?:\w+=\S* )*|^#  +|entrypoint: |^srun .*? |^ray job submit .* -- )(muster [a-z-].*)", line
        )
    )
]
SYNOPSES = [command for command in COMMANDS if re.search(r" \[(--|[A-Z]+\])", command.text)]
WHOLE = [command for command in COMMANDS if command not in SYNOPSES]
NEED_NO_CLUSTER = [command for command in WHOLE if "--address" not in command.text]
LAUNCHES = [block for block in blocks("python") if "with muster.launch(" in block.text]
MENTIONS = [
    Example(page.name, span)
    for page in PAGES
    for span in re.findall(r"`([^`]+)`", FENCE.sub("", page.read_text()))
    if span.startswith("muster ")
]


def arguments_of(line):
    words = shlex.split(line, comments=True)[1:]
    return words[: next((at for at, word in enumerate(words) if word in SHELL_OPERATORS), None)]


def find_command(words):
    command = cli
    while isinstance(command, click.Group) and words and re.fullmatch(r"[a-z][a-z-]*", words[0]):
        name, *words = words
        if (command := command.get_command(click.Context(command), name)) is None:
            raise click.UsageError(f"there is no command {name}")
    return command, words


def parse(words):
    """As far as muster gets before it opens a file or a socket."""
    command, rest = find_command(words)
    if "--help" in rest or "--version" in rest:
        return
    context = command.make_context(command.name, rest)
    given = context.params
    settings = {name.removeprefix("setting_"): value for name, value in given.items() if name.startswith("setting_")}
    read_options(
        {name: value for name, value in settings.items() if value not in (None, False, ())} | set_aside(context)
    )
    if command.name == "submit":
        parse(list(given["arguments"]))


def unknown_flags(mention):
    command, rest = find_command(mention.partition(" -- ")[0].split()[1:])
    commands = [command]
    if command.name == "submit":
        commands += [find_command([word])[0] for word in rest if word in ("launch", "run", "check-env")]
    if command.context_settings.get("ignore_unknown_options"):  # it hands them on to a launch
        commands.append(find_command(["launch"])[0])
    known = {flag for one in commands for option in one.get_params(click.Context(one)) for flag in option.opts}
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(rest))) - known


def run(command, env=None):
    """Its output. `muster` and `python` are those under test."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | (env or {})
    environment = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


@each(WHOLE)
def test_a_command_is_accepted(example):
    parse(arguments_of(example.text))


def test_the_commands_and_flags_that_the_text_names_exist():
    assert len(MENTIONS) > 10
    assert {mention: flags for mention in (*SYNOPSES, *MENTIONS) if (flags := unknown_flags(mention.text))} == {}


@pytest.mark.parametrize(
    "line",
    ["lunch demo", "plan --tpp 2", "plan --tp two", "bench step --rank 2", "submit --address URL run --np 2 -- true"],
)
def test_a_wrong_example_would_be_noticed(line):
    with pytest.raises((click.UsageError, ConfigError)):
        parse(line.split())
    assert unknown_flags("muster logs [NAME] [--ranks N] [--follow]") == {"--ranks"}


def text_of(page):
    return (ROOT / "docs" / page).read_text()


def spans(text):
    return re.findall(r"`([^`\n]+)`", text)


def test_every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page():
    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", FENCE.sub("", page.read_text())):
            target = page.parent / (path or page.name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            if not target.exists() or anchor not in {"", *anchors}:
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    listed = re.findall(r"\]\((docs/.*?)\)", PAGES[0].read_text().partition("## Docs")[2])
    assert {ROOT / path for path in listed} == set(PAGES[1:])


def test_the_architecture_names_files_that_exist_and_orders_packages_as_the_import_check_does():
    page = text_of("architecture.md")
    paths = [span for span in spans(page) if re.fullmatch(r"[\w./]+(/|\.py|\.toml)", span)]
    missing = [path for path in paths if not any((folder / path).exists() for folder in (ROOT, ROOT / "muster"))]
    assert len(paths) > 50 and missing == []

    rows = re.findall(r"^\| (`.*?) \|", page.partition("## The packages")[2].partition("\n## ")[0], re.MULTILINE)
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = [layer for contract in contracts for layer in contract.get("layers", ())]
    assert [" | ".join(Path(span).stem for span in spans(row)) for row in rows] == layers


def test_each_message_to_look_up_is_one_that_muster_gives():
    def strings(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value

    given = "\n".join(string for path in ROOT.glob("muster/**/*.py") for string in strings(path))
    messages = re.findall(r"^\| `(.*?)` \|", text_of("troubleshooting.md"), re.MULTILINE)
    gone = [each for each in messages if not re.search(".*".join(map(re.escape, each.split("…"))), given)]
    assert len(messages) > 40 and gone == []


def test_the_table_of_costs_is_what_the_settings_declare():
    rows = re.findall(r"^\| (nothing|front|model|relaunch) \| (.*?) \|", text_of("tasks/operating.md"), re.MULTILINE)
    of_a_launch = [field for field in OPTIONS if field.owner is not InventorySettings]
    assert {name: cost for cost, names in rows for name in spans(names)} == {
        field.spellings[0]: field.cost for field in of_a_launch if field.cost not in ("rollout", "identity")
    }


@each(blocks("yaml"))
def test_a_file_loads(example, tmp_path):
    (path := tmp_path / "example.yaml").write_text(example.text)
    if re.search("^deployments:", example.text, re.MULTILINE):
        assert read_apply_file(path, {}, {})[1]
    else:
        assert read_cluster(path) if re.search("^nodes:", example.text, re.MULTILINE) else load_settings({}, path)


@each([command for command in NEED_NO_CLUSTER if command.text.startswith("muster plan ")])
def test_a_plan_is_drawn_as_shown(example, monkeypatch):
    monkeypatch.chdir(ROOT)
    drawn = CliRunner().invoke(cli, arguments_of(example.text), catch_exceptions=False).stdout
    assert drawn.startswith("tp=") and "warning" not in drawn
    for _, block in blocks("console", ""):
        if block.startswith(prompt := f"$ {example.text}\n"):
            assert block.removeprefix(prompt).split() == drawn.split()


@each(
    [command for command in NEED_NO_CLUSTER if command.text.startswith("muster run ") and command.page.endswith(".md")]
)
def test_a_training_runs(example):
    output = run(["sh", "-c", example.text], env={"CUDA_VISIBLE_DEVICES": ""})
    losses = [float(loss) for loss in re.findall(r"^\[rank 0\] step \d+: loss (\S+) over", output, re.MULTILINE)]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2


@each([block for block in blocks("python") if DEFAULT_URL not in block.text and block not in LAUNCHES])
def test_a_python_example_runs(example):
    assert run([sys.executable, "-c", example.text])


IN_A_RAY_PROGRAM = """
import psutil, ray
ray.init(num_cpus=1, include_dashboard=False)
address = ray.get_runtime_context().gcs_address
{example}
ranks = [rank.pid for rank in deployment.status().ranks]
assert all(ranks) and not [pid for pid in ranks if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]
assert ray.get_runtime_context().gcs_address == address and ray.get(ray.remote(lambda: 7).remote()) == 7
"""


@each(LAUNCHES)
@pytest.mark.thorough
def test_a_python_launch_uses_the_programs_own_ray_and_leaves_it_running(example):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks the cloud metadata addresses
        quiet = {"HOME": home, "RAY_TMPDIR": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        quiet["RAY_worker_niceness"] = "0"  # or other tests' processes starve its workers
        output = run([sys.executable, "-c", IN_A_RAY_PROGRAM.format(example=example.text)], quiet)
    assert " serving\n" in output and "(raylet)" not in output


@pytest.mark.thorough
def test_the_tutorials_deployment_answers_alike_through_its_faults():
    need_program("curl")
    part = text_of("tutorial.md").partition("## 2. ")[2].partition("## 6. ")[0]
    start, *lines = [line for _, block in FENCE.findall(part) for line in block.splitlines()]

    def status():
        return json.loads(muster("status", "first", "--json").stdout)

    try:
        run(["sh", "-c", f"{start} --port 0"])
        first, answers = status(), []
        pids = {"RANK_PID": str(first["ranks"][0]["pid"]), "CONTROLLER_PID": str(first["controller"]["pid"])}
        for line in lines:
            if line.startswith("muster scale"):
                wait_for(lambda: (now := status())["state"] == "serving" and now["restarts"] == 1, 240)
                assert status()["controller"] != first["controller"]
            output = run(["sh", "-c", line.replace(DEFAULT_URL, first["fronts"][0]["url"])], pids)
            if line.startswith("curl"):
                answers.append(json.loads(output)["choices"][0]["token_ids"])
        assert len(answers) == 2 and len(answers[0]) == 8 and answers[0] == answers[1]
        assert (status()["state"], status()["revision"]) == ("stopped", 2)
    finally:
        muster("stop", "first")


def test_the_readmes_chat_serves_every_client_in_the_docs():
    need_program("curl")
    smollm_folder()
    (start,) = [text for page, text in NEED_NO_CLUSTER if page == "README.md" and text.startswith("muster launch ")]
    curls = [text for _, text in LINES if text.startswith("curl ") and DEFAULT_URL in text]
    programs = [text for _, text in blocks("python") if DEFAULT_URL in text]
    *looks, stop = [text for page, text in WHOLE if page == "README.md" and re.match("muster (status|logs|stop)", text)]
    assert curls and programs and looks

    # A port that nothing else has, and an end to a sampled reply that would run on.
    with Background(*arguments_of(start), "--port", 0, "--context-length", 128).serving() as launch:
        for curl in curls:
            assert run(["sh", "-c", f"{curl.replace(DEFAULT_URL, launch.url)} --fail-with-body"])
        for program in programs:
            assert run([sys.executable, "-c", program.replace(DEFAULT_URL, launch.url)]).strip()
        for look in looks:
            assert "serving" in run(["sh", "-c", look])
        run(["sh", "-c", stop])
        assert launch.process.wait(60) == 0
