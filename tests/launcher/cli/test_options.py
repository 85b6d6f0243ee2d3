import re

import click
import pytest
from click.testing import CliRunner

from muster.configs.health import HealthSettings
from muster.configs.layout import Layout
from muster.configs.model import ModelSettings
from muster.configs.server import ServerSettings
from muster.errors import ConfigError
from muster.launcher.cli.main import cli
from muster.launcher.cli.options import setting_options
from muster.launcher.cli.peer_flags import SettingsCommand


@click.command(cls=SettingsCommand)
@setting_options(
    ModelSettings, Layout, ServerSettings, HealthSettings, leave_out=["drain_timeout"], defaults={"max_restarts": 0}
)
@click.option("--own", is_flag=True)
def command(settings, own):
    return settings, own


def run(line):
    return command.main(line.split(), standalone_mode=False)


@pytest.mark.parametrize(
    "line",
    [
        "m --tp 2 --pp 3",
        "--model-path m --tp-size 2 --pp-size=3",
        "--model m --tensor-parallel-size 2 --pipeline_parallel_size 3",
        "-tp 2 -pp 3 m",
    ],
)
def test_the_peers_spellings(line):
    settings, own = run(line)
    assert (settings.model.model, settings.layout.tp, settings.layout.pp, own) == ("m", 2, 3, False)


def test_flag_then_file_then_the_commands_default(tmp_path):
    (tmp_path / "c.yaml").write_text("max-restarts: 5\ndrain-timeout: 1\nmax-num-seqs: 7")
    assert run("")[0].health.max_restarts == 0
    settings, _ = run(f"--config {tmp_path}/c.yaml")
    assert (settings.health.max_restarts, settings.health.drain_timeout) == (5, HealthSettings().drain_timeout)
    assert settings.engine.max_running_requests == 7
    assert run(f"--config {tmp_path}/c.yaml --max-restarts 0")[0].health.max_restarts == 0


def test_a_list_may_be_repeated_or_parted_by_commas():
    assert run("--exclude a,b:1 --exclude c")[0].layout.exclude == ("a", "b:1", "c")


def test_the_api_key_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("MUSTER_API_KEY", "from-env")
    assert (run("")[0].server.api_key, run("--api-key flag")[0].server.api_key) == ("from-env", "flag")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--tp-size two", "--tp-size must be a whole number"),
        ("--tp 2 --tp-size 4", "repeats"),
        ("a --model-path b", "MODEL repeats --model-path"),
        ("--api-key=", "--api-key must be one line of text"),
        ("m --moe-a2a-backend deepep", "--moe-a2a-backend: experts are reached by all-gather"),
        ("--enable-expert-parallel --tp auto", "--enable-expert-parallel needs numbers for --tp and --dp"),
        ("--enable-dp-attention m --dp 4 --attn-dp-size 2", "mean --attn-dp-size 4, not 2; leave out --enable-dp-att"),
        ("m --gpu h100", "--gpu is not a flag of this command"),
        ("m --tokenizer-mode mistral", "--tokenizer-mode: only the checkpoint's"),
        ("m --tool-call-parser mistral", "--tool-call-parser must be .*, not 'mistral'"),
        ("--nproc_per_node 4", "--nproc_per_node: .* as --dp"),
    ],
)
def test_mistakes_name_the_flag_as_it_was_typed(line, message):
    with pytest.raises(ConfigError, match=message):
        run(line)


@pytest.mark.parametrize(
    ("line", "model", "names"),
    [
        ("m --served-model-name a b c --tp 2", "m", ["a", "b", "c"]),
        ("--served_model_name a b --model m", "m", ["a", "b"]),
        ("--served-model-name a m", "m", ["a"]),
        ("--served-model-name a b m --tp 2", "m", ["a", "b"]),
        ("--served-model-name a b --tp 2 m", "m", ["a", "b"]),
        ("--trust-remote-code m --served-model-name=a,b", "m", ["a,b"]),
    ],
)
def test_several_served_names_never_swallow_the_model(line, model, names):
    settings = run(line)[0]
    assert settings.model.model == model
    assert [settings.server.served_model_name, *settings.server.served_model_aliases] == names


def test_what_muster_does_anyway_is_accepted_and_listed_in_one_line(tmp_path, caplog):
    (tmp_path / "c.yaml").write_text("trust-remote-code: false\nenable_eplb: no\nmoe-dp-size: 1")
    switches = "--enable-auto-tool-choice --enable-prefix-caching --enable-metrics --no-enable-lora"
    assert run(f"{switches} m --tokenizer-mode deepseek_v32 --config {tmp_path}/c.yaml") == run("m")
    (line,) = caplog.messages
    in_the_file = ["trust-remote-code", "enable_eplb", "moe-dp-size"]
    assert line.partition(": ")[2].split(", ") == [*switches.split(), "--tokenizer-mode", *in_the_file]


def test_one_message_names_every_mistake(tmp_path):
    (tmp_path / "c.yaml").write_text("colour: red\nport: many")
    with pytest.raises(ConfigError) as refusal:
        run(f"demo --frobnicate 3 4 --tp two --moe-dp-size 8 -O3 --onw --config {tmp_path}/c.yaml --max-model-len 1m")
    heading, *lines = str(refusal.value).splitlines()
    named = ["--tp must", "'--frobnicate'", "one copy", "'-O3'", "'--onw'", "'colour'", "port must", "own limit"]
    assert heading.startswith("8 things") and all(one in line for one, line in zip(named, lines, strict=True))


@pytest.mark.parametrize(
    ("line", "unknown"), [("--foo 1 --bar -- python -u x", ["--foo", "--bar"]), ("--foo python -u x", ["--foo"])]
)
def test_the_flags_of_a_program_are_left_to_it(line, unknown):
    with pytest.raises(ConfigError) as refusal:
        cli.main(["run", *line.split()], standalone_mode=False)
    assert re.findall(r"unknown flag '(.*?)'", str(refusal.value)) == unknown


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pl", ["plain,plan"]),
        ("launch --gpu-i", ["plain,--gpu-id-step"]),
        ("run --device c", ["plain,cpu", "plain,cuda"]),
        ("plan --tensor-parallel-size a", ["plain,auto"]),
        ("plan de", ["plain,deepseek-v3.2", "plain,deepseek-v4-flash", "plain,deepseek-v4-pro", "plain,demo"]),
        ("launch --model ./", ["dir,./"]),
        ("plan --cluster ex", ["file,ex"]),
        ("launch --config ex", ["file,ex"]),
    ],
)
def test_the_shell_completes(typed, offered):
    asked = {
        "_MUSTER_COMPLETE": "bash_complete",
        "COMP_WORDS": f"muster {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert sorted(CliRunner().invoke(cli, prog_name="muster", env=asked).stdout.split()) == offered
