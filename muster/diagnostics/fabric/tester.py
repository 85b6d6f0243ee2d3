"""The process that runs a node's tasks. It imports torch once, and forks the ranks of each task.

A collective that hangs can only be ended with its process, and a fork costs milliseconds where an import costs seconds.
This process never touches CUDA, which does not survive a fork.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist

from muster.diagnostics.fabric.task import DONE, GPU_STAGES, CollectiveTask, RankResult
from muster.system.children import brief, describe, how_it_ended
from muster.system.nccl import log_to, nccl_complaint, nccl_transports, read_log
from muster.workers.distributed.all_reduce import Unavailable, sound_methods, timed
from muster.workers.distributed.collectives import host_store, join_store, join_world

_FORKS = multiprocessing.get_context("fork")
_CHECKED_VALUES = 1 << 16
_TIMED_BYTES = {"cuda": 128 << 20, "cpu": 4 << 20}
_TIMED_CALLS = 3
MATMUL_SIDE, _MATMUL_CALLS = 4096, 20
_GRACE_S = 5


def main(host: str) -> Iterator[object]:
    """Before each task it names the port of a new store, in case the task should meet on this node."""
    while True:
        ours, theirs = _FORKS.Pipe()
        holder = _FORKS.Process(target=_hold_store, args=(host, theirs, ours))
        holder.start()
        theirs.close()
        yield ours.recv()
        signal.setitimer(signal.ITIMER_REAL, 0)  # from here on it ends with its input
        if not (line := sys.stdin.readline()):
            return
        with tempfile.TemporaryDirectory(prefix="muster-task-") as folder:
            results = _run(msgspec.json.decode(line, type=CollectiveTask), Path(folder))
        holder.kill()
        yield results


def _hold_store(host: str, pipe: Connection, parents_end: Connection) -> None:
    """In a process of its own, since a store has threads and its holder must not fork."""
    parents_end.close()
    store = host_store(host)
    pipe.send(store.port)
    wait([pipe])
    os._exit(0)


def _run(task: CollectiveTask, folder: Path) -> list[RankResult]:
    deadline = time.monotonic() + task.timeout_s
    results, processes, pipes = [RankResult() for _ in task.devices], [], {}
    for local in range(len(task.devices)):
        reader, writer = _FORKS.Pipe(duplex=False)
        processes.append(_FORKS.Process(target=_rank, args=(task, local, folder / str(local), writer)))
        processes[-1].start()
        writer.close()
        pipes[reader] = local
    while pipes and (ready := wait(list(pipes), max(0, deadline - time.monotonic()))):
        for reader in [reader for reader in pipes if reader in ready]:
            try:
                results[pipes[reader]] = reader.recv()
            except EOFError:
                del pipes[reader]
    for process in processes:
        process.kill()
    for local, (process, result) in enumerate(zip(processes, results, strict=True)):
        process.join(_GRACE_S / len(processes))
        log = read_log(folder / f"{local}.nccl")
        result.transports = nccl_transports(log)
        if result.stage != DONE and result.error is None:
            ended = how_it_ended(process.exitcode, read_log(folder / str(local)))
            result.error = f"no end after {task.timeout_s:g} s" if local in pipes.values() else ended
            if complaint := nccl_complaint(log):
                result.error += f"; NCCL said: {brief(complaint)}"
    return results


def _rank(task: CollectiveTask, local: int, log: Path, pipe: Connection) -> None:
    signal.setitimer(signal.ITIMER_REAL, task.timeout_s + _GRACE_S)  # in case its parent is gone
    with log.open("wb") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.environ.update(
        CUDA_VISIBLE_DEVICES=",".join(dict.fromkeys(filter(None, task.devices))),
        CUDA_DEVICE_ORDER="PCI_BUS_ID",
        **log_to(f"{log}.nccl"),
    )
    result = RankResult()

    def enter(stage: str) -> None:
        result.stage = stage
        pipe.send(result)

    try:
        _take_part(task, local, result, enter)
    except Exception as error:
        result.error = describe(error)
        pipe.send(result)
    os._exit(0)


def _take_part(task: CollectiveTask, local: int, result: RankResult, enter: Callable[[str], None]) -> None:
    rank, device = task.first_rank + local, torch.device("cpu")
    if task.devices[local] is not None:
        enter(GPU_STAGES[0])
        device = torch.device("cuda", local)
        torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
        if task.measure:
            enter(GPU_STAGES[1])
            result.tflops = matmul_tflops(device, MATMUL_SIDE)

    enter("meeting its peers")
    timeout = timedelta(seconds=task.timeout_s + _GRACE_S)  # so that the parent's deadline comes first
    store = join_store(*task.store)
    join_world(store, rank, task.world, device, timeout)

    enter("summing")
    pattern = torch.arange(_CHECKED_VALUES, dtype=torch.int64) % 251 + 1
    dist.all_reduce(total := (pattern * (rank + 1)).to(device))
    if wrong := int((total.cpu() != pattern * (task.world * (task.world + 1) // 2)).sum()):
        raise ArithmeticError(f"{wrong:,} of {_CHECKED_VALUES:,} sums are wrong")
    if task.measure and task.world > 1:
        load = torch.zeros(_TIMED_BYTES[device.type] // 4, device=device)
        seconds = _seconds_each(lambda: dist.all_reduce(load), _TIMED_CALLS, device)
        result.gbyte_per_s = round(load.nbytes / seconds * 2 * (task.world - 1) / task.world / 1e9, 3)
    if task.compare:
        enter("comparing all-reduces")
        _compare(torch.empty(0, dtype=torch.bfloat16, device=device), result)
    enter(DONE)

    with contextlib.suppress(RuntimeError):  # leaving early would cut off a peer that is still receiving
        store.set(f"done/{rank}", "")
        store.wait([f"done/{peer}" for peer in range(task.world)])


def _compare(like: torch.Tensor, result: RankResult) -> None:
    ranks = dist.new_group()
    try:
        table = timed(sound_methods(ranks, like), ranks, like)
    except Unavailable as reason:
        result.unavailable = str(reason)
    else:
        rows = ((name, size, spent) for size, times in table.items() for name, spent in times.items())
        result.times = [(name, size, round(spent * 1e6, 1)) for name, size, spent in rows if math.isfinite(spent)]


def matmul_tflops(device: torch.device, side: int) -> float:
    """Raises if the product is wrong. Entries of -1, 0 and 1 keep every sum a whole number, so none may differ."""
    random = torch.Generator().manual_seed(0)
    left, right = (torch.randint(-1, 2, (side, side), generator=random, dtype=torch.int8) for _ in range(2))
    right[256:] = 0  # bfloat16 holds the whole numbers up to 256
    on_device = [each.to(device).bfloat16() for each in (left, right)]
    product = torch.matmul(*on_device).cpu().float()
    # Weighing the columns checks all of the product for the price of a few matrix-vector products on the CPU.
    weights = torch.randint(1, 9, (side,), generator=random).float()
    if wrong := int((product @ weights != left.float() @ (right.float() @ weights)).sum()):
        raise ArithmeticError(f"{wrong:,} of {side:,} rows of a product are wrong")
    return round(2 * side**3 / _seconds_each(lambda: on_device[0] @ on_device[0], _MATMUL_CALLS, device) / 1e12, 3)


def _seconds_each(call: Callable[[], object], calls: int, device: torch.device) -> float:
    def finish() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    call()
    began = finish()
    for _ in range(calls):
        call()
    return (finish() - began) / calls
