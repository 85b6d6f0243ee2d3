"""Which GPUs are taken, with the real planner. `tests/simulation/test_tenants.py` has whole controllers."""

import functools

import pytest
from click.testing import CliRunner

from muster.cluster.placement import Busy
from muster.cluster.reservation import fit_with
from muster.configs.options import load_settings
from muster.errors import ConfigError
from muster.launcher.cli.main import cli
from muster.launcher.controller.sharing import Standing, Tenant
from muster.protocol.shares import Loss, Offer, Share
from muster.topology.described import equal_nodes


def gpus(text):
    """`0:12` are GPUs 1 and 2 of node 0."""
    return tuple((f"node{word[0]}", device) for word in text.split() for device in word[2:])


def holder(name, priority, *offers, kept=""):
    offers = tuple(Offer(gpus(text), loss) for text, loss in offers)
    held = (*gpus(kept), *(gpu for offer in offers for gpu in offer.gpus))
    return Tenant(name, 0, Share(priority=priority, held=held, offers=offers))


def taken(others, free, **layout):
    settings = load_settings({"device": "cuda"} | layout)
    fit = functools.partial(fit_with, settings, equal_nodes(2, 4), None, free, set())
    standing = Standing(Tenant("own", 1, Share(priority=5)), others, free, {}, 0)
    return standing.choose(Busy("", layout["tp"], fit), kept=0)


def test_a_tp_group_takes_what_completes_one_node_and_not_the_cheapest_gpus():
    cheap = holder("cheap", 0, ("0:0", Loss.SPARE), ("0:1", Loss.SPARE), ("0:2", Loss.SPARE), kept="0:3")
    dear = holder("dear", 1, ("1:01", Loss.VITAL))
    assert taken([cheap, dear], {"node1": 2}, tp=4, nnodes=1) == set(gpus("1:0123"))


def test_free_gpus_are_used_first_and_no_offer_is_taken_that_can_be_done_without():
    spares = holder("spares", 0, ("0:2", Loss.SPARE), ("0:1", Loss.SPARE), kept="0:0")
    full = holder("full", 0, ("1:0123", Loss.VITAL))
    assert taken([spares, full], {"node0": 1}, tp=2) == set(gpus("0:23"))


def test_gpus_that_another_user_of_ray_holds_are_not_counted_on():
    assert not taken([holder("small", 0, ("0:01", Loss.VITAL))], {"node0": 1}, tp=4)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--gpus 2", "name the team"),
        ("ml --gpus 2 --remove", "exclude each other"),
        ("m\x1bl --gpus 2", "team must be"),
        ("ml --gpus 2", "quotas belong to a Ray cluster"),
    ],
)
def test_a_quota_that_makes_no_sense_is_refused(arguments, complaint):
    with pytest.raises(ConfigError, match=complaint):
        CliRunner().invoke(cli, ["quota", *arguments.split()], catch_exceptions=False)
