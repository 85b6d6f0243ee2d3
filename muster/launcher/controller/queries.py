"""The controller's own socket, for commands and the Python API.

It is apart from the HTTP front, which may be out of their reach and whose key is for clients. Only a holder of the
deployment's record can finish its handshake.
"""

import contextlib
import secrets
import signal
from pathlib import Path

from muster.errors import ClusterError
from muster.launcher.controller.controller import Controller
from muster.launcher.controller.hosting import Joined
from muster.launcher.registry.messages import PAGE_LINES, Answer, AskAccess, AskLines, AskStatus, AskToStop, Question
from muster.launcher.sockets import Driven
from muster.launcher.state import private_folder, state_folder
from muster.workers.wire import Listener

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
            case AskToStop():
                is_run = controller.recorder.record.kind == "run"
                if controller.spec.stop_by is None:
                    controller.journal.note("Stopping, as asked by muster stop")
                if controller.spec.stop_by is None or not is_run:
                    controller.stop(drain=question.drain, number=signal.SIGTERM if is_run else None)
                reply(Answer(drain_timeout_s=controller.context.settings.health.drain_timeout))


def _socket_path() -> Path:
    path = state_folder() / "sockets" / secrets.token_hex(6)
    if len(bytes(path)) > _SOCKET_PATH_BYTES:
        return Path("/tmp") / f"muster-{path.name}.sock"
    return private_folder(path.parent) / path.name
