"""Things that go wrong inside a rank, as `before` hooks for `deploy`."""

import ctypes
import functools
import gc
import os
import resource
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from muster.configs.model import Precision
from muster.workers.distributed.collectives import Communicator
from muster.workers.engine import loops, runner, startup
from muster.workers.models.stage import Stage
from muster.workers.process.self_checks import SelfChecks
from muster.workers.weights import memory, resident
from muster.workers.weights.loader import Loader
from muster.workers.weights.resident import Resident

CURSE = [7, 77, 7, 77, 7, 77]  # a prompt that sets a sabotage off
_HOOKS = {}


def hook(function):
    """Lets `function(spec, ...)` be given its other arguments first, and still be sent to a rank."""

    def bind(*arguments, **keywords):
        return functools.partial(_call_hook, function.__name__, arguments, keywords)

    _HOOKS[function.__name__] = function
    return bind


def _call_hook(name, arguments, keywords, spec):
    _HOOKS[name](spec, *arguments, **keywords)


def _ahead_of(owner, name, act):
    original = getattr(owner, name)

    def wrapped(*arguments, **keywords):
        act(*arguments)
        return original(*arguments, **keywords)

    setattr(owner, name, wrapped)


@hook
def together(spec, *hooks):
    for each in hooks:
        each(spec)


@hook
def slow_steps(spec, seconds, *, starts=None, until=None):
    """In the first `starts` starts, or for as long as the file `until` does not exist."""
    if starts is None or spec.attempt < starts:
        _ahead_of(loops.InFlightSteps, "launch", lambda *_: (until and Path(until).exists()) or time.sleep(seconds))


@hook
def on_curse(spec, act, *, ranks=None, starts=None, steps_later=0, outside_step=False):
    """Calls `act` when a step holds the cursed prompt, or that many steps after it."""
    if (ranks is not None and spec.rank not in ranks) or (starts is not None and spec.attempt >= starts):
        return
    countdown = []

    def look(_, step):
        tokens = [token for part in step.parts for chunk in part.chunks for token in chunk.tokens]
        if any(tokens[at : at + len(CURSE)] == CURSE for at in range(len(tokens))):
            countdown[:] = [False] * steps_later + [True]
        if countdown and countdown.pop(0):
            act()

    _ahead_of(loops.InFlightSteps if outside_step else runner.Runner, "launch", look)


@hook
def while_loading(spec, act, *, rank, starts=None):
    if spec.rank == rank and (starts is None or spec.attempt in starts):
        _ahead_of(startup, "layer_kernels", lambda *_: act())


@hook
def every_rank_waits_for_another(spec):
    """On the curse, each rank's next all-reduce waits for a message that no one sends."""

    def jam():
        def wait(peers, tensor):
            with peers._vitals.in_collective("all-reduce"):
                dist.recv(tensor, 1 - dist.get_rank())

        Communicator.all_reduce = wait

    on_curse(jam, starts=1)(spec)


@hook
def expect_transports(spec, *transports):
    """It cannot live in a GPU test's file: importing that touches CUDA, in the process that forks the ranks."""

    def check(peers, *_):
        assert peers.transports == transports, peers.transports

    _ahead_of(Communicator, "drain", check)


@hook
def few_graphs(spec, tokens):
    """So that a start is quick, and larger steps run eagerly."""
    startup._GRAPH_TOKENS = startup._MIXTURE_GRAPH_TOKENS = startup._GROUP_GRAPH_TOKENS = tokens


@hook
def symmetric_memory_on_one_gpu(spec):
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"


@hook
def wrong_after_a_restart(spec):
    """A fault round also wants a start to miss a very short limit, which a fork may meet between two looks."""
    if spec.health.load_timeout < 1:
        time.sleep(600)
    if spec.attempt:
        logits = Stage.logits
        Stage.logits = lambda self, hidden: -logits(self, hidden)


@hook
def gpus_with_ecc_errors(spec, folder):
    """GPU n reports as many uncorrectable errors as the file `folder/n` has bytes."""
    import pynvml
    import pytest

    from tests.support import fake_nvml

    def errors(handle, *_):
        path = Path(folder) / str(handle.index)
        return path.stat().st_size if path.exists() else 0

    fake_nvml.install(pytest.MonkeyPatch(), [fake_nvml.FakeGpu(used_bytes=3 << 30) for _ in range(8)])
    pynvml.nvmlDeviceGetTotalEccErrors = errors
    pynvml.nvmlDeviceGetTemperature = lambda *_: 91
    pynvml.nvmlDeviceGetCurrentClocksThrottleReasons = lambda _: pynvml.nvmlClocksThrottleReasonSwThermalSlowdown


@hook
def smaller_cache_after_a_restart(spec, tokens):
    if spec.attempt:
        startup.cache_tokens = lambda *_: tokens


