"""The file of `muster apply`: settings for each of several deployments, and defaults for all."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from muster.configs.cluster import check_name
from muster.configs.documents import read_document
from muster.configs.fields import dashed
from muster.configs.options import Options, build_settings
from muster.configs.settings import Settings
from muster.configs.wording import all_of, did_you_mean, quoted
from muster.errors import ConfigError

MAX_DEPLOYMENTS = 256
_KEY = "deployments"
_FORMS_NO_CLUSTER = "apply forms no cluster; start Ray on the nodes and give its address"
_REFUSED = {
    "name": f"a deployment's name is its key under {_KEY}",
    "dist_init_addr": _FORMS_NO_CLUSTER,
    "node_rank": _FORMS_NO_CLUSTER,
}

log = logging.getLogger(__name__)


class ApplyFile(NamedTuple):
    address: str | None  # of the cluster
    apply_set: str  # marks the deployments that it owns
    deployments: dict[str, Settings]


def read_apply_file(path: Path, defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> ApplyFile:
    """One error names all that is wrong."""
    top, listed = _parted(path)
    common = Options(top, f"{path}: ")
    own = {name: Options(given or {}, f"{path}: {name}: ") for name, given in listed.items()}
    for options in (common, *own.values()):
        for field in options.values.keys() & _REFUSED.keys():
            options.refuse(f"{dashed(field)}: {_REFUSED[field]}")
        if options.values.get("detach") is False:
            options.refuse("detach: what apply starts is always detached")
        if "address" in options.values and options is not common:
            options.refuse("address: a file is for one cluster, so name that at its top")
        if "apply_set" in options.values and options is not common:
            options.refuse("apply-set: a file is one set, so name that at its top")
    # The file itself may be a link whose target changes with each edit, as in a mounted ConfigMap.
    own_path = bytes(path.parent.resolve() / path.name).decode(errors="backslashreplace")
    apply_set = common.values.setdefault("apply_set", own_path)
    problems, deployments = [problem for each in (common, *own.values()) for problem in each.problems], {}
    for name, options in own.items():
        try:
            values = {**defaults, **common.values, **options.values, **overrides, "name": name, "detach": True}
            deployments[name] = build_settings(values)
        except ConfigError as error:
            problems.append(f"{options.prefix}{error}")
    if problems:
        raise ConfigError(all_of(problems))
    if idle := dict.fromkeys(key for each in (common, *own.values()) for key in each.without_effect):
        log.warning("These have no effect here: %s", ", ".join(idle))
    return ApplyFile({**common.values, **overrides}.get("address"), apply_set, deployments)


def _parted(path: Path) -> tuple[dict[str, object], dict[str, dict[str, object] | None]]:
    document = read_document(path)
    top = dict(document) if isinstance(document, dict) else {}
    keys = [key for key in top if dashed(key) == _KEY]
    if len(keys) > 1:
        raise ConfigError(f"{path}: {keys[1]} repeats {keys[0]}; keep one")
    if not keys or not isinstance(listed := top.pop(keys[0]), dict):
        near = next((f", not {quoted(key)}" for key in list(top)[:50] if did_you_mean(dashed(key), [_KEY])), "")
        raise ConfigError(f"{path}: expected the key {_KEY!r}{near}, with a name and its settings for each one")
    if len(listed) > MAX_DEPLOYMENTS:
        raise ConfigError(f"{path}: {len(listed):,} deployments are past the limit of {MAX_DEPLOYMENTS}")
    for name, given in listed.items():
        check_name(name, f"{path}: the deployment")
        if not isinstance(given, dict | None):
            raise ConfigError(f"{path}: {name}: expected settings as keys and values, such as 'model: demo'")
    return top, listed
