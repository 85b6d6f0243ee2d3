"""GET /, in Chromium."""

import contextlib
import functools
import os
import re
import signal

import pytest

from benchmarks.faults.simulated_nodes import simulated_deployment
from muster.errors import DeploymentError
from muster.launcher.api.drain import drain
from muster.launcher.cli.status_view import render_status
from muster.launcher.cli.terminal import out
from muster.launcher.registry.local import LocalRegistry
from tests.support import sabotage
from tests.support.browser import Browser
from tests.support.deployments import wait_for
from tests.support.llama import PROMPT, llama
from tests.support.sabotage import while_loading
from tests.support.streams import Stream

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with contextlib.closing(Browser()) as browser:
        yield browser


def test_it_follows_a_deployment_behind_a_key_keeps_text_as_text_and_says_when_the_server_is_gone(browser):
    options = {"name": "chat", "served_model_name": MARKUP, "api_key": "sesame", "max_restarts": 0}
    with llama(
        pp=2, dp=2, logical_gpus=4, before=while_loading(sabotage.print_escapes, rank=0), **options
    ) as deployment:
        browser.open(deployment.url.replace("//", "//anyone:sesame@"))
        browser.shows("4 serving")
        assert browser.value("document.title") == "chat: serving" and MARKUP in browser.texts("#about")[0]
        assert [text.split("\n")[0] for text in browser.texts(".cell.good")] == [
            f"GPU {n} · rank {n}" for n in range(4)
        ]
        assert browser.texts(".stage")[:2] == ["Stage 0 · layers 0–1 · rank 0", "Stage 1 · layers 2–3 · rank 1"]

        Stream(deployment.url, PROMPT, 7, headers={"Authorization": "Bearer sesame"}).result()
        browser.shows("7 in all")
        os.kill(deployment.status().ranks[0].pid, signal.SIGKILL)
        browser.shows("Replica 0 is given up")
        assert browser.texts("#state") == ["degraded"]
        assert [browser.texts(f".cell.{tone}")[0].split("\n")[1] for tone in ("bad", "idle")] == ["dead", "stopped"]
        browser.value("document.querySelector('.cell.bad').click(); document.querySelector('summary').click()")
        browser.shows(": dead · replica 0, stage 0")
        browser.shows(f"{MARKUP} [red]markup")
        assert browser.texts("img") == []
        hosts = browser.value("performance.getEntriesByType('resource').map(each => new URL(each.name).origin)")
        assert set(hosts) == {deployment.url}
    browser.shows("The server does not answer. This is how things stood at")
    assert browser.texts("#state") == ["no contact"] and browser.troubles == []


def test_a_roll_out_a_drain_the_fronts_and_recent_load_show_here_and_in_the_terminal(browser, tmp_path):
    def shown(text):
        browser.shows(text)
        with out.capture() as captured:
            out.print(render_status(deployment.status()))
        return " ".join(captured.get().split())

    gate = while_loading(functools.partial(sabotage.wait_for_file, tmp_path / "go"), rank=0)
    with llama(fronts=2, logical_gpus=2, before=sabotage.with_running_requests(3, gate)) as deployment:
        wait_for(lambda: Stream(deployment.url, PROMPT, 20).result() and len(deployment.status().history) > 1, 120)
        browser.open(deployment.url)
        terminal = shown(f"pid {deployment.status().fronts[1].pid} · {deployment.url}")
        assert re.search(r"Last \d+ s: \S*█\S* up to [1-9].* Fronts: 2 on ", terminal)
        curves = browser.value("[...document.querySelectorAll('.card polyline')].map(each => each.points.length)")
        assert len(curves) == 3 and min(curves) > 2 and browser.texts(".scale span")[1] != "peak 0"

        deployment.update(max_running_requests=3, wait=False)
        terminal = shown("Replica 1 · revision 2 · starting")
        assert "0 1 serving" in terminal and "1 2 starting" in terminal
        assert browser.texts("#change")[0] == "Rolling out revision 2: 0 of 1 replica ready" in terminal
        (tmp_path / "go").touch()
        assert ", revision 2, up" in shown("revision 2 · 1 rank on 1 node")

        with pytest.raises(DeploymentError):
            drain(LocalRegistry(), "node0")
        assert "Drained: node0" in shown("Moving off node0") and browser.texts(".name small") == ["drained"]
    assert browser.troubles == []


def test_one_dead_rank_among_1024_is_in_view_here_and_in_the_terminal(browser):
    deployment, nodes = simulated_deployment(1024, max_restarts=0)
    with deployment:
        nodes.kill("replica 62.0/8", "\x1b[2J killed")
        wait_for(lambda: deployment.status().state == "degraded")
        browser.open(deployment.url)
        browser.shows("1,008 serving")
        assert len(browser.texts(".cell")) == 1024 and len(browser.texts(".node")) == 128
        box = browser.value("document.querySelector('.cell.bad').getBoundingClientRect().toJSON()")
        assert box["width"] >= 12 and box["bottom"] < 1080
        assert browser.value("document.documentElement.scrollWidth <= innerWidth") and browser.troubles == []

        with out.capture() as captured:
            out.print(render_status(deployment.status()))
    rows = [line.split() for line in captured.get().splitlines()]
    assert (
        len(rows) < 60 and next(row for row in rows if row and row[0].isdigit() and "running," not in row)[0] == "1000"
    )
    assert "\\x1b[2J" in captured.get() and "\x1b[2J" not in captured.get()
