"""Usage on its way from the fronts to the record."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from muster.front.keys.call import HttpCall
from muster.front.keys.limits import Limits
from muster.front.keys.meter import Meter
from muster.front.metrics import Metrics
from muster.launcher.controller.usage import UsageBook
from muster.protocol.keys import Key
from muster.protocol.records import Record
from muster.protocol.wire import Endpoint

RECORD = Record(name="chat", model="", url="", host="", pid=1, started=0, control=Endpoint("", b""))


def new_meter():
    return Meter(Limits(lambda: 0), Metrics())


@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_lost_or_counted_twice_when_messages_are_lost_and_controllers_and_fronts_are_replaced(seed):
    def exchange(meter, loss):
        report = meter.report()
        if dice.random() >= loss:
            book.hear(report)
        if dice.random() >= loss:
            meter.reported = book.heard(report)

    dice, record, sent = random.Random(seed), RECORD, Counter()
    book, meters = UsageBook(record), [new_meter(), new_meter()]
    for _ in range(400):
        meter, event = dice.choice(meters), dice.random()
        if event < 0.5:
            sent[name := dice.choice("abcdefgh")] += 1
            meter.end(HttpCall(key=Key(name=name)), 429)
        elif event < 0.85:
            exchange(meter, loss=0.3)
        elif event < 0.92:
            record = replace(record, usage=book.to_store(0))
        elif event < 0.97:
            book = UsageBook(record)
        else:
            exchange(meter, loss=0)
            exchange(meter, loss=0)
            meters[meters.index(meter)] = new_meter()
            book.keep_apart([each.report().source for each in meters])
            record = replace(record, usage=book.to_store(0))
    for meter in 2 * meters:
        exchange(meter, loss=0)
    assert {name: usage.rejected for name, usage in book.total.items()} == sent
    assert UsageBook(replace(record, usage=book.to_store(0))).total == book.total
    assert not any(meter.report().by_key for meter in meters)
