"""When a rank counts as failed, and how often it is started again."""

from typing import Annotated, Literal

from muster.configs.section import Index, Seconds, Section, about


class HealthSettings(Section, frozen=True):
    max_restarts: Annotated[Index, about("Restarts allowed to a replica in any 10 minutes.", cost="rollout")] = 3
    heartbeat_timeout: Annotated[
        Seconds, about("Seconds of silence after which a rank is examined.", cost="relaunch")
    ] = 5.0
    step_timeout: Annotated[Seconds, about("Seconds that one step may take.", "watchdog-timeout", cost="rollout")] = (
        300.0
    )
    load_timeout: Annotated[Seconds, about("Seconds that a start may go without any progress.", cost="rollout")] = 600.0
    orphan_timeout: Annotated[
        Seconds, about("Seconds without its controller after which an attached rank is ended.", cost="rollout")
    ] = 12.0
    drain_timeout: Annotated[Seconds, about("Seconds that open requests get to finish on a stop.", cost="rollout")] = (
        60.0
    )
    pending_timeout: Annotated[
        Seconds, about("Seconds that a request waits while no replica can run.", cost="nothing")
    ] = 60.0
    self_check_interval: Annotated[
        Seconds, about("Seconds between a replica's answers to a fixed prompt.", cost="rollout")
    ] = 300.0
    wrong_answers: Annotated[
        Literal["stop", "warn"], about("What a replica does whose ranks or answers disagree.", cost="rollout")
    ] = "stop"
