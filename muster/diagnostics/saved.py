"""Reading saved reports, and telling what changed between two."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from muster.configs.documents import read_limited
from muster.configs.wording import quoted
from muster.diagnostics.facts import Facts, absent, facts, location
from muster.diagnostics.report import SCHEMA, NodeReport, Report
from muster.diagnostics.tables import TextTable
from muster.errors import ConfigError
from muster.system.masking import Masker

MAX_BYTES = 64 * 2**20
_SPEED_CHANGE = 2  # times; measurements wander by less


class Change(msgspec.Struct, frozen=True):
    node: str | None
    what: str
    before: str
    after: str


def read_report(path: Path) -> Report:
    how = "save one with `muster check-env --json > FILE`"
    data = read_limited(path.expanduser(), MAX_BYTES)
    try:
        document = json.loads(data)  # UTF-8, -16 or -32, with or without a BOM
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 or UTF-16 text; {how}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not JSON ({error}); {how}") from None
    if isinstance(document, dict) and isinstance(schema := document.get("schema"), int) and schema > SCHEMA:
        raise ConfigError(f"{path}: a newer muster wrote it (schema {schema}; this one reads {SCHEMA}); upgrade muster")
    if not isinstance(document, dict) or not {"schema", "nodes", "findings"} <= document.keys():
        raise ConfigError(f"{path}: not a check-env report; {how}")
    try:
        report = Masker().record(msgspec.convert(document, Report))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ConfigError(Masker().text(f"{path}: a damaged report: {error}")) from None
    for name, count in Counter(node.name for node in report.nodes).most_common(1):
        if count > 1:
            raise ConfigError(f"{path}: a damaged report: two nodes are named {quoted(name)}")
    return report


def compare(before: Report, after: Report) -> list[Change]:
    """Free memory, timings and the like are left out. Two reports of one node each are compared whatever its name."""
    old, new = {node.name: node for node in before.nodes}, {node.name: node for node in after.nodes}
    renamed = dict(zip(old, new, strict=True)) if len(old) == len(new) == 1 else {}
    changes = [Change(now, "name", was, now) for was, now in renamed.items() if was != now]
    old = {renamed.get(name, name): node for name, node in old.items()}
    for name in dict.fromkeys([*old, *new]):
        if (was := _presence(old.get(name))) != (now := _presence(new.get(name))):
            changes.append(Change(name, "node", was, now))
        elif "node" not in new[name].gaps:
            changes += _node_changes(old[name], new[name])
    return [*changes, *_speed_changes(before, after), *_finding_changes(before, after, renamed)]


def changes_table(changes: list[Change]) -> TextTable:
    rows: list[tuple[str, ...]] = [(each.node or "", each.what, each.before, each.after) for each in changes]
    return TextTable("Changes", ("node", "what", "before", "after"), rows)


def _presence(node: NodeReport | None) -> str:
    return "absent" if node is None else "no report" if "node" in node.gaps else "present"


def _node_changes(old: NodeReport, new: NodeReport) -> Iterator[Change]:
    was, now = facts(old) | _identity(old), facts(new) | _identity(new)
    for section, label in dict.fromkeys([*was, *now]):
        before, after = was.get((section, label), absent(old, section)), now.get((section, label), absent(new, section))
        paths = location(old, section, label), location(new, section, label)
        if before != after or (section == "CUDA" and all(paths) and paths[0] != paths[1]):
            if paths[0] != paths[1]:
                before, after = (
                    f"{text} ({path})" if path else text for text, path in zip((before, after), paths, strict=True)
                )
            yield Change(new.name, f"{section}: {label}", before, after)


def _identity(node: NodeReport) -> Facts:
    """What differs from node to node by nature, but not from day to day."""
    gpus = {("GPUs", f"UUID of GPU {gpu.index}"): gpu.uuid for gpu in node.gpus if gpu.uuid}
    return gpus | {("Network", nic.name): ", ".join(nic.addresses) for nic in node.nics or () if nic.addresses}


def _speed_changes(before: Report, after: Report) -> Iterator[Change]:
    was, now = _speeds(before), _speeds(after)
    for node, what in was:
        if (key := (node, what)) in now and max(was[key], now[key]) > _SPEED_CHANGE * min(was[key], now[key]):
            yield Change(node, what, f"{was[key]:.3g}", f"{now[key]:.3g}")


def _speeds(report: Report) -> dict[tuple[str | None, str], float]:
    if (network := report.network) is None:
        return {}
    speeds: dict[tuple[str | None, str], float | None] = {
        (link.source, f"Gbit/s to {link.target}"): link.gbit_per_s for link in network.links
    }
    speeds |= {(each.node, f"TFLOP/s of GPU {each.device}"): each.tflops for each in network.matmuls}
    speeds |= {(None, f"all-reduce GB/s over {each.backend}"): each.gbyte_per_s for each in network.collectives[:1]}
    return {key: speed for key, speed in speeds.items() if speed is not None}


def _finding_changes(before: Report, after: Report, renamed: dict[str, str]) -> Iterator[Change]:
    """By node and check. A message whose figures alone have moved, such as free space, is the same message."""

    def problems(report: Report, names: dict[str, str]) -> dict[tuple[str | None, str], list[str]]:
        found: dict[tuple[str | None, str], list[str]] = {}
        for each in report.findings:
            texts = found.setdefault((names.get(each.node or "", each.node), each.check), [])
            texts += [] if each.level == "ok" else [f"{each.level}: {each.message}"]
        return found

    def gist(texts: list[str]) -> list[str]:
        return sorted("".join(each for each in text if not each.isdigit()) for text in texts)

    was, now = problems(before, renamed), problems(after, {})
    for node, check in dict.fromkeys([*was, *now]):
        old, new = was.get((node, check), []), now.get((node, check), [])
        if gist(old) != gist(new):
            yield Change(node, f"Findings: {check}", "\n".join(old) or "none", "\n".join(new) or "none")
