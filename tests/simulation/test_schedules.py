"""The real controller, through seeded edits and faults. `world.py` has the rules that are checked at each step."""

import hashlib
import os
import subprocess
import sys

import pytest

from muster.launcher.controller.editor import SpecEditor
from muster.launcher.controller.recorder import Recorder
from muster.launcher.controller.replicas import Replicas
from tests.simulation.schedules import Operator, run

SEEDS, BATCH = 2000, 250


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.thorough) for first in range(BATCH, SEEDS, BATCH))]
)
def test_the_rules_hold(first):
    for seed in range(first, first + BATCH):
        run(seed)


def test_a_directive_that_comes_late_does_not_undo_new_weights():
    run(206237)


def test_of_two_agents_on_a_node_only_one_starts_the_controller_of_a_term():
    run(213058)


def test_a_seed_replays_exactly_in_any_process():
    code = "from tests.simulation.test_schedules import digest; print(digest())"
    for hash_seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        replayed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True, timeout=240)
        assert replayed.strip() == digest()


def digest():
    return hashlib.sha256(repr([run(seed) for seed in range(24)]).encode()).hexdigest()


def ignore_a_full_disk(monkeypatch):
    save = Recorder._save

    def save_or_not(recorder, record):
        save(recorder, record)
        recorder._on_disk = record.version
        return True

    monkeypatch.setattr(Recorder, "_save", save_or_not)


def promise_before_the_store_has_it(monkeypatch):
    make = Recorder.__init__
    monkeypatch.setattr(Recorder, "__init__", lambda *given, **named: make(*given, **named | {"can_move": False}))


def trust_a_folder(monkeypatch):
    monkeypatch.setattr(SpecEditor, "name_files", lambda *_: None)
    monkeypatch.setattr(Replicas, "_proof", lambda *_: True)
    monkeypatch.setattr(Operator, "settle", nothing)  # which needs the files' names
    monkeypatch.setattr(Operator, "stop", nothing)


async def nothing(_):
    pass


@pytest.mark.parametrize(
    ("put_back", "broken_rule"),
    [
        (ignore_a_full_disk, "answered with success, and is forgotten|has become"),
        (promise_before_the_store_has_it, "answered with success, and is forgotten|has become|two ranks"),
        (trust_a_folder, "a request has met|equal requests get"),
    ],
)
def test_a_fault_that_is_put_back_is_found(put_back, broken_rule, monkeypatch):
    put_back(monkeypatch)
    with pytest.raises(AssertionError, match=broken_rule):
        for seed in range(SEEDS):
            run(seed)
