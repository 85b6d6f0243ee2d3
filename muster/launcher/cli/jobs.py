"""`muster status`, `logs` and `stop` for what was submitted. A name is a job's id or its deployment's name."""

import asyncio
import contextlib
import functools
import os
import re
import time
from collections.abc import Callable
from http import HTTPStatus

import aiohttp
import click
import msgspec
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from muster.configs.wording import did_you_mean, listed, quoted
from muster.errors import ClusterError, ConfigError, DeploymentError
from muster.launcher.cli.status_view import plain_table, render_status
from muster.launcher.cli.terminal import err, out
from muster.launcher.cli.watching import WATCH_S, showing
from muster.launcher.jobs.following import exit_status, follow_job, how_to_reach, outside_url, served_url, write_log
from muster.launcher.jobs.server import Job, JobServer, connect
from muster.launcher.jobs.submission import STOP_WAIT_VARIABLE
from muster.protocol.status import Status
from muster.system.keys import API_KEY_VARIABLE
from muster.system.printable import printable
from muster.system.users import is_yours, not_yours

_FRONT_S = 3
_STOP_S = 30  # past the time that Ray itself gives the job


class JobView(msgspec.Struct, frozen=True, kw_only=True):
    """What `status --json` prints."""

    schema: int = 1
    job: str
    name: str | None
    command: str | None
    state: str  # pending, running, succeeded, failed or stopped
    started: float | None  # since the epoch
    exit_status: int | None
    url: str | None = None  # of a launch that serves, from here
    url_on_head: str | None = None
    deployment: Status | None = None  # its /status, where that can be reached from here


def show_status(url: str, name: str | None, *, as_json: bool, watch: bool) -> None:
    try:
        asyncio.run(_show_status(url, name, as_json, watch))
    except KeyboardInterrupt:
        if not watch:
            raise


def show_logs(url: str, name: str | None, *, rank: int | None, follow: bool) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_show_logs(url, name, rank, follow))


def stop_job(url: str, name: str | None, *, force: bool) -> None:
    asyncio.run(_stop(url, name, force))


async def _show_status(url: str, name: str | None, as_json: bool, watch: bool) -> None:
    async with connect(url) as server:
        jobs = await server.jobs()
        if name is None and not watch and len(ours := _running(jobs)) != 1:
            views = [_view(job) for job in ours or [job for job in jobs if job.name][-10:]]
            if as_json:
                click.echo(msgspec.json.encode({"schema": 1, "jobs": views}))
            else:
                out.print(_render_list(views) if views else f"muster has submitted nothing to {server.url}.")
            return
        job, served = _choose(server, jobs, name), None
        with showing(functools.partial(_render, head=server.host), watch=watch, as_json=as_json) as show:
            while True:
                view = _view(job)
                if job.command == "launch" and not job.over:
                    served = served or served_url(await server.logs(job.id))
                    view = await _with_front(view, served, server.host)
                show(view)
                if job.over or not watch:
                    return
                await asyncio.sleep(WATCH_S)
                job = await server.known_job(job.id)


async def _show_logs(url: str, name: str | None, rank: int | None, follow: bool) -> None:
    async with connect(url) as server:
        job = _choose(server, await server.jobs(), name, or_last=True)
        if rank is not None and job.command != "run":
            raise ConfigError(
                f"--rank: job {job.id} has no output by rank. For a launch's, run this on a node of the cluster, "
                "with the head's HOST:PORT as --address"
            )
        show = write_log if rank is None else _only_rank(rank)
        if follow:
            await follow_job(server, job.id, show)
        else:
            show(await server.logs(job.id))


