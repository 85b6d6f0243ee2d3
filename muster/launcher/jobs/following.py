"""Following a job's log to its end, whatever happens to the connection."""

import asyncio
import contextlib
import ipaddress
import logging
import re
import signal
import sys
import time
from collections.abc import Callable
from urllib.parse import urlsplit

from muster.errors import ClusterError
from muster.launcher.jobs.server import Job, JobServer, Unavailable
from muster.system.network import Address
from muster.system.printable import printable

log = logging.getLogger(__name__)

PATIENCE_S = 600
_POLL_S = 0.5
_SERVING = re.compile(r"^Serving .* at (https?://\S+)\n", re.MULTILINE)


async def follow_job(server: JobServer, job_id: str, show: Callable[[str], None]) -> Job:
    """Shows every character of the log once, and returns the job as it ended. Only its status says that it has."""
    shown = 0

    def show_new(text: str, offset: int) -> None:
        nonlocal shown
        if new := text[max(0, shown - offset) :]:
            shown += len(new)
            show(new)

    async def stream() -> None:
        while True:
            offset = 0  # Ray starts from the top each time
            async for text in server.tail(job_id):
                show_new(text, offset)
                offset += len(text)
            await asyncio.sleep(_POLL_S)

    streaming = asyncio.create_task(stream())
    silent_since: float | None = None
    try:
        while True:
            try:
                if (job := await server.known_job(job_id)).over:
                    await _show_the_rest(server, job_id, lambda text: show_new(text, 0))
                    return job
                silent_since = None
            except Unavailable as error:
                if silent_since is None:
                    silent_since = time.monotonic()
                    log.warning("%s. The job goes on, and we keep trying for %d s.", error, PATIENCE_S)
                elif time.monotonic() - silent_since > PATIENCE_S:
                    again = f"muster logs --follow --address {server.url} {job_id}"
                    raise ClusterError(f"{error}. The job may still be running: try `{again}`") from None
            if (await asyncio.wait([streaming], timeout=_POLL_S))[0]:
                streaming.result()  # it ends only if `show` fails
    finally:
        streaming.cancel()


async def _show_the_rest(server: JobServer, job_id: str, show: Callable[[str], None]) -> None:
    """The stream lags by seconds, and may have been cut. A log that cannot be read must not cost the exit status."""
    for attempts_left in reversed(range(3)):
        try:
            return show(await server.logs(job_id))
        except Unavailable as error:
            if not attempts_left:
                log.warning("The end of the log may be missing: %s", error)
            await asyncio.sleep(_POLL_S)
    return None


def write_log(text: str) -> None:
    sys.stdout.buffer.write(text.encode(errors="replace"))
    sys.stdout.buffer.flush()


def exit_status(job: Job) -> int:
    """As a shell would give it. Ray keeps none for a job that was stopped, which is how a launch is meant to end."""
    if job.status == "STOPPED":
        return 0 if job.command == "launch" else 128 + signal.SIGTERM
    if job.status == "SUCCEEDED":
        return 0
    status = job.driver_exit_code or 1
    return status if status > 0 else 128 - status


def unlogged_cause(job: Job) -> str | None:
    """Why a job failed, where its own log cannot say."""
    if job.status != "FAILED" or (job.driver_exit_code or 0) > 0:
        return None
    if job.driver_exit_code:
        return f"muster was killed by signal {-job.driver_exit_code} on the cluster's head"
    return printable("\n".join((job.message or "Ray gives no reason").strip().splitlines()[-5:]))


def served_url(logs: str) -> str | None:
    """Where a launch says that it listens, as seen from the head."""
    return found[1] if (found := _SERVING.search(logs)) else None


def outside_url(served: str, head: str) -> str | None:
    """The same as seen from here, where the head goes by `head`. None if only the head itself can reach it."""
    parts = urlsplit(served)
    with contextlib.suppress(ValueError):
        bound = ipaddress.ip_address(parts.hostname or "")
        if bound.is_loopback:
            return None
        if bound.is_unspecified:
            return f"{parts.scheme}://{Address(head, parts.port or 80)}"
    return served


def how_to_reach(served: str, head: str) -> str:
    parts = urlsplit(served)
    port = parts.port or 80
    # A job server on loopback is either on this machine or at the end of a tunnel, and we cannot tell which.
    tunnelled = head in ("localhost", "127.0.0.1", "::1")
    tunnel = f"ssh -L {port}:{Address(parts.hostname or '', port)} {'HEAD' if tunnelled else head}"
    if (url := outside_url(served, head)) is not None:
        return f"Reach it at {url}" + (f" (if the head is another machine, after `{tunnel}`)" if tunnelled else "")
    return (
        f"It listens at {served} on the cluster's head, and nowhere else. From another machine, run `{tunnel}` "
        f"and use {parts.scheme}://127.0.0.1:{port}, or submit it with --host 0.0.0.0 and an --api-key."
    )
