"""The life of a rank's process: `python -m muster.workers.process.rank`."""

import faulthandler
import gc
import logging
import os
import sys
import traceback
from types import ModuleType

from muster.configs.wording import first_line
from muster.errors import ConfigError, MusterError
from muster.protocol.agent_link import LISTENER_VARIABLE, await_spec, read_spec
from muster.protocol.heartbeat import Heart
from muster.protocol.rank import WorkerSpec
from muster.system.nccl import implied
from muster.topology.numa import bind_to_numa
from muster.workers.process.stopwatch import TimedVitals

log = logging.getLogger("muster.rank")

_SUMMARY_CHARS = 500


def run_rank(spec: WorkerSpec) -> None:
    """Takes over this process and never returns: its reaper kills it."""
    faulthandler.enable()
    logging.basicConfig(format="%(levelname)s %(message)s", force=True)
    logging.getLogger("muster").setLevel(logging.INFO)
    log.info("Start %d of rank %d, as process %d", spec.attempt + 1, spec.rank, os.getpid())
    if (numa_node := spec.plan.ranks[spec.rank].numa_node) is not None:
        bind_to_numa(numa_node)
    vitals = TimedVitals()
    heart = Heart(spec, vitals)
    heart.start()
    try:
        _import_worker().serve(spec, vitals, heart)
    except BaseException as error:
        trace = traceback.format_exc()
        print(trace, file=sys.stderr, flush=True)
        cause = first_line(error)[:_SUMMARY_CHARS]
        summary = str(error) if isinstance(error, MusterError) else f"{type(error).__name__}: {cause}"
        heart.report_failure(summary, trace, bad_input=isinstance(error, ConfigError))
        # Exiting would break the peers' collectives, and bury this error under theirs.
        heart.join()


def _import_worker() -> ModuleType:
    os.environ.update(implied(os.environ))
    gc.disable()  # collections take a fifth of torch's import, and find nothing
    from muster.workers.process import worker  # imports torch, which reads the environment and takes seconds

    gc.freeze()
    gc.enable()
    return worker


def main() -> None:
    if is_spare := LISTENER_VARIABLE in os.environ:
        _import_worker().preload_kernels()
    run_rank(await_spec(WorkerSpec) if is_spare else read_spec(WorkerSpec))


if __name__ == "__main__":
    main()