@hook
def rerun_as_graphs(spec, capture_s=0):
    """Steps are padded as on a GPU."""
    from tests.support.engines import Rerun

    warm_up, startup.Recorder = startup._warm_up, Rerun
    startup._warm_up = lambda runner, context, *rest: warm_up(runner, context, [2, 8, 24], [2, 4], True, *rest[3:])
    _ahead_of(runner.Runner, "capture_next", lambda *_: time.sleep(capture_s if spec.attempt else 0))


@hook
def offload_as_from_a_gpu(spec):
    _ahead_of(Resident, "load", lambda resident, *_: setattr(resident, "_offloads", True))


@hook
def short_of_host_memory_while(spec, file):
    real = memory.available_memory
    memory.available_memory = lambda: 1000 if file.exists() else real()


@hook
def dies_while_filling(spec, *, starts, version):
    """Having written one wrong tensor."""

    def fill(resident, *_):
        if spec.attempt in starts and resident._set.version == version:
            resident.loader._stacks[0].values.zero_()
            os.kill(os.getpid(), signal.SIGKILL)

    _ahead_of(Resident, "_fill", fill)


@hook
def another_layout_after_a_restart(spec):
    if spec.attempt:
        _ahead_of(
            Stage,
            "__init__",
            lambda _, geometry, layers, loader, *rest: loader.vector("model.norm.weight", geometry.hidden),
        )


@hook
def keeps_fp8(spec):
    """As a GPU does."""
    resident.Loader = lambda index, _, *rest: Loader(index, Precision("float32", False, True), *rest)


@hook
def no_shared_memory(spec):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))


@hook
def no_memory_while(spec, path):
    def create(*_):
        if Path(path).exists():
            raise OSError("CUDA_ERROR_OUT_OF_MEMORY")

    _ahead_of(memory._Host, "create", create)


def overwrite_a_weight():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.unfreeze()
    next(each for each in gc.get_objects() if type(each) is Stage)._head.zero_()


def lose_the_gpu():
    raise RuntimeError("CUDA error: unknown error")


def hang_forever():
    time.sleep(3600)


def wait_for_file(path):
    while not Path(path).exists():
        time.sleep(0.02)


def spin_holding_the_interpreter_lock():
    sum(range(1 << 60))


def deadlock_holding_the_interpreter_lock():
    ctypes.PyDLL(None).sleep(3600)


def raise_an_error():
    raise RuntimeError("an illegal memory access \udcff was encountered\nand a page of advice")


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(2, b"last words")
    os.kill(os.getpid(), signal.SIGSEGV)


def print_escapes():
    print("\x1b[2J\x1b]0;owned\x07<img src=x onerror=alert(1)> [red]markup[/red]")


@hook
def with_running_requests(spec, count, then):
    """Only in a revision with that --max-running-requests."""
    if spec.engine.max_running_requests == count:
        then(spec)


@hook
def computes_slower(spec, times, *, gpu=None, rank=None):
    """That rank, or whichever is on that GPU, takes that many times as long."""
    place = spec.plan.ranks[spec.rank]
    if place.rank != rank and (gpu is None or place.gpu_id != gpu):
        return
    if spec.plan.device == "cuda":
        multiply = torch.mm
        torch.mm = lambda *operands, **out: [multiply(*operands, **out) for _ in range(times)][-1]
        return
    reduce, resumed_at = Communicator.all_reduce, [0.0]

    def late(peers, tensor):
        time.sleep((times - 1) * min(0.05, time.thread_time() - resumed_at[0]))
        tensor = reduce(peers, tensor)
        resumed_at[0] = time.thread_time()
        return tensor

    Communicator.all_reduce = late
    _ahead_of(runner.Runner, "forward", lambda *_: resumed_at.__setitem__(0, time.thread_time()))


@hook
def flips_a_bit_once(spec, trigger, *, rank):
    """The lowest of one byte of its weights, when the file `trigger` appears."""

    def flip(checks, *_):
        if spec.rank == rank and trigger.exists():
            trigger.unlink()
            (region := checks._resident._weights).protect(writable=True)
            region.as_bytes()[4096:4097].bitwise_xor_(1)
            region.protect(writable=False)

    _ahead_of(SelfChecks, "tend", flip)


@hook
def miscomputes_while(spec, trigger, *, rank):
    """In its first start, that rank's last hidden states are wrong while the file exists."""
    forward = Stage.forward

    def wrong(*arguments):
        hidden = forward(*arguments)
        return 3 * hidden if trigger.exists() else hidden

    if spec.rank == rank and not spec.attempt:
        Stage.forward = wrong


@hook
def unchecked(spec):
    SelfChecks.tend = lambda *_, **__: None
