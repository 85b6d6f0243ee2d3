from concurrent.futures import ThreadPoolExecutor

import pytest

from muster.errors import ClusterError
from muster.launcher.registry.tables import merged, open_table
from muster.protocol.keys import Key


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return open_table("numbers", int, on_a_cluster=False)


def test_writers_at_once_lose_no_row_and_leave_one_private_file(table, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: table.update(lambda rows: rows | {str(number): number}), range(24)))
    assert table.read() == {str(number): number for number in range(24)}
    (file,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert file.stat().st_mode & 0o777 == 0o600
    file.write_text("{")
    with pytest.raises(ClusterError, match=f"{file.parent} is damaged"):
        table.read()


def test_an_older_copy_brings_no_revoked_key_back_in_either_order():
    old = {"a": Key(name="a", digest="1", changed=1), "b": Key(name="b", digest="2", changed=1)}
    new = {"a": Key(name="a", changed=2)}
    assert merged(old, new) == merged(new, old) == old | new
