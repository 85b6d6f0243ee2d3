"""A deployment as a Python program, or a command, holds it."""

import atexit
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, Unpack, overload

from muster.cluster.access import ClusterAccess
from muster.configs.options import names_of
from muster.configs.settings import Settings
from muster.downloads import check_local_weights
from muster.errors import DeploymentError, MusterError, RequestError
from muster.launcher.api import changes
from muster.launcher.api.calls import Caller, Completion, is_batch
from muster.launcher.api.keywords import LaunchKeywords, SamplingKeywords, StrPath, read_keywords
from muster.launcher.controller.attached import Attached
from muster.launcher.controller.detached import detach
from muster.launcher.controller.hosting import Hosting
from muster.launcher.controller.launch import Launch, serving
from muster.launcher.controller.ray_hosting import RayHosting
from muster.launcher.registry.client import Client, NoController
from muster.launcher.registry.journal import Journal
from muster.protocol.commands import AskAccess, AskStatus
from muster.protocol.spec import Change
from muster.protocol.status import Status
from muster.topology.plan import Plan

_POLL_S = 0.05
_WAIT_S = 0.25
_FIRST_ANSWER_S = 120

Prompt = str | Sequence[int]


class Deployment:
    """Made by `muster.launch` or `muster.connect`. Any thread may use it."""

    def __init__(
        self, client: Client, attached: Attached | None = None, closers: contextlib.ExitStack | None = None
    ) -> None:
        self._client, self._attached, self._closers = client, attached, closers or contextlib.ExitStack()
        self._closed = False
        self._caller: Caller | None = None
        self._plan: Plan | None = None
        self._last: Status | None = None
        atexit.register(self.close)

    @property
    def name(self) -> str:
        """What `muster status`, `logs` and `stop` know it by."""
        return self._client.record.name

    @property
    def url(self) -> str:
        """Of the first front. An OpenAI client's base URL is this and /v1."""
        return self._client.record.url

    @property
    def plan(self) -> Plan:
        """Where the ranks are now. A recovery may have moved some."""
        if not self._closed and (answer := self._client.ask(AskAccess())) is not None:
            self._plan = answer.plan or self._plan
        if self._plan is None:
            raise DeploymentError(f"the deployment {self.name} has no ranks")
        return self._plan

    def status(self) -> Status:
        """What GET /status gives. It can still be read after `close`."""
        if self._last is None or not self._closed or self._attached is not None:
            self._last = self._client.status()
        return self._last

    @overload
    def generate(self, prompt: Prompt, **sampling: Unpack[SamplingKeywords]) -> Completion: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Sequence[Prompt], **sampling: Unpack[SamplingKeywords]) -> list[Completion]: ...
    def generate(self, prompt: Any, **sampling: Unpack[SamplingKeywords]) -> Completion | list[Completion]:
        """Completes text or token ids. A list of prompts runs as a batch and gives a list. Raises RequestError."""
        batch = is_batch(prompt)
        completions = self._open_caller().whole(prompt if batch else [prompt], sampling)
        return completions if batch else completions[0]

    def stream(self, prompt: Prompt, **sampling: Unpack[SamplingKeywords]) -> Iterator[Completion]:
        """Yields a completion piece by piece. Leaving the loop early gives the request up."""
        if is_batch(prompt):
            raise RequestError("stream takes one prompt", param="prompt")
        yield from self._open_caller().pieces(prompt, sampling)

    def scale(self, dp: int, *, wait: bool = True) -> None:
        """Adds or removes replicas, as `muster scale` does. Raises DeploymentError if they do not all start."""
        self._follow(changes.scale(self._open_client(), dp), wait)

    def update(
        self,
        model: StrPath | None = None,
        *,
        config: StrPath | None = None,
        wait: bool = True,
        **keywords: Unpack[LaunchKeywords],
    ) -> None:
        """Rolls a new model or new settings out, as `muster update` does. None puts a setting back to its default.

        Raises DeploymentError if the new revision fails, once the old one serves again.
        """
        given = read_keywords("Deployment.update", model, config, keywords, LaunchKeywords.__optional_keys__)
        reset = names_of([name for name, value in keywords.items() if value is None])
        self._follow(changes.update(self._open_client(), given, reset), wait)

    def rollback(self, *, wait: bool = True) -> None:
        """Returns to the revision that served before, as `muster rollback` does."""
        self._follow(changes.rollback(self._open_client()), wait)

    def sleep(self, *, drop_weights: bool = False, wait: bool = True) -> None:
        """Lets open requests finish, frees the cache and moves the weights to the host, as `muster sleep` does."""
        self._follow(changes.sleep(self._open_client(), drop_weights=drop_weights), wait)

    def wake(self, *, wait: bool = True) -> None:
        """Raises DeploymentError if the memory cannot be had, and then sleeps on."""
        self._follow(changes.wake(self._open_client()), wait)

    def update_weights(self, folder: StrPath, *, wait: bool = True) -> None:
        """Replaces the weights in place by those in a folder that every node has. The config and the tokenizer stay.

        Raises DeploymentError, having changed nothing, if a name or a shape differs.
        """
        self._follow(changes.update_weights(self._open_client(), Path(folder)), wait)

    def wait(self) -> None:
        """Blocks until it has been stopped, or raises DeploymentError once it has failed for good."""
        while _check(self._client) is not None:
            if self._attached is None:
                time.sleep(_WAIT_S)
            else:
                self._attached.join(_WAIT_S)

    def stop(self) -> None:
        """Lets open requests finish and ends it, as `muster stop` does. Returns when its GPUs are free."""
        self._client.stop()
        self.close()

    def close(self) -> None:
        """Ends a deployment that this program owns, and fails its open requests. Any other goes on serving."""
        if self._closed:
            return
        with contextlib.suppress(MusterError):
            self._last = self._last or self._client.record.latest or self._client.record.final
        self._closed = True
        atexit.unregister(self.close)
        if self._attached is not None:
            self._attached.stop(drain=False)
            self._attached.join()
            self._plan = self._attached.controller.replicas.plan() or self._plan
            self._client.still_runs()
        self._client.close()
        self._closers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<muster.Deployment {self.name} at {self.url}>"

    def _follow(self, change: Change, wait: bool) -> None:
        if wait:
            changes.follow(self._client, change)

    def _open_client(self) -> Client:
        if self._closed:
            raise DeploymentError(f"the deployment {self.name} is closed")
        return self._client

    def _open_caller(self) -> Caller:
        client = self._open_client()
        if self._caller is None:
            self._caller = Caller(client)
        return self._caller

    def _await_start(self, on_progress: Callable[[Status], None]) -> None:
        """`muster stop` acts on it as Ctrl-C does."""
        try:
            if not await_serving(self._client, on_progress):
                raise KeyboardInterrupt
        except BaseException:
            if self._attached is None:
                with contextlib.suppress(MusterError):
                    self._client.stop(drain=False)
            self.close()
            raise


