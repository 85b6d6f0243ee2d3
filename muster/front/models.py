"""The models that a front serves: usually one, and two while new weights are rolled out."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from muster.configs.source import find_model
from muster.downloads import text_folder
from muster.errors import DeploymentError, MusterError, RequestError
from muster.front.backends.http.engines import Engines
from muster.front.backends.http.relayed import Relayed
from muster.front.engine import TokenStream
from muster.front.generation import Generator, Served
from muster.front.router.policy import least_loaded
from muster.front.router.router import Router
from muster.front.text.language import load_text
from muster.protocol.fronts import Model, RoutingTable
from muster.protocol.requests import Sampling, Vocabulary
from muster.protocol.status import StoredError

log = logging.getLogger(__name__)

_ASLEEP = "The model is asleep; `muster wake` wakes it."
_LOADING = "The model is still loading."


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
        return self._router.open(self._model, requests)


class Models:
    """The app's `Catalog`. `on_change` is called when its count of requests has changed."""

    def __init__(
        self,
        router: Router,
        engines: Engines,
        wait_s: float,
        on_change: Callable[[], None],
        on_loaded: Callable[[], None],
    ) -> None:
        self._engines, self._on_loaded = engines, on_loaded
        self._router, self._wait_s, self._on_change = router, wait_s, on_change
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
                async with asyncio.timeout(self._wait_s):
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
        router = self._router
        router.check_room(1)
        if not self._table.has_served:
            raise RequestError(_LOADING, status=503, code="unavailable")
        router.held += 1
        self._on_change()
        try:
            async with asyncio.timeout(self._wait_s):
                while (number := self._choose(relayed)) is None:
                    await self._changed.wait()
                    router.check_room(0, waiting=True)
        except TimeoutError:
            message = f"No replica has come to serve in {self._wait_s:g} s (--load-timeout)."
            raise RequestError(message, status=503, code="unavailable") from None
        finally:
            router.held -= 1
            self._on_change()
        return number

    async def _load(self, model: Model) -> None:
        try:
            self.served[model.number] = await asyncio.to_thread(self._read, model)
        except MusterError as error:
            self.failures[model.number] = StoredError.of(error)
        except Exception as error:
            log.exception("The tokenizer or the chat template could not be loaded")
            self.failures[model.number] = StoredError.of(DeploymentError(f"a front failed: {error!r}"))
        self._wake()
        self._on_loaded()

    def _read(self, model: Model) -> Served | Relayed:
        if model.workload.is_relayed:
            return Relayed(model, self._engines)
        source = model.source
        assert source is not None
        if source.folder is not None and not Path(source.folder).is_dir():  # it was launched on another node
            named = source.name if source.kind == "hub" else source.folder
            source = find_model(replace(model.settings, model=named, revision=source.commit))
        name = model.settings.model or source.name
        text = load_text(text_folder(source), source.geometry, model.server, name)
        generator = Generator(_Engine(self._router, model.number), text, source.geometry, self.weight_version)
        return Served(model.names, generator)

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
