"""The operating system, its limits, disks and adapters."""

import contextlib
import ctypes
import os
import platform
import re
import resource
import shutil
import socket
from collections.abc import Iterable
from pathlib import Path

import psutil

from muster.diagnostics.report import Disk, InfinibandPort, Limits, Nic, System, Verbs

_ROOT = Path("/")
_CONTAINER_ENDS = ("veth", "cali", "lxc")  # a Kubernetes host has hundreds


def system(root: Path = _ROOT) -> System:
    from muster.topology.probe import available_memory

    cpuinfo = _text(root / "proc/cpuinfo") or ""
    model = re.search(r"^model name\s*: (.+)", cpuinfo, re.MULTILINE)
    name = platform.system()
    with contextlib.suppress(OSError):
        name = platform.freedesktop_os_release()["PRETTY_NAME"]
    virtual = re.search(r"^flags.*\bhypervisor\b", cpuinfo, re.MULTILINE)
    vendor = _text(root / "sys/hypervisor/type") or _text(root / "sys/class/dmi/id/sys_vendor") or "yes"
    return System(
        os=name,
        kernel=platform.release(),
        machine=platform.machine(),
        cpu=model[1] if model else None,
        cpus=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        numa_nodes=len(list(root.glob("sys/devices/system/node/node[0-9]*"))) or None,
        memory_bytes=psutil.virtual_memory().total,
        available_bytes=available_memory(),
        hypervisor=vendor if virtual else None,
        container=_container(root),
    )


def limits() -> Limits:
    shm = shutil.disk_usage("/dev/shm")
    files, locked = resource.getrlimit(resource.RLIMIT_NOFILE)[1], resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return Limits(
        shm_bytes=shm.total,
        shm_free_bytes=shm.free,
        open_files=None if files == resource.RLIM_INFINITY else files,
        locked_bytes=None if locked == resource.RLIM_INFINITY else locked,
    )


def nics() -> tuple[Nic, ...]:
    addresses = psutil.net_if_addrs()
    return tuple(
        Nic(
            name=name,
            up=stats.isup,
            speed_mbps=_speed(name),
            mtu=stats.mtu,
            addresses=tuple(
                entry.address
                for entry in addresses.get(name, ())
                if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
            ),
        )
        for name, stats in sorted(psutil.net_if_stats().items())
        if name != "lo" and not name.startswith(_CONTAINER_ENDS)
    )


def infiniband(root: Path = _ROOT) -> tuple[InfinibandPort, ...]:
    return tuple(
        InfinibandPort(
            name=f"{port.parent.parent.name}:{port.name}",
            state=(_text(port / "state") or "unknown").rpartition(": ")[2],  # such as "4: ACTIVE"
            rate=_text(port / "rate"),
            link_layer=_text(port / "link_layer"),
        )
        for port in sorted(root.glob("sys/class/infiniband/*/ports/*"))
    )


def port_counters(port: str, names: Iterable[str], root: Path = _ROOT) -> dict[str, int]:
    """Those that the port has."""
    adapter, _, number = port.rpartition(":")
    texts = {
        name: _text(root / "sys/class/infiniband" / adapter / "ports" / number / "counters" / name) for name in names
    }
    return {name: int(text) for name, text in texts.items() if text and text.isdecimal()}


def verbs(root: Path = _ROOT) -> Verbs:
    library = False
    with contextlib.suppress(OSError):
        library = bool(ctypes.CDLL("libibverbs.so.1"))
    devices = any(os.access(path, os.R_OK | os.W_OK) for path in root.glob("dev/infiniband/uverbs*"))
    return Verbs(devices=devices, library=library)


def disks() -> tuple[Disk, ...]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    places = {
        "models": os.environ.get("HF_HUB_CACHE") or os.environ.get("HF_HOME") or cache / "huggingface",
        "temporary files": os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp",
    }
    found = []
    for use, place in places.items():
        path = Path(place).expanduser().absolute()
        usage = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists()))
        found.append(Disk(use=use, path=str(path), total_bytes=usage.total, free_bytes=usage.free))
    return tuple(found)


def _speed(nic: str) -> int | None:
    """sysfs comes first, since some versions of psutil stop at 65,535 Mbit/s."""
    text = _text(_ROOT / "sys/class/net" / nic / "speed") or ""
    return (int(text) if text.isdigit() else psutil.net_if_stats()[nic].speed) or None


def _container(root: Path) -> str | None:
    signs = {
        "Kubernetes": "KUBERNETES_SERVICE_HOST" in os.environ,
        "Docker": (root / ".dockerenv").exists(),
        "Podman": (root / "run/.containerenv").exists(),
        "Apptainer": (root / ".singularity.d").exists(),
    }
    return next((name for name, seen in signs.items() if seen), None) or _text(root / "run/systemd/container")


def _text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip() or None
    except OSError:
        return None