async def _stop(url: str, name: str | None, force: bool) -> None:
    async with connect(url) as server:
        job = _choose(server, await server.jobs(), name)
        if job.over:
            err.print(f"{job.name or job.id} had already ended.")
            return
        if not (force or is_yours(job.owner)):
            raise not_yours(job.name or job.id, job.owner)
        await server.stop(job.id)
        rays_wait = ((job.runtime_env or {}).get("env_vars") or {}).get(STOP_WAIT_VARIABLE, "")
        allowed_s = _STOP_S + (int(rays_wait) if rays_wait.isdecimal() else 0)
        deadline = time.monotonic() + allowed_s
        while not (job := await server.known_job(job.id)).over:
            if time.monotonic() > deadline:
                raise ClusterError(f"Ray took the request to stop job {job.id}, but it runs {allowed_s} s later")
            await asyncio.sleep(WATCH_S / 4)
        if job.status == "FAILED":
            raise DeploymentError(f"job {job.id} failed before it could stop; `muster logs` shows why")
        err.print(f"{job.name or job.id} is stopped.")


def _running(jobs: list[Job]) -> list[Job]:
    """muster's own only. Another's job is taken by its id alone."""
    return [job for job in jobs if job.name and not job.over]


def _choose(server: JobServer, jobs: list[Job], name: str | None, *, or_last: bool = False) -> Job:
    running = _running(jobs)
    if name is None:
        if len(running) > 1:
            raise ConfigError(f"several jobs run at {server.url}; name one of {listed([j.name for j in running], 50)}")
        if candidates := running or [job for job in jobs if job.name and or_last]:
            return candidates[-1]
        raise ConfigError(f"no job that muster submitted runs at {server.url}")
    named = [job for job in jobs if job.name == name]
    if candidates := [job for job in jobs if job.id == name] or _running(named) or named:
        return candidates[-1]
    known = {word for job in jobs for word in (job.id, job.name) if word}
    raise ConfigError(f"no job has the id or name {quoted(name)} at {server.url}{did_you_mean(name, known)}")


def _view(job: Job) -> JobView:
    return JobView(
        job=job.id,
        name=job.name,
        command=job.command,
        state=job.status.lower(),
        started=None if job.start_time is None else job.start_time / 1000,
        exit_status=exit_status(job) if job.over else None,
    )


async def _with_front(view: JobView, served: str | None, head: str) -> JobView:
    url, status = served and outside_url(served, head), None
    if url:
        key = os.environ.get(API_KEY_VARIABLE)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
            async with (
                asyncio.timeout(_FRONT_S),
                aiohttp.request("GET", f"{url}/status", headers=headers, allow_redirects=False) as response,
            ):
                if response.status == HTTPStatus.OK:
                    status = msgspec.json.decode(await response.read(), type=Status)
    return msgspec.structs.replace(view, url=url, url_on_head=served, deployment=status)


def _render(view: JobView, head: str) -> RenderableType:
    what = f"{view.name} (muster {view.command}, job {view.job})" if view.name else f"Job {view.job}"
    ending = "" if view.exit_status is None else f", exit status {view.exit_status}"
    parts: list[RenderableType] = [Text(printable(f"{what}: {view.state}{ending}"), "bold")]
    if view.deployment is not None:
        parts.append(render_status(view.deployment, view.url))
    elif view.url_on_head is not None:
        parts.append(Text(printable(how_to_reach(view.url_on_head, head))))
    elif view.command == "launch" and view.exit_status is None:
        parts.append(Text("It does not serve yet."))
    return Group(*parts)


def _render_list(views: list[JobView]) -> Table:
    table = plain_table("name", "command", "state", "started", "job")
    for view in views:
        started = "-" if view.started is None else time.strftime("%m-%d %H:%M", time.localtime(view.started))
        table.add_row(
            *(Text(printable(str(cell))) for cell in (view.name, view.command, view.state, started, view.job))
        )
    return table


def _only_rank(rank: int) -> Callable[[str], None]:
    wanted, unfinished = re.compile(rf"^\[(?:rank|node) {rank}\] .*\n", re.MULTILINE), ""

    def show(text: str) -> None:
        nonlocal unfinished
        lines, newline, unfinished = (unfinished + text).rpartition("\n")
        write_log("".join(wanted.findall(lines + newline)))

    return show
