"""GET /, in Chromium."""

import asyncio
import contextlib
import functools
import os
import re
import signal
import socket
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from starlette.applications import Starlette

from benchmarks.faults.simulated_nodes import simulated_deployment
from muster.configs.server import ServerSettings
from muster.errors import DeploymentError
from muster.front.http.auth import RequireKey
from muster.front.http.shared_port import SharedPort
from muster.front.keys.keyring import Keyring
from muster.front.metrics import Metrics
from muster.front.routes.health import health_routes
from muster.launcher.api.drain import drain
from muster.launcher.cli.status_view import render_status
from muster.launcher.cli.terminal import out
from muster.launcher.registry.local import LocalRegistry
from muster.protocol.health import Incident, Unwell
from muster.protocol.records import Sibling
from muster.protocol.status import Event, Fault, RankStatus, ReplicaStatus, Status
from muster.system.network import LOOPBACK, bind
from tests.support import sabotage
from tests.support.browser import Browser
from tests.support.commands import Background
from tests.support.deployments import wait_for
from tests.support.llama import MODEL, PROMPT, llama
from tests.support.sabotage import while_loading
from tests.support.streams import Stream, get

MARKUP = "<img src=x onerror=alert(1)>"
# WCAG's ratio for the least readable text, after the opacity of all that holds it.
LEAST_CONTRAST = """(() => {
  const pen = document.createElement("canvas").getContext("2d");
  const luminance = layers => {
    for (const [fillStyle, globalAlpha] of layers) Object.assign(pen, {fillStyle, globalAlpha}).fillRect(0, 0, 1, 1);
    const linear = [...pen.getImageData(0, 0, 1, 1).data].map(value => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
  };
  const shown = [...document.querySelectorAll("main *")].filter(each => each.checkVisibility());
  return Math.min(...shown.filter(each => each.firstChild?.data?.trim()).map(element => {
    const styles = [];
    for (let each = element; each; each = each.parentElement) styles.unshift(getComputedStyle(each));
    const behind = styles.map(style => [style.backgroundColor, 1]);
    const opacity = styles.reduce((all, style) => all * style.opacity, 1);
    const ink = [getComputedStyle(element, "::first-line").color, opacity];
    const pair = [luminance(behind), luminance([...behind, ink])];
    return Math.max(...pair) / Math.min(...pair);
  }));
})()"""


@pytest.fixture(scope="module")
def browser():
    with contextlib.closing(Browser()) as browser:
        yield browser


def in_terminal(status):
    with out.capture() as captured:
        out.print(render_status(status))
    return " ".join(captured.get().split())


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
        assert browser.texts(".replica .key")[0] == "Replica 0 · revision 1 · given up"
        assert browser.texts("#restarts") == ["0 restarts · 1 given up"]
        assert "0 1 given up 0 - 0 1 1 serving" in in_terminal(deployment.status())
        browser.value("document.querySelector('.cell.bad').click(); document.querySelector('summary').click()")
        browser.shows(": dead · replica 0, stage 0")
        browser.shows(f"{MARKUP} [red]markup")
        assert browser.texts("img") == []
        hosts = browser.value("performance.getEntriesByType('resource').map(each => new URL(each.name).origin)")
        assert set(hosts) == {deployment.url}
    browser.shows("The server does not answer. This is how things stood at")
    assert browser.texts("#state")[0] in ("no contact", "stopped") and browser.troubles == []


def test_an_open_page_shows_the_fault_that_ends_a_launch(browser):
    with Background("launch", MODEL, "--device", "cpu", "--port", 0, "--max-restarts", 0).serving() as launch:
        browser.open(launch.url)
        browser.shows("1 serving")
        os.kill(pid := launch.status()["ranks"][0]["pid"], signal.SIGKILL)
        assert launch.process.wait(120) == 1
    browser.shows("The server does not answer.")
    assert browser.texts("#state") == ["failed"] and f"is dead: its process (pid {pid})" in browser.texts("#detail")[0]
    assert browser.texts("#legend span") == ["1 dead"] and browser.value("document.querySelector('#fault').open")


