"""The controller's own socket, for commands and the Python API.

It is apart from the HTTP front, which may be out of their reach and whose key is for clients. Only a holder of the
deployment's record can finish its handshake.
"""

import contextlib
import secrets
from collections.abc import Callable
from pathlib import Path

import msgspec

from muster.configs.wording import asked_by
from muster.errors import ClusterError, ConfigError, MusterError
from muster.launcher.controller.controller import Controller
from muster.launcher.controller.hosting import Joined
from muster.protocol.commands import (
    PAGE_LINES,
    Access,
    Answer,
    AskAccess,
    AskLines,
    AskProgress,
    AskStatus,
    AskToEdit,
    AskToStop,
    AskToTakeKeys,
    AskUsage,
    Condition,
    KeysTaken,
    Lines,
    Progress,
    Question,
    Stopping,
    Used,
)
from muster.protocol.edits import Edit, Outcome
from muster.protocol.sockets import Driven
from muster.protocol.status import StoredError
from muster.protocol.wire import Listener
from muster.system.paths import private_folder, state_folder

_SOCKET_PATH_BYTES = 100

_decode_edit = msgspec.json.Decoder(Edit).decode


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
        if (recorder := self._controller.recorder).record.remote_control is None:
            recorder.update(remote_control=self._socket.socket.bind(cluster.own_host))

    def _answer(self, asked: tuple[bytes, Question]) -> None:
        (peer, question), controller = asked, self._controller

        def reply(answer: Answer) -> None:
            if not self._socket.socket.socket.closed:
                self._socket.send(peer, answer)

        state = controller.state
        match question:
            case AskStatus():
                controller.with_status(lambda status: reply(Condition(status, state.error)))
            case AskProgress():
                controller.with_status(lambda _: reply(self._progress()))
            case AskLines():
                reply(Lines(tuple(controller.journal.lines_after(question.after, PAGE_LINES))))
            case AskAccess():
                reply(Access(controller.replicas.plan(), controller.context.token))
            case AskToEdit():
                reply(self._offer(question.edit))
            case AskToTakeKeys():
                controller.work.start(self._take_keys(reply))
            case AskUsage():
                controller.with_status(lambda _: reply(Used(controller.fronts.usage.total)))
            case AskToStop():
                if controller.spec.stop_by is None:
                    controller.journal.note(f"Stopping{asked_by(question.by)}")
                controller.stop(drain=question.drain)
                reply(Stopping(controller.spec.wanted.settings.health.drain_timeout))

    async def _take_keys(self, reply: Callable[[Answer], None]) -> None:
        keys = self._controller.keys
        try:
            await keys.take_up()
        except MusterError as error:
            reply(KeysTaken(trouble=str(error)))
        else:
            reply(KeysTaken(cluster=keys.cluster, has_own_key=self._controller.editor.has_own_key))

    def _offer(self, edit: bytes) -> Outcome:
        try:
            outcome = self._controller.editor.offer(_decode_edit(edit))
        except msgspec.ValidationError as error:
            refusal = ConfigError(
                f"it runs muster {self._controller.context.version}; `muster upgrade` comes first: {error}"
            )
            return Outcome(refusal=StoredError.of(refusal))
        self._controller.editor.take_next()
        return outcome

    def _progress(self) -> Progress:
        controller, state, stored = self._controller, self._controller.state, self._controller.recorder.stored
        return Progress(
            status=controller.status.status(),
            error=controller.state.error,
            spec=controller.spec,
            stored=stored.changes if stored else None,
            unstored=controller.recorder.trouble or controller.connection.trouble,
            nodes=tuple(sorted({*state.names.values(), *state.drained})),  # as stored, since it may not reach Ray yet
            obstacle=controller.status.obstacle(),
        )


def _socket_path() -> Path:
    path = state_folder() / "sockets" / secrets.token_hex(6)
    if len(bytes(path)) > _SOCKET_PATH_BYTES:
        return Path("/tmp") / f"muster-{path.name}.sock"
    return private_folder(path.parent) / path.name
