"""A rank's output, on its way through a real agent."""

import os

from muster.launcher.registry.local import LocalRegistry
from tests.support.deployments import wait_for
from tests.support.llama import llama
from tests.support.sabotage import while_loading


def flood():
    os.write(1, b"chatter\n" * 2_000_000 + b"the end\n")


def test_a_flood_of_output_is_skipped_and_takes_bounded_room_on_disk():
    with llama(before=while_loading(flood, rank=0)) as deployment:
        registry = LocalRegistry()
        record = registry.find(deployment.name).record
        wait_for(lambda: "the end" in [line.text for line in registry.kept_lines(record)[-20:]], 120)
        assert deployment.status().faults == ()
    assert sum(path.stat().st_size for path in (registry.root / record.name).iterdir()) < 21 << 20
