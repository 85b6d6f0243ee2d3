"""What `muster submit` refuses, and what it packs, before it speaks to any cluster."""

import click
import pytest

from muster.errors import ConfigError
from muster.launcher.cli.submit import pack, print_json_apart, submit


def packed(*arguments, **variables):
    return pack(click.Context(submit), list(arguments), variables)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan"], "launch, run or check-env"),
        (["launch"], "name a model"),
        (["launch", "demo", "--tp", "0"], "--tp must be"),
        (["launch", "demo", "--config", "missing.yaml"], "missing.yaml: cannot be read"),
        (["run", "--address", "head:6379", "--", "true"], "--address cannot follow `run`"),
        (["run", "--dp", "2"], "name the program"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ConfigError, match=message):
        packed(*arguments)


def test_the_address_is_asked_for_in_its_place(monkeypatch):
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    with pytest.raises(ConfigError, match="name Ray's dashboard before `launch`"):
        submit.main(["launch", "demo"], standalone_mode=False)
    with pytest.raises(ConfigError, match="--address goes before `launch`"):
        submit.main(["launch", "demo", "--address", "http://head:8265"], standalone_mode=False)


def test_the_programs_own_flags_are_not_taken_for_ours(tmp_path, monkeypatch):
    (config := tmp_path / "run.yaml").write_text("dp: 2\nname: mine\naddress: elsewhere:6379\n")
    monkeypatch.setenv("LOCAL", "from here")
    program = ["train", "--config", "theirs.yaml", "--env", "x", "--", "--address=y"]
    name, _, parcel = packed("run", f"--config={config}", "--env", "LOCAL", "--", *program, OUTER="1")
    assert parcel.arguments == ["run", "--name", "mine", "--env=OUTER=1", "--env=LOCAL=from here", "--", *program]
    assert (name, parcel.config) == ("mine", {"dp": "2", "name": "mine"})


def test_an_engines_own_flags_are_not_taken_for_ours():
    flags = ["--engine", "command", "--", "/opt/bin/serve", "--config", "theirs.yaml", "--port", "{port}"]
    name, _, parcel = packed("launch", *flags)
    assert name.startswith("serve-") and parcel.arguments == ["launch", "--name", name, *flags]


def test_a_key_in_the_environment_protects_a_submitted_launch_too(monkeypatch):
    monkeypatch.setenv("MUSTER_API_KEY", "hunter2")
    assert packed("launch", "demo")[2].own_variables == {"MUSTER_API_KEY": "hunter2"}
    assert not packed("run", "true")[2].own_variables


def test_standard_output_holds_a_jobs_json_alone(capsys):
    print_json_apart('Running entrypoint\n{not this\n{\n  "schema": 1\n}\nwarning: late\n')
    assert capsys.readouterr() == ('{\n  "schema": 1\n}\n', "Running entrypoint\n{not this\nwarning: late\n")
