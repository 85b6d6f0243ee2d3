"""SGLang's and vLLM's routes for sleep, pauses and new weights. Each is an edit that the controller sees through."""

import math
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp

from muster.configs.server import ServerSettings
from muster.errors import ConfigError, MusterError, RequestError
from muster.front.front import Front
from muster.front.http.exchange import Json, json_response, receive_body
from muster.front.routes.bodies import ANY_VALUE, Neutral, read_body, read_fields
from muster.protocol.directives import CheckFolder, JoinTrainer, LeaveTrainer, ReceiveTensors, SentTensor
from muster.protocol.edits import Maintain
from muster.system.network import is_loopback

_MOST_ELEMENTS = 1 << 33  # of one tensor
_GROUP = "weight_update_group"
_ANSWER_GET = ("/flush_cache", "/is_sleeping")

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
_Rank = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]
_NEUTRAL: Neutral = {
    **dict.fromkeys(("model", "flush_cache", "control_id", "torch_empty_cache", "mode"), ANY_VALUE),
    **dict.fromkeys(("abort_all_requests", "is_async", "keep_pause", "recapture_cuda_graph"), (False,)),
    "load_format": ("auto", "safetensors"),
    "selector": ("all",),
}


class _Abort(msgspec.Struct):
    rid: Annotated[str, msgspec.Meta(max_length=4096)] = ""
    abort_all: bool = False


class _Body(msgspec.Struct):
    def asked(self) -> Maintain:
        return Maintain()


class _Tagged(_Body):
    tags: tuple[Literal["weights", "kv_cache", "cuda_graph", "scheduling"], ...] = ()  # graphs keep their memory

    def has(self, tag: str) -> bool:
        return not self.tags or tag in self.tags


class _Sleep(_Tagged):
    level: Literal[0, 1, 2, "0", "1", "2"] = 1

    def asked(self) -> Maintain:
        if int(self.level) == 0:
            return Maintain(paused=True)
        place: Literal["host", "none"] = "host" if int(self.level) == 1 else "none"
        return Maintain(weights=place if self.has("weights") else None, cache=False if self.has("kv_cache") else None)


class _Wake(_Tagged):
    def asked(self) -> Maintain:
        return Maintain(weights="device" if self.has("weights") else None, cache=self.has("kv_cache") or None)


class _WakeUp(_Wake):
    """vLLM's, which also ends a pause."""

    def asked(self) -> Maintain:
        return msgspec.structs.replace(super().asked(), paused=False if self.has("scheduling") else None)


class _Pause(_Body):
    def asked(self) -> Maintain:
        return Maintain(paused=True)


class _Continue(_Body):
    def asked(self) -> Maintain:
        return Maintain(paused=False)


class _FromDisk(_Body):
    model_path: _Name
    weight_version: _Name | None = None

    def asked(self) -> Maintain:
        if not PurePosixPath(self.model_path).is_absolute():
            raise RequestError("model_path must be the absolute path of a folder on every node", param="model_path")
        return Maintain(weight_op=CheckFolder(self.model_path, self.weight_version))


class _Join(_Body):
    master_address: _Name
    master_port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    rank_offset: _Rank
    world_size: _Rank
    group_name: _Name = _GROUP
    backend: Literal["nccl", "gloo"] | None = None

    def asked(self) -> Maintain:
        place = self.master_address, self.master_port, self.rank_offset, self.world_size
        return Maintain(weight_op=JoinTrainer(self.group_name, *place, self.backend))


class _Leave(_Body):
    group_name: _Name = _GROUP

    def asked(self) -> Maintain:
        return Maintain(weight_op=LeaveTrainer(self.group_name))


class _FromTrainer(_Body):
    names: Annotated[list[_Name], msgspec.Meta(min_length=1)]
    dtypes: list[str]
    shapes: list[list[int]]
    weight_version: _Name | None = None
    group_name: _Name = _GROUP

    def asked(self) -> Maintain:
        if not len(set(self.names)) == len(self.names) == len(self.dtypes) == len(self.shapes):
            raise RequestError("names, dtypes and shapes must be equally long, with no name twice", param="names")
        tensors = tuple(map(_tensor, self.names, self.dtypes, self.shapes))
        return Maintain(weight_op=ReceiveTensors(self.group_name, tensors, self.weight_version))


