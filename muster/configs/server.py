"""How the HTTP front listens and what it accepts."""

import re
from typing import Annotated, Literal

import msgspec

from muster.configs.section import Count, Section, about
from muster.errors import ConfigError

_HOST = re.compile(r"[\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*", re.ASCII)


class ServerSettings(Section, frozen=True):
    host: Annotated[str, about("The address to serve HTTP on.", cost="relaunch")] = "127.0.0.1"
    port: Annotated[
        Annotated[int, msgspec.Meta(ge=0, le=65535)],
        about("The port to serve HTTP on; 0 takes a free one.", cost="relaunch"),
    ] = 30000
    fronts: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=256)], about("Processes that serve HTTP.", cost="relaunch")
    ] = 1
    front_nodes: Annotated[
        tuple[str, ...],
        about("Further nodes for the fronts; with --host 0.0.0.0, the ranks' nodes by default.", cost="relaunch"),
    ] = ()
    routing: Annotated[
        Literal["prefix", "least-loaded"],
        about("prefix prefers a replica that has the start of the prompt cached.", cost="nothing"),
    ] = "prefix"
    api_key: Annotated[
        str | None, about("Every route but /health and /live then needs this key.", cost="nothing", secret=True)
    ] = None
    enable_trainer_routes: Annotated[
        bool, about("Let any client that may generate also change the weights.", cost="relaunch")
    ] = False
    allowed_origins: Annotated[
        tuple[str, ...], about("Origins whose pages may call the API; * is any.", cost="front")
    ] = ()
    ssl_certfile: Annotated[
        str | None, about("A certificate chain in PEM; the API is then served over HTTPS.", cost="relaunch")
    ] = None
    ssl_keyfile: Annotated[str | None, about("Its private key, unless that is in the same file.", cost="relaunch")] = (
        None
    )
    served_model_name: Annotated[str | None, about("The model's name in the API; MODEL by default.", cost="model")] = (
        None
    )
    served_model_aliases: Annotated[
        tuple[str, ...], about("More names that requests may use for it.", cost="model")
    ] = ()
    max_queued_requests: Annotated[Count, about("Requests that may wait; one more gets a 429.", cost="nothing")] = 1024
    max_body_bytes: Annotated[Count, about("The largest request body; a larger one gets a 413.", cost="front")] = (
        16 * 2**20
    )
    allowed_media_domains: Annotated[
        tuple[str, ...], about("Hosts from which a chat's images may be fetched.", cost="model")
    ] = ()
    sampling_defaults: Annotated[
        Literal["openai", "model"],
        about("model takes what a request leaves out from generation_config.json.", cost="model"),
    ] = "model"
    chat_template: Annotated[
        str | None,
        about("A Jinja file, or the name of a built-in template; the checkpoint's own by default.", cost="model"),
    ] = None
    tool_call_parser: Annotated[
        Literal[
            "auto",
            "pythonic",
            "deepseekv3",
            "deepseekv31",
            "deepseekv32",
            "deepseekv4",
            "glm",
            "qwen",
            "qwen3_coder",
            "llama3",
            "kimi_k2",
        ],
        about("The form in which the model writes tool calls; auto reads it off the chat template.", cost="model"),
    ] = "auto"
    reasoning_parser: Annotated[
        Literal["auto", "think", "none"],
        about(
            "think returns the text in <think> tags apart; auto does so if the chat template has them.", cost="model"
        ),
    ] = "auto"

    def __post_init__(self) -> None:
        for host in self.allowed_media_domains:
            if not _HOST.fullmatch(host):
                raise ConfigError(f"--allowed-media-domains takes hosts with no scheme, port or *, not {host!r}")

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    def names_for(self, model: str | None) -> tuple[str, ...]:
        """That requests may use."""
        return tuple(dict.fromkeys(filter(None, (self.served_model_name or model, *self.served_model_aliases))))