def test_a_roll_out_a_drain_the_fronts_and_recent_load_show_here_and_in_the_terminal(browser, tmp_path):
    def shown(text):
        browser.shows(text)
        return in_terminal(deployment.status())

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
        terminal = shown("revision 2 · 1 rank on 1 node")
        assert ", revision 2, up" in terminal and "1 2 serving" in terminal and " GiB 1 " in terminal
        assert browser.texts(".replica .key")[0].startswith("Replica 1 ") and len(browser.texts(".stage")) == 1
        assert "replica 1, stage 0" in browser.value("document.querySelector('.cell').title")

        with pytest.raises(DeploymentError):
            drain(LocalRegistry(), "node0")
        assert "Drained: node0" in shown("Moving off node0") and browser.texts(".name small") == ["drained"]
    assert browser.troubles == []


def status_of(name, state, detail, *replicas):
    """Each replica is given by its state and its one rank's."""
    counts = dict.fromkeys(("restarts", "running", "waiting", "generated_tokens", "tokens_per_s"), 0)
    place = {
        "pp_rank": 0,
        "tp_rank": 0,
        "node": "n",
        "node_rank": 0,
        "gpu_id": None,
        "gpu_device": None,
        "layers": None,
    }
    noon = time.mktime((2026, 3, 14, 12, 0, 0, 0, 0, -1))
    return Status(
        name=name,
        model="m",
        state=state,
        detail=detail,
        uptime_s=1,
        replicas=tuple(
            ReplicaStatus(dp_rank=n, id=n, state=state, restarts=0, requests=0, kv_tokens=0, kv_tokens_used=0)
            for n, (state, _) in enumerate(replicas)
        ),
        ranks=tuple(
            RankStatus(rank=n, dp_rank=n, local_rank=n, replica=n, state=state, **place)
            for n, (_, state) in enumerate(replicas)
        ),
        faults=(Fault(kind="dead", rank=0, node="n", gpu_id=None, phase="serving", detail="killed", time=noon),),
        events=tuple(Event(time=noon, level=level, message=level) for level in ("info", "warning", "error")),
        **counts,
    )


def on_a_shared_port(fronts, use):
    """Calls `use` with the port's URL. Each front answers with its `status` of the moment, behind its `key`."""

    def app_of(front):
        async def snapshot():
            return front.status, Metrics().totals

        routes = Starlette(routes=health_routes(SimpleNamespace(snapshot=snapshot, usage={})))
        return lambda *call: RequireKey(routes, Keyring(front.key), "token", None)(*call)

    async def serve():
        async with contextlib.AsyncExitStack() as closers:
            listeners = [closers.enter_context(bind(LOOPBACK, 0)) for _ in fronts]
            ports = [SharedPort(app_of(each), at, ServerSettings()) for each, at in zip(fronts, listeners, strict=True)]
            members = []
            for front, port in zip(fronts, ports, strict=True):
                await port.start()
                closers.push_async_callback(port.stop, 0)
                private = (socket.gethostname(), f"http://{LOOPBACK}:{port.private_port}")
                members.append(
                    Sibling(name=front.status.name, port=1, max_body_bytes=1, serves=True, fronts=(private,))
                )
            ports[0].follow(tuple(members))
            await asyncio.to_thread(use, f"http://{LOOPBACK}:{listeners[0].getsockname()[1]}")

    asyncio.run(serve())


