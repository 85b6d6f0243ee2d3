"""The models that a front serves: usually one, and two while new weights are rolled out."""

import asyncio
import contextlib
import logging
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from muster.configs.health import HealthSettings
from muster.configs.source import find_model
from muster.downloads import text_folder
from muster.downloads.text import text_digests
from muster.errors import DeploymentError, ModelError, MusterError, RequestError
from muster.front.backends.http.engines import Engines
from muster.front.backends.http.relayed import Relayed
from muster.front.backends.lead import open_requests
from muster.front.engine import TokenStream
from muster.front.generation import Generator, Served
from muster.front.keys.call import calling_key
from muster.front.router.policy import least_loaded
from muster.front.router.router import Router
from muster.front.text.language import load_text
from muster.protocol.fronts import Model, RoutingTable
from muster.protocol.requests import Sampling, Vocabulary
from muster.protocol.status import StoredError

log = logging.getLogger(__name__)

_ASLEEP = "The model is asleep; `muster wake` wakes it."
_LOADING = "The model is still loading."
_UNREADABLE = "This front cannot read the model's tokenizer; `muster status` says why."
_AGAIN_S = 1


def pending(hold_s: float) -> RequestError:
    message = f"No replica could run for {hold_s:g} s (--pending-timeout); `muster status` says what is lacking."
    return RequestError(message, status=503, code="pending")


class _Engine:
    """The router, as one model's generator sees it."""

    def __init__(self, router: Router, model: int) -> None:
        self._router, self._model = router, model

    @property
    def max_request_tokens(self) -> int:
        if (limit := self._router.max_request_tokens(self._model)) is None:
            raise RequestError(self._router.refusal or _LOADING, status=503, code="unavailable")
        return limit

    def open(self, requests: Sequence[tuple[list[int], Sampling]]) -> Sequence[TokenStream]:
        return open_requests(self._router, self._model, requests, calling_key())


