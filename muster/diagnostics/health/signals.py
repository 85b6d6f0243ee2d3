"""What each sign of failing hardware means, and what is done about it.

The agent's watch, the controller, `check-env` and the preflight all go by this table.
"""

from collections.abc import Iterator
from typing import NamedTuple

from muster.configs.wording import counted
from muster.diagnostics.report import Gpu, Level

_RESET = "drain it and run nvidia-smi --gpu-reset -i {gpu}"
_REPLACE = "have it replaced"
_CABLE = "look at the port's cable and its switch"


class Signal(NamedTuple):
    retires: bool  # its GPU or node. Otherwise it is only noted.
    fix: str  # {gpu} stands for the GPU's number
    level: Level = "warning"  # in `check-env` and the preflight, if one look shows it


SIGNALS = {
    "lost": Signal(True, "look for Xid in dmesg, and reboot", "error"),
    "recovery": Signal(True, "drain it, and do what nvidia-smi -q -i {gpu} gives as its recovery action"),
    "peer_recovery": Signal(False, "see the recovery action in nvidia-smi -q -i {gpu}"),
    "ecc": Signal(True, _RESET, "error"),
    "remap_failed": Signal(True, _REPLACE, "error"),
    "remap_pending": Signal(False, _RESET),
    "xid_hardware": Signal(True, _RESET),
    "xid_program": Signal(False, "look for the fault in the program that ran there"),
    "xid_other": Signal(False, "look it up in NVIDIA's catalogue of Xids"),
    "slowdown": Signal(True, "check its cooling and its power supply"),
    "nvlink_down": Signal(True, "see nvidia-smi nvlink --status -i {gpu}"),
    "nvlink_errors": Signal(True, "see nvidia-smi nvlink --errorcounters -i {gpu}"),
    "pcie_replays": Signal(False, "reseat the card"),
    "port_failing": Signal(True, _CABLE),
    "port_errors": Signal(False, _CABLE),
    "nvml_hung": Signal(False, "see whether nvidia-smi works; if not, reload the driver or reboot the node"),
    # These come from muster's own ranks.
    "faults": Signal(True, _RESET),
    "slow": Signal(True, "look for throttling in nvidia-smi -q -d PERFORMANCE -i {gpu}, and for other processes on it"),
    "wrong_answer": Signal(False, "run dcgmi diag -r 3 on its node"),
}


class Trend(NamedTuple):
    """A counter gives its signal when it rises by so much within so long."""

    signal: str
    rise: int
    window_s: int
    detail: str  # {rise} stands for how much it rose


# The limits are those of NVIDIA's own tools: DCGM, NVSentinel and the resiliency extension.
GPU_TRENDS = {
    "slowed_s": Trend("slowdown", 60, 120, "has been slowed by its hardware for {rise} s of the last 120"),
    "nvlink_down_minutes": Trend("nvlink_down", 2, 180, "has lost an NVLink"),
    "nvlink_error_minutes": Trend("nvlink_errors", 16, 1800, "has had NVLink errors in {rise} of the last 30 minutes"),
    "pcie_replays": Trend("pcie_replays", 9, 60, "has had {rise} PCIe replays in a minute"),
}
PORT_TRENDS = {  # by their files under a port's `counters` in sysfs
    "link_downed": Trend("port_failing", 1, 60, "went down"),
    "excessive_buffer_overrun_errors": Trend("port_failing", 1, 60, "overran its buffers"),
    "local_link_integrity_errors": Trend("port_failing", 1, 60, "failed the check of its link's integrity"),
    "symbol_error": Trend("port_failing", 121, 3600, "had {rise} symbol errors in an hour"),
    "link_error_recovery": Trend("port_errors", 6, 60, "retrained its link {rise} times in a minute"),
    "port_rcv_errors": Trend("port_errors", 601, 60, "received {rise} damaged packets in a minute"),
}

_XIDS = {
    "xid_hardware": {
        "a double-bit memory error": (48,),
        "a failed remapping of memory": (64,),
        "a memory error that it could not contain": (95, 140),
        "a failure of its firmware": (62, 119, 120, 143, 158),
        "a link that failed its training": (136,),
        "a fall off the bus": (79,),
    },
    "xid_program": {
        "a program's illegal instruction or address": (13, 31),
        "a program's bad command": (32, 68),
        "the end of a program's work after its error": (43, 45),
        "a program's work that did not yield": (109,),
    },
    # Where one of these matters, the driver's recovery action or a count of errors says so.
    "xid_other": {
        "a memory error that it contained": (63, 92, 94),
        "an NVLink error": (74, 144, 145, 149, 150),
        "a change of its recovery action": (154,),
    },
}
_RECOVERIES = {1: "a reset", 2: "a reboot", 4: "a drain and a reset", 6: "a reset of its bus", 7: "a reboot"}


def of_xid(code: int) -> tuple[str, str]:
    """Its signal and its detail."""
    for signal, meanings in _XIDS.items():
        for meaning, codes in meanings.items():
            if code in codes:
                return signal, f"reported Xid {code}, {meaning}"
    return "xid_other", f"reported Xid {code}"


def at_a_look(gpu: Gpu) -> Iterator[tuple[str, str]]:
    """The signals that need no history, each with its detail."""
    if gpu.fault:
        yield "lost", f"cannot be reached: {gpu.fault}"
    if gpu.row_remap == "failed":
        yield "remap_failed", "has no spare rows for its faulty memory"
    elif gpu.uncorrected_ecc_errors:
        yield "ecc", f"has had {counted(gpu.uncorrected_ecc_errors, 'uncorrectable ECC error')}"
    elif gpu.row_remap == "pending":
        yield "remap_pending", "has faulty memory that waits to be remapped"
    if gpu.recovery_action in _RECOVERIES:
        yield "recovery", f"needs {_RECOVERIES[gpu.recovery_action]}, says its driver"
    elif gpu.recovery_action:
        yield "peer_recovery", f"needs recovery action {gpu.recovery_action}, which concerns its peers"


def fix_for(signal: str, gpu: int | str | None) -> str:
    """A later muster may have stored a signal that this one does not know."""
    return SIGNALS[signal].fix.format(gpu=gpu) if signal in SIGNALS else "see `muster check-env`"