def test_a_shared_port_links_its_pages_and_a_wrong_key_is_asked_for_only_on_a_reload(browser):
    idle = status_of("a", "serving", "scaled to zero; the next request starts a replica")
    a, b, locked = (SimpleNamespace(status=replace(idle, name=name), key=None) for name in ("a", "b", "locked"))
    locked.key = "sesame"

    def visit(url):
        browser.open(url)
        browser.shows("Several deployments share this port")
        assert browser.texts("a") == ["a", "b"]
        browser.value("document.querySelectorAll('a')[1].click()")
        browser.shows("the next request starts a replica")
        assert browser.value("document.title") == "b: scaled to zero" and browser.texts("#serving") == ["0"]
        assert " of 0" not in browser.value("document.body.innerText") + in_terminal(idle)
        assert in_terminal(idle).startswith("a is scaled to zero")

        with browser.cancelling_prompts() as prompts:
            b.key = "changed"
            browser.shows("does not accept this API key. Reload")
            assert prompts == [] and browser.texts("#state") == ["no contact"]
            browser.call("Page.reload")
            browser.shows("This page needs the API key")
            assert len(prompts) == 1
        browser.open(f"{url}/?deployment={MARKUP}")
        browser.shows(f"no deployment named '{MARKUP}'")
        assert browser.texts("h1") == ["muster"] and browser.texts("img") == []

    on_a_shared_port([a, b, locked], visit)


def test_a_pending_deployment_is_dated_and_readable_also_once_contact_is_lost(browser):
    replicas = [("failed", "dead"), ("recovering", "waiting"), ("starting", "loading"), ("stopped", "stopped")]
    status = status_of("a", "pending", "waiting for hardware", *replicas, ("serving", "serving"))
    assert re.search("^a is pending.* 03-14 12:00:00 warning .* rank 0 on n is dead: killed$", in_terminal(status))

    def check_contrast():
        for scheme in ("dark", "light"):
            browser.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
            assert 4.5 <= browser.value(LEAST_CONTRAST) < 21

    def visit(url):
        browser.open(url)
        browser.shows("waiting for hardware")
        assert browser.texts("#state.warn") == ["pending"] and browser.texts(".event .soft")[0] == "14 Mar, 12:00:00"
        check_contrast()

    on_a_shared_port([SimpleNamespace(status=status, key=None)], visit)
    browser.shows("The server does not answer.")
    assert browser.texts("#state") == ["no contact"]
    check_contrast()


def test_failing_hardware_shows_on_the_page_in_the_terminal_and_in_one_scrape_of_a_shared_port(browser):
    status = status_of("a", "serving", "serving", ("serving", "slow"))
    gpu = Incident(time=1, node="n", gpu="3", signal="lost", detail=f"cannot be reached: {MARKUP}", retires=True)
    port, note = replace(gpu, time=2, gpu=None, detail="has a bad port"), replace(gpu, time=3, detail="had Xid 31")
    ranks = (replace(status.ranks[0], steps=10, step_s=0.25, slowdown=1.5),)
    unwell = Unwell("retired", gpu), Unwell("suspect", port)
    status = replace(status, ranks=ranks, unwell=unwell, incidents=(gpu, port, note))
    assert "Retired: n:3; see `muster health` Suspect: n;" in in_terminal(status)

    def visit(url):
        browser.open(f"{url}/?deployment=a")
        browser.shows("The breaker is open")
        assert browser.texts("#incidents span + span") == [
            f"GPU 3 of n cannot be reached: {MARKUP} · retired",
            "Node n has a bad port · suspect",
            "GPU 3 of n had Xid 31",
        ]
        browser.value("document.querySelector('.cell.warn').click()")
        browser.shows("25.0 ms a step · 1.50 times its peers' time")
        assert browser.texts("img") == [] and browser.value(LEAST_CONTRAST) >= 4.5
        scrape = wait_for(lambda: "muster_deployments_unanswered 0" in (text := get(f"{url}/metrics").text) and text)
        assert re.findall(r'^muster_breaker_open{deployment="(.*)"} 1', scrape, re.MULTILINE) == ["a", "b"]

    keys = {"a": None, "b": None, "locked": "sesame"}
    on_a_shared_port([SimpleNamespace(status=replace(status, name=name), key=key) for name, key in keys.items()], visit)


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
