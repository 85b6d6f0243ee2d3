"""Reading the spec in a record, whichever release stored it."""

from typing import Any

import msgspec

from muster.protocol.records import Record
from muster.protocol.spec import MAIN, Spec

Json = dict[str, Any]

_DEFAULTS_OF_1 = {"gpu_memory_utilization": 0.88, "chunked_prefill_size": 4096}  # no other engine was given these


def spec_of(record: Record) -> Spec:
    """Of a detached deployment."""
    stored = msgspec.json.decode(record.spec)
    if stored["schema"] == 1:
        stored = _from_1(stored, (msgspec.json.decode(record.state) or {}).get("sources", {}))
    return msgspec.json.decode(msgspec.json.encode(stored), type=Spec)


def _from_1(spec: Json, sources: Json) -> Json:
    """Version 1 kept each revision's source in the controller's state, and had neither pools nor digests."""

    def revision(old: Json) -> Json:
        engine = old["settings"]["engine"]
        for name, default in _DEFAULTS_OF_1.items():
            if engine[name] == default and old["settings"]["workload"]["engine"] != "muster":
                engine[name] = None
        content = {"source": sources.get(str(old["model"])), "weights": old["files"].partition(" ")[0]}
        return old | {"compatibility_id": old["model"], "content": content, "version": "0.1.0"}

    def target(old: list[int] | None) -> Json | None:
        return {"revision": old[0], "pools": {MAIN: {"size": old[1]}}} if old else None

    if maintenance := spec["chore"]:
        stage = "preparing" if maintenance["stage"] == "trying" else maintenance["stage"]
        maintenance |= {"id": spec["changes"][-1]["id"], "weight_op": maintenance["errand"], "stage": stage}
    return spec | {
        "schema": 2,
        "version": "0.1.0",
        "revisions": list(map(revision, spec["revisions"])),
        "target": target(spec["target"]),
        "fallback": target(spec["fallback"]),
        "maintenance": maintenance,
    }
