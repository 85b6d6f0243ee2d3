"""The controller's own socket, for commands and the Python API.

It is apart from the HTTP front, which may be out of their reach and whose key is for clients. Only a holder of the
deployment's record can finish its handshake.
"""

import contextlib
import secrets
import signal
from collections.abc import Callable
from pathlib import Path

import msgspec

from muster.errors import ClusterError, ConfigError, MusterError
from muster.launcher.controller.controller import Controller
from muster.launcher.controller.hosting import Joined
from muster.protocol.commands import (
    PAGE_LINES,
    Answer,
    AskAccess,
    AskLines,
    AskProgress,
    AskStatus,
    AskToChange,
    AskToDrain,
    AskToStop,
    Edit,
    Question,
)
from muster.protocol.sockets import Driven
from muster.protocol.status import StoredError
from muster.protocol.wire import Listener
from muster.system.paths import private_folder, state_folder

_SOCKET_PATH_BYTES = 100


class Queries:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        listener: Listener[Question] = Listener(Path(f"@muster-{secrets.token_hex(8)}"), Question)
        self._socket, self._path = Driven(listener, self._answer), None
        endpoint = listener.endpoint
        with contextlib.suppress(OSError, ClusterError):  # a file, unlike that name, is seen from other namespaces
            self._path = _socket_path()
            endpoint = listener.bind(self._path)
        controller.recorder.update(control=endpoint, remote_control=None)
        controller.on_joined = self._on_joined

    def close(self) -> None:
        self._socket.close(flush=True)
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _on_joined(self, cluster: Joined) -> None:
        self._controller.recorder.update(remote_control=self._socket.socket.bind(cluster.own_host))

    def _answer(self, asked: tuple[bytes, Question]) -> None:
        (peer, question), controller = asked, self._controller

        def reply(answer: Answer) -> None:
            if not self._socket.socket.socket.closed:
                self._socket.send(peer, answer)

        match question:
            case AskStatus():
                controller.with_status(lambda status: reply(Answer(status=status, error=controller.stored_error)))
            case AskLines():
                reply(Answer(lines=tuple(controller.journal.lines_after(question.after, PAGE_LINES))))
            case AskAccess():
                reply(Answer(plan=controller.plan(), token=controller.context.token))
            case AskToChange():
                reply(self._change(question.edit))
            case AskProgress():
                controller.with_status(lambda _: reply(self._progress()))
            case AskToDrain():
                controller.work.start(self._drain(question, reply))
            case AskToStop():
                is_run = controller.recorder.record.kind == "run"
                if controller.spec.stop_by is None:
                    controller.journal.note("Stopping, as asked by muster stop")
                if controller.spec.stop_by is None or not is_run:
                    controller.stop(drain=question.drain, number=signal.SIGTERM if is_run else None)
                reply(Answer(drain_timeout_s=controller.spec.wanted.settings.health.drain_timeout))

    def _change(self, edit: bytes) -> Answer:
        try:
            change = self._controller.steering.change(msgspec.json.decode(edit, type=Edit))
        except msgspec.ValidationError as error:
            return Answer(error=StoredError.of(ConfigError(f"another version of muster launched it: {error}")))
        except MusterError as error:
            return Answer(error=StoredError.of(error))
        self._controller.remember()  # so that a change that was confirmed outlives this controller
        return Answer(change=change)

    def _progress(self) -> Answer:
        controller, overview = self._controller, self._controller.overview()
        return Answer(
            status=overview.status(),
            error=controller.stored_error,
            spec=controller.spec,
            source=controller.state.sources[controller.spec.wanted.model],
            obstacle=overview.obstacle(),
        )

    async def _drain(self, question: AskToDrain, reply: Callable[[Answer], None]) -> None:
        controller = self._controller
        try:
            nodes = await controller.connection.mark(question.node, drained=question.drained)
        except MusterError as error:
            return reply(Answer(error=StoredError.of(error)))
        if question.node in nodes and controller.state.has_served:
            if not question.drained:
                controller.state.gpu_evidence.pop(question.node, None)
            controller.steering.retry(lacking_hardware=False)
            controller.reconsider()
        return reply(Answer(nodes=tuple(nodes)))


def _socket_path() -> Path:
    path = state_folder() / "sockets" / secrets.token_hex(6)
    if len(bytes(path)) > _SOCKET_PATH_BYTES:
        return Path("/tmp") / f"muster-{path.name}.sock"
    return private_folder(path.parent) / path.name
