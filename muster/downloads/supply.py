"""Making sure that every node with a rank has the files of its stages, before any of them loads."""

import contextlib
import socket
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from muster.cluster.environment import forwarded
from muster.configs.health import HealthSettings
from muster.configs.model import ModelSettings
from muster.configs.settings import Settings
from muster.configs.source import ModelSource
from muster.configs.wording import counted, in_units, listed
from muster.downloads.fetch import Fetch, Progress
from muster.errors import ClusterError, ModelError, MusterError
from muster.topology.plan import RankPlan

if TYPE_CHECKING:
    from muster.cluster.nodes import Cluster, Member

Announce = Callable[[str], None]

_POLL_S = 0.25
_ANNOUNCE_S = 5
_CANCEL_S = 2
_fetches: dict[str, Fetch] = {}  # on a node, in its caller


def is_random(source: ModelSource, settings: ModelSettings) -> bool:
    if source.kind == "preset" and source.name != "demo" and settings.load_format != "dummy":
        raise ModelError(
            f"{source.name} is a preset, which has sizes but no weights. "
            "Name its checkpoint by hub name or folder, or add --load-format dummy for random weights"
        )
    return source.kind == "preset" or settings.load_format == "dummy"


def check_local_weights(source: ModelSource, settings: ModelSettings) -> None:
    """Refuses what can be refused without a download."""
    if not is_random(source, settings) and source.kind == "folder":
        Fetch(source, {})


def local_checkpoint(
    source: ModelSource,
    settings: ModelSettings,
    announce: Announce = lambda activity: None,
    stall_s: float = HealthSettings().load_timeout,
) -> str | None:
    """The folder on this machine that holds the whole checkpoint; None for random weights."""
    if is_random(source, settings):
        return None
    node = socket.gethostname()
    with contextlib.closing(Fetch(source, hub_variables(source))) as fetch:
        return _see_through(source, lambda nodes: {node: fetch.progress}, [node], announce, stall_s)[node]


def layers_by_node(places: Iterable[RankPlan]) -> dict[str, set[int]]:
    layers: dict[str, set[int]] = {}
    for place in places:
        layers.setdefault(place.node, set()).update(place.loaded_layers)
    return layers


def provision(
    cluster: "Cluster",
    source: ModelSource,
    settings: Settings,
    announce: Announce,
    layers: Mapping["Member", Collection[int]],
) -> dict[str, str | None]:
    """Each node's checkpoint folder, with the files of its `layers`. However this ends, no download goes on."""
    members = list(layers)
    if is_random(source, settings.model):
        return {member.name: None for member in members}
    by_name, key, stall_s = {member.name: member for member in members}, uuid.uuid4().hex, settings.health.load_timeout
    hub_settings = hub_variables(source)

    def poll(nodes: Sequence[str]) -> dict[str, Progress]:
        asked = (by_name[node] for node in nodes)
        calls = {each: cluster.submit(each, _poll, key, source, hub_settings, layers[each]) for each in asked}
        reports = {}
        for member, answer in cluster.collect(calls, stall_s).items():
            if isinstance(answer, MusterError):
                raise answer
            reports[member.name] = answer
        return reports

    try:
        return dict(_see_through(source, poll, list(by_name), announce, stall_s))
    finally:
        with contextlib.suppress(ClusterError):  # it is closing, and that ends them
            cluster.ask(members, _cancel, key, timeout_s=_CANCEL_S)


def _poll(key: str, source: ModelSource, hub_settings: dict[str, str], layers: Collection[int]) -> Progress:
    if key not in _fetches:
        try:
            _fetches[key] = Fetch(source, hub_settings, layers)
        except ModelError as error:
            return Progress(failure=str(error))
    return _fetches[key].progress


def _cancel(key: str) -> None:
    if fetch := _fetches.pop(key, None):
        fetch.close()


def hub_variables(*sources: ModelSource | None) -> dict[str, str]:
    """The driver's, with its token even if `hf auth login` left that in a file. None may be any model."""
    if all(source is not None and source.kind != "hub" for source in sources):
        return {}
    from huggingface_hub import get_token

    token = get_token()
    return forwarded() | ({"HF_TOKEN": token} if token else {})


def _see_through(
    source: ModelSource,
    poll: Callable[[Sequence[str]], Mapping[str, Progress]],
    nodes: Sequence[str],
    announce: Announce,
    stall_s: float,
) -> dict[str, str]:
    """Each node's folder. A download may take any time, as long as it never stands still for `stall_s`."""
    latest: dict[str, Progress] = {}
    moved_at: dict[str, float] = {}
    said: tuple[float, int] | None = None  # when, and how many bytes were then missing
    while nodes:
        reports, now = poll(nodes), time.monotonic()
        _raise_failures(reports)
        moved_at |= {node: now for node, report in reports.items() if report != latest.get(node)}
        latest |= reports
        nodes = [node for node in nodes if latest[node].folder is None]
        if stalled := [f"{node} ({_share(latest[node])})" for node in nodes if now - moved_at[node] > stall_s]:
            raise ClusterError(
                f"the download of {source.name} has stood still for {stall_s:g} s (--load-timeout) on "
                f"{listed(stalled)}. What has arrived is kept; run again to resume"
            )
        if sized := [node for node in nodes if latest[node].total_bytes]:
            slowest = min(sized, key=lambda node: latest[node].done_bytes)
            missing = latest[slowest].total_bytes - latest[slowest].done_bytes
            if missing and (said is None or now - said[0] >= _ANNOUNCE_S):
                rate = "" if said is None else f", {in_units(max(0, said[1] - missing) / (now - said[0]))}/s"
                where = slowest if len(nodes) == 1 else f"{counted(len(nodes), 'node')}; {slowest} is furthest behind"
                announce(f"downloading {source.name} to {where}: {_share(latest[slowest])}{rate}")
                said = now, missing
        if nodes:
            time.sleep(_POLL_S)
    return {node: str(report.folder) for node, report in latest.items()}


def _raise_failures(reports: Mapping[str, Progress]) -> None:
    alike: dict[str, list[str]] = {}
    for node, report in reports.items():
        if report.failure is not None:
            alike.setdefault(report.failure, []).append(node)
    if alike:
        raise ModelError("\n".join(f"on {listed(nodes, 8)}: {failure}" for failure, nodes in list(alike.items())[:8]))


def _share(progress: Progress) -> str:
    return f"{in_units(progress.done_bytes)} of {in_units(progress.total_bytes)}" if progress.total_bytes else "no data"