class Models:
    """The app's `Catalog`. `on_change` is called when its count of requests has changed."""

    def __init__(
        self,
        router: Router,
        engines: Engines,
        health: HealthSettings,
        on_change: Callable[[], None],
        on_loaded: Callable[[], None],
    ) -> None:
        self._engines, self._on_loaded = engines, on_loaded
        self._router, self._health, self._on_change = router, health, on_change
        self._table = RoutingTable(version=0)
        self._loading: dict[int, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self.served: dict[int, Served | Relayed] = {}
        self.failures: dict[int, StoredError] = {}
        self.attended: Counter[int] = Counter()  # HTTP requests, from their choice of a model to their last byte

    def follow(self, table: RoutingTable) -> None:
        self._table, wanted = table, {model.number: model for model in table.models}
        if dropped := self._loading.keys() - wanted.keys():
            self._router.fail_all("The model was replaced before this request could finish.", dropped)
        if table.pause == "cutting":
            self._router.fail_all("The request did not end within --drain-timeout, when the replicas were paused.")
        for number in dropped:
            self._loading.pop(number).cancel()
            self.served.pop(number, None)
            self.failures.pop(number, None)
        for number in wanted.keys() - self._loading.keys():
            self._loading[number] = asyncio.create_task(self._load(wanted[number]))
        self._wake()

    def vocabulary(self, number: int) -> Vocabulary:
        """Of a model that has opened a request with a grammar."""
        served = self.served[number]
        assert isinstance(served, Served) and served.generator.vocabulary
        return served.generator.vocabulary

    def weight_version(self) -> str:
        return self._table.weight_version

    async def listed(self) -> Served | Relayed:
        await self._settle()
        for model in reversed(self._table.models):
            if model.number in self.served:
                return self.served[model.number]
        raise RequestError(_LOADING, status=503, code="unavailable")

    async def relays(self) -> bool:
        await self._settle()
        return any(model.workload.is_relayed for model in self._table.models)

    @contextlib.asynccontextmanager
    async def attend(self, *, relayed: bool = False) -> AsyncIterator[Served | Relayed]:
        """A model for one request, which keeps it to the end."""
        await self._settle()
        if (number := self._choose(relayed)) is None:
            number = await self._hold(relayed)
        self.attended[number] += 1
        try:
            yield self.served[number]
        finally:
            self.attended[number] -= 1
            self._on_change()

    async def _settle(self) -> None:
        """A front that has just been started again has connections waiting, and must not turn them away."""
        if not self.served:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._health.load_timeout):
                    while not (self.served or self.failures):
                        await self._changed.wait()

    def _choose(self, relayed: bool) -> int | None:
        table, router = self._table, self._router
        if table.asleep:
            raise RequestError(router.refusal or _ASLEEP, status=503, code="asleep")
        if table.pause:
            return None
        able = {number for number, served in self.served.items() if not relayed or isinstance(served, Relayed)}
        if len(table.models) == 1 and (only := table.models[0].number) in able:
            known = not table.has_served or router.refusal or router.max_request_tokens(only) is not None
            return only if known else None
        links = [link for link in router.links.values() if link.route.model in able and not link.route.leaving]
        return least_loaded(links, router.others).route.model if links else None

    async def _hold(self, relayed: bool) -> int:
        """Through a pause, and until a replica serves: only then is it known which tokenizer to use."""
        router, key = self._router, calling_key().name
        router.check_room(1, key)
        if not self._table.has_served:
            raise RequestError(_LOADING, status=503, code="unavailable")
        router.held[key] += 1
        self._on_change()
        began = time.monotonic()
        try:
            while (number := self._choose(relayed)) is None:
                self._check_patience(time.monotonic() - began)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _AGAIN_S)
                router.check_room(0, waiting=True)
        finally:
            router.held -= Counter([key])
            self._on_change()
        return number

    def _check_patience(self, waited_s: float) -> None:
        if self.failures and not self.served and waited_s > self._health.pending_timeout:
            raise RequestError(_UNREADABLE, status=503, code="unavailable")
        if (hold_s := self._table.hold_s) is not None and waited_s > hold_s:
            raise pending(hold_s)
        if waited_s > (limit_s := self._health.load_timeout):
            message = f"No replica has come to serve in {limit_s:g} s (--load-timeout)."
            raise RequestError(message, status=503, code="unavailable")

    async def _load(self, model: Model) -> None:
        """Its files may be back later."""
        while model.number not in self.served:
            try:
                self.served[model.number] = await asyncio.to_thread(self._read, model)
                self.failures.pop(model.number, None)
            except MusterError as error:
                self.failures[model.number] = StoredError.of(error)
            except Exception as error:
                if model.number not in self.failures:
                    log.exception("The tokenizer or the chat template could not be loaded")
                self.failures[model.number] = StoredError.of(DeploymentError(f"a front failed: {error!r}"))
            self._wake()
            self._on_loaded()
            if model.number in self.failures:
                await asyncio.sleep(_AGAIN_S)

    def _read(self, model: Model) -> Served | Relayed:
        if model.workload.is_relayed:
            return Relayed(model, self._engines)
        source, content = model.content.source, model.content
        assert source is not None
        if source.folder is not None and not Path(source.folder).is_dir():  # it was launched on another node
            named = source.name if source.kind == "hub" else source.folder
            source = find_model(replace(model.settings, model=named, revision=source.commit))
        name, folder = model.settings.model or source.name, text_folder(source)
        text = load_text(folder, source.geometry, model.server, name, content.template)
        if folder is not None and content.text_files is not None:
            _check_files(folder, content.text_files)  # afterwards, so that what was read is what is checked
        generator = Generator(_Engine(self._router, model.number), text, source.geometry, self.weight_version)
        return Served(model.names, generator)

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _check_files(folder: Path, digests: dict[str, str]) -> None:
    if differing := sorted(text_digests(folder).items() ^ digests.items()):
        raise ModelError(
            f"{folder / differing[0][0]} on {socket.gethostname()} is not as this revision found it. Put it back, or "
            "roll the new files out with `muster update`"
        )
