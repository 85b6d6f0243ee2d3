"""A front's process: `python -m muster.front.main`. Its agent hands it a socket that listens already."""

import asyncio
import faulthandler
import gc
import logging
import os
import signal
import socket
import sys

import uvloop

from muster.front.app import build_app
from muster.front.front import Front
from muster.front.http.server import HttpServer
from muster.front.http.shared_port import SharedPort
from muster.front.routes.health import health_routes
from muster.front.routes.maintenance import maintenance_routes
from muster.front.routes.trainers import trainer_routes
from muster.protocol.agent_link import LISTENER_VARIABLE, read_spec
from muster.protocol.fronts import FrontSpec

_FLUSH_S = 1.5  # for clients to read the end of their streams
_LAST_REQUESTS_S = 3600  # of a front that another has replaced


def run_front(spec: FrontSpec) -> None:
    faulthandler.enable()
    sys.setswitchinterval(0.0005)  # the loop lets go of the interpreter lock at each write, to threads that tokenize
    sys.set_int_max_str_digits(640)  # the least there is: reading or writing one takes the square of its length
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    uvloop.run(_serve(spec, socket.socket(fileno=int(os.environ[LISTENER_VARIABLE]))))


async def _serve(spec: FrontSpec, listener: socket.socket) -> None:
    front = Front(spec)
    logging.getLogger("muster").addHandler(front.log)
    logging.getLogger("muster").setLevel(logging.INFO)
    app = build_app(front.models, spec.server, spec.token, front.keyring, front.meter)
    app.routes.extend(health_routes(front))
    app.routes.extend(maintenance_routes(front, spec.server, app.router.default))
    app.routes.extend(trainer_routes(front, app.router.default))
    logged = front.requests.around(app)
    front.shared_port = SharedPort(logged, listener, spec.server) if spec.shares_port else None
    server = front.shared_port or HttpServer(logged, listener, spec.server)
    await server.start()

    async def retire() -> None:
        await front.retired.wait()
        await server.hand_over(_LAST_REQUESTS_S)

    tasks = [asyncio.create_task(front.run()), asyncio.create_task(retire())]
    for number in (signal.SIGINT, signal.SIGTERM):  # its agent sends the first, as a Slurm job has the second blocked
        asyncio.get_running_loop().add_signal_handler(number, tasks[0].cancel)
    try:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            if not task.cancelled():
                task.result()
    finally:
        front.router.end("The server was stopped.")
        await server.stop(_FLUSH_S)
        front.close()


if __name__ == "__main__":
    run_front(read_spec(FrontSpec))
    os._exit(0)  # a thread may still be loading a tokenizer
