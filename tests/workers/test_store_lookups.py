"""Why muster writes into glibc's resolver state: if the unguarded cases stop asking, remove `_without_dns`."""

import contextlib
import select
import socket
import sys

import pytest

from tests.support.namespaces import Network

SCRIPT = """
import contextlib, os, sys
from muster.workers.distributed import collectives

def guarded(side):
    if side == sys.argv[1]:
        collectives._without_dns = contextlib.nullcontext

ports, told = os.pipe()
if not os.fork():  # torch stops asking after one failure, so each side has a process of its own
    guarded("joining")
    collectives.join_store("127.0.0.1", int(os.read(ports, 5))).set("joined", "")
    os._exit(0)
guarded("hosting")
store = collectives.host_store("127.0.0.1")
os.write(told, b"%d" % store.port)
os.wait()
"""


@pytest.mark.thorough
@pytest.mark.parametrize("unguarded", ["hosting", "joining", "neither"])
def test_each_side_of_a_store_asks_the_name_server_unless_it_is_guarded(tmp_path, unguarded):
    (settings := tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    with contextlib.closing(Network(1)) as (host,), host.mounted(settings, "/etc/resolv.conf"):
        with host.network():
            name_server = socket.socket(type=socket.SOCK_DGRAM)
        with name_server:
            name_server.bind(("127.0.0.1", 53))
            host.run(sys.executable, "-c", SCRIPT, unguarded)
            assert bool(select.select([name_server], [], [], 0)[0]) == (unguarded != "neither")