def _tensor(name: str, dtype: str, shape: list[int]) -> SentTensor:
    try:
        tensor = msgspec.convert([name, dtype.removeprefix("torch."), shape], SentTensor)
    except msgspec.ValidationError as error:
        raise RequestError(f"{name} cannot be a weight: {str(error)[:200]}") from None
    if math.prod(shape) > _MOST_ELEMENTS:
        raise RequestError(f"{name} has more than {_MOST_ELEMENTS:,} elements", param="shapes")
    return tensor


_BODIES: dict[str, type[_Body]] = {
    "/release_memory_occupation": _Sleep,
    "/sleep": _Sleep,
    "/resume_memory_occupation": _Wake,
    "/wake_up": _WakeUp,
    "/pause_generation": _Pause,
    "/continue_generation": _Continue,
    "/flush_cache": _Body,
    "/update_weights_from_disk": _FromDisk,
    "/init_weights_update_group": _Join,
    "/update_weights_from_distributed": _FromTrainer,
    "/destroy_weights_update_group": _Leave,
}


def maintenance_routes(front: Front, settings: ServerSettings, relay: ASGIApp) -> list[Route]:
    """Where another engine serves, these paths are its own."""

    async def handle(request: Request) -> ASGIApp:
        if await front.models.relays():
            return relay
        _check_allowed(front, settings, request)
        if (path := request.scope["path"]) == "/is_sleeping":
            return json_response({"is_sleeping": front.is_asleep})
        if path == "/update_weights_from_tensor":
            raise RequestError(f"{path} takes pickles, which muster never reads; use /update_weights_from_distributed")
        body = await receive_body(request, settings.max_body_bytes)
        if path == "/abort_request":
            which = await read_body(body or b"{}", lambda given: read_fields(given, _Abort, {}))
            if which.abort_all or which.rid:
                front.abort("" if which.abort_all else which.rid)
            return json_response({"success": True, "message": "done"})
        asked = await read_body(body or b"{}", _reader(_BODIES[path], request))
        try:
            await front.change(asked)
        except MusterError as error:
            status = 400 if isinstance(error, ConfigError) else 409
            return json_response({"success": False, "message": str(error)}, status)
        return json_response({"success": True, "message": "done"})

    paths = [*_BODIES, "/is_sleeping", "/abort_request", "/update_weights_from_tensor"]
    return [Route(path, handle, methods=["GET", "POST"]) for path in paths]


def _reader(kind: type[_Body], request: Request) -> Callable[[Json], Maintain]:
    """vLLM takes its arguments in the query."""
    query: dict[str, Any] = {"level": request.query_params.get("level"), "tags": request.query_params.getlist("tags")}
    defaults = {name: value for name, value in query.items() if value}
    return lambda given: read_fields(given, kind, _NEUTRAL, defaults).asked()


def _check_allowed(front: Front, settings: ServerSettings, request: Request) -> None:
    path = request.scope["path"]
    if not (front.is_steerable or settings.enable_trainer_routes):
        raise RequestError(f"{path} is served only with --enable-memory-saver or --enable-trainer-routes", status=404)
    if request.method != "POST" and path not in _ANSWER_GET:
        raise RequestError(f"{path} takes POST", status=405)
    is_from_a_page = not {"origin", "sec-fetch-site"}.isdisjoint(request.headers)  # which any site can send to loopback
    if not front.keyring.has_own and is_from_a_page:
        raise RequestError(f"{path} is served to a browser only with --api-key", status=403, code="admin_route")
    if not front.keyring.has_own and not (settings.enable_trainer_routes or is_loopback(settings.host)):
        message = f"{path} is served on {settings.host} only with --api-key, or with --enable-trainer-routes to anyone"
        raise RequestError(message, status=403, code="admin_route")