def _check(client: Client, timeout_s: float | None = None) -> Status | None:
    """None once it has been stopped. Raises if it has failed."""
    try:
        answer = client.ask(AskStatus(), timeout_s)
    except NoController:
        if timeout_s is not None or not client.record.detached:
            raise
        return client.record.latest
    if error := client.record.error if answer is None else answer.error:
        raise error.error()
    if answer is None and client.record.final is None:
        raise client.killed()
    return answer.status if answer else None


def await_serving(client: Client, on_progress: Callable[[Status], None]) -> bool:
    """False if it is stopped first. Bounded by --cluster-timeout and --load-timeout, unless it has --queue.

    A detached one is left in the queue.
    """
    while (status := _check(client, _FIRST_ANSWER_S)) is not None and status.state not in ("draining", "stopped"):
        on_progress(status)
        if status.state != "starting" and (status.state != "pending" or client.record.detached):
            return True
        time.sleep(_WAIT_S if status.state == "pending" else _POLL_S * (1 + len(status.ranks) // 64))
    return False


def start(
    settings: Settings,
    *,
    on_progress: Callable[[Status], None] = lambda status: None,
    hosting: Callable[[Launch], Hosting] | None = None,
) -> Deployment:
    """Returns once it serves."""
    launch = Launch.of_model(settings)
    try:
        access = ClusterAccess(launch.settings) if hosting is None else None
        if access is not None and access.on_this_machine:
            access.check_fit(launch.source.geometry if launch.source else None)
            if launch.source is not None and not settings.workload.is_relayed:
                check_local_weights(launch.source, settings.model)
        if settings.cluster.detach:
            deployment = Deployment(detach(launch, forms_cluster=access is not None and access.forms_cluster))
        else:
            host = hosting(launch) if hosting else RayHosting(access, real_gpus_only=True)  # type: ignore[arg-type]
            attached = Attached(launch, host, serving, Journal())
            deployment = Deployment(attached.client(), attached)
    finally:
        launch.close()
    deployment._await_start(on_progress)
    return deployment
