import pytest

from muster.system.users import current_user


@pytest.mark.parametrize(
    ("given", "name"), [("Zoë Lu", "Zoë Lu"), ("ann\r\n", "ann"), ("a\nb", "a b"), ("e\udcffve\x1b", r"e\udcffve\x1b")]
)
def test_a_name_is_one_line_that_can_be_stored(monkeypatch, given, name):
    monkeypatch.setenv("MUSTER_USER", given)
    assert current_user() == name
