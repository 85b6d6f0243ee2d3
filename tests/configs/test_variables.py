"""`${NAME}` in files."""

import json

import pytest

from muster.configs.apply_file import read_apply_file
from muster.configs.options import load_settings
from muster.configs.variables import escaped, expanded
from muster.errors import ConfigError


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "s3: ${cret} #")
    monkeypatch.setenv("size", "4")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)

    def load(text):
        (path := tmp_path / "config.yaml").write_text(text)
        return load_settings({}, path)

    return load


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("${TEAM_KEY}", "s3: ${cret} #"),
        ("$TEAM_KEY", "s3: ${cret} #"),
        ("a-${size}${size}", "a-44"),
        ("$${TEAM_KEY}", "${TEAM_KEY}"),
        ("pa$$word$X", "pa$$word$X"),
    ],
)
def test_a_key_is_what_its_variable_holds(load, written, meant):
    assert load(f'api-key: "{written}"').server.api_key == meant
    assert load(json.dumps({"api_key": written})).server.api_key == meant
    assert expanded(escaped({"api-key": [meant]}), "") == {"api-key": [meant]}


@pytest.mark.parametrize(
    ("written", "said"),
    [("${UNSET}", "'UNSET' is not set"), ("$UNSET", "'UNSET'"), ("${EMPTY}", "'EMPTY'"), ("${UNSET:-hush}", "plain")],
)
def test_a_variable_without_a_value_is_refused(load, written, said):
    with pytest.raises(ConfigError, match=f"config.yaml: .*{said}") as caught:
        load(f"api-key: {written}")
    assert "hush" not in str(caught.value)


def test_numbers_lists_and_the_file_of_apply_expand_and_an_engines_words_do_not(load, tmp_path):
    settings = load("tp: ${size}\nexclude: ['n${size}']\nengine: command\nengine_args: [sh, -c, 'x ${UNSET}']")
    assert (settings.layout.tp, settings.layout.exclude) == (4, ("n4",))
    assert settings.workload.engine_args[-1] == "x ${UNSET}"
    (path := tmp_path / "all.yaml").write_text("deployments:\n  a:\n    api-key: ${size}")
    assert read_apply_file(path, {}, {}).deployments["a"].server.api_key == "4"
