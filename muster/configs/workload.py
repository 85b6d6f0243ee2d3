"""Which engine serves the model, and how one that is not muster's own is started."""

from typing import Annotated, Literal

from muster.configs.section import Section, about
from muster.errors import ConfigError

EngineName = Literal["muster", "sglang", "vllm", "command"]


class WorkloadSettings(Section, frozen=True):
    engine: Annotated[
        EngineName, about("What a replica runs; command is any HTTP server, named after --.", cost="model")
    ] = "muster"
    python: Annotated[
        str | None, about("The Python that has SGLang or vLLM; the nodes' PATH by default.", cost="model")
    ] = None
    health_path: Annotated[
        str, about("The route at which another engine answers 200 once it serves.", cost="model")
    ] = "/health"
    working_dir: Annotated[
        str | None, about("The folder in which another engine runs; this one by default.", cost="model")
    ] = None
    relay_admin_routes: Annotated[bool, about("Also relay the routes that control another engine.", cost="model")] = (
        False
    )
    engine_args: Annotated[
        tuple[str, ...],
        about("The words after --: the engine's own flags, or the command.", cost="model", verbatim=True),
    ] = ()

    def __post_init__(self) -> None:
        if not self.health_path.startswith("/") or not self.health_path.isascii() or " " in self.health_path:
            raise ConfigError(f"--health-path must be a path such as /health, not {self.health_path!r}")
        if self.engine_args and not self.is_relayed:
            raise ConfigError("the words after -- are for another engine; add --engine sglang, vllm or command")

    @property
    def is_relayed(self) -> bool:
        return self.engine != "muster"
