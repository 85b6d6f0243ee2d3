"""What a trainer that is written for SGLang asks beside its changes. All of it is answered while paused or asleep."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp

from muster.front.front import Front
from muster.front.http.exchange import Json, json_response


async def _model_info(front: Front) -> Json:
    name = (await front.models.listed()).names[0]
    names = dict.fromkeys(("model_path", "tokenizer_path", "served_model_name"), name)
    return names | {"is_generation": True, "weight_version": front.models.weight_version()}


async def _server_info(front: Front) -> Json:
    status, _ = await front.snapshot()
    return await _model_info(front) | {
        "tp_size": 1 + max((rank.tp_rank for rank in status.ranks), default=0),
        "pp_size": 1 + max((rank.pp_rank for rank in status.ranks), default=0),
        "num_gpus": len(status.ranks),  # of all replicas, since each rank joins a trainer's group
        "enable_memory_saver": front.is_steerable,
        "disaggregation_mode": "null",
    }


async def _loads(front: Front) -> Json:
    status, _ = await front.snapshot()
    return {"loads": [{"dp_rank": 0, "num_running_reqs": status.running, "num_waiting_reqs": status.waiting}]}


async def _nothing_to_repack(_: Front) -> Json:
    """SGLang must unpack quantised weights before an update, and pack them after. Ranks take them as they come."""
    return {"success": True, "message": "done"}


_Answer = Callable[[Front], Awaitable[Json]]
_ROUTES: tuple[tuple[str, _Answer, tuple[str, ...]], ...] = (
    ("GET", _model_info, ("/model_info", "/get_model_info", "/get_weight_version")),
    ("GET", _server_info, ("/server_info", "/get_server_info")),
    ("GET", _loads, ("/v1/loads",)),
    ("POST", _nothing_to_repack, ("/post_process_weights", "/begin_weight_update", "/end_weight_update")),
)


def trainer_routes(front: Front, relay: ASGIApp) -> list[Route]:
    """Where another engine serves, these paths are its own."""

    def route(method: str, answer: _Answer, path: str) -> Route:
        async def handle(_: Request) -> ASGIApp:
            return relay if await front.models.relays() else json_response(await answer(front))

        return Route(path, handle, methods=[method])

    return [route(method, answer, path) for method, answer, paths in _ROUTES for path in paths]
