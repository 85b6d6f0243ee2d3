from contextlib import closing

from muster.protocol.inbox import FromLead, Inbox
from muster.protocol.requests import Sampling, Submit
from muster.protocol.wire import Connection
from tests.support.deployments import wait_for


def test_a_flood_of_long_prompts_is_read_a_little_between_steps():
    with closing(Inbox("127.0.0.1", 60)) as inbox, closing(Connection(inbox.endpoint, b"front", FromLead)) as front:
        for request in range(20):
            front.send(Submit(request, [7] * 100_000, Sampling(max_tokens=1)))
        turns = []
        wait_for(lambda: turns.append([order.request for order in inbox.receive()]) or 19 in turns[-1])
    assert [request for turn in turns for request in turn] == list(range(20))
    assert max(map(len, turns)) <= 3
