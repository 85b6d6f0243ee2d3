"""The life of a rank's process, whatever started it."""

import faulthandler
import gc
import logging
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path

from muster.errors import ConfigError, MusterError
from muster.topology.numa import bind_to_numa
from muster.workers.heartbeat import Heart
from muster.workers.messages import WorkerSpec
from muster.workers.nccl import implied
from muster.workers.vitals import Vitals

log = logging.getLogger(__name__)

_SUMMARY_CHARS = 500


def run_rank(spec: WorkerSpec, environment: Mapping[str, str], log_path: Path) -> None:
    """Takes over this process and never returns: the controller kills it, or it exits once the controller is gone."""
    os.environ.update(environment)
    os.environ.update(implied(os.environ))
    _print_to(log_path)
    log.info("Start %d of rank %d, as process %d", spec.attempt + 1, spec.rank, os.getpid())
    if (numa_node := spec.plan.ranks[spec.rank].numa_node) is not None:
        bind_to_numa(numa_node)
    vitals = Vitals()
    heart = Heart(spec, vitals, log_path)
    heart.start()
    try:
        gc.disable()  # collections take a fifth of torch's import, and find nothing
        from muster.workers.worker import serve  # imports torch, which reads the environment and takes seconds

        gc.freeze()
        gc.enable()
        serve(spec, vitals)
    except BaseException as error:
        trace = traceback.format_exc()
        print(trace, file=sys.stderr, flush=True)
        summary = str(error) if isinstance(error, MusterError) else f"{type(error).__name__}: {_first_line(error)}"
        heart.report(summary, trace, bad_input=isinstance(error, ConfigError))
        # Exiting would break the peers' collectives, and bury this error under theirs.
        heart.join()


def _first_line(error: BaseException) -> str:
    """CUDA and gloo go on for a page, which the traceback keeps."""
    return str(error).strip().partition("\n")[0][:_SUMMARY_CHARS]


def _print_to(path: Path) -> None:
    """Redirects the descriptors, so that what NCCL and the CUDA runtime print is caught as well."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    sys.stdout = sys.stderr = path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    for descriptor in (1, 2):
        os.dup2(sys.stderr.fileno(), descriptor)
    faulthandler.enable(sys.stderr)
    logging.basicConfig(format="%(levelname)s %(message)s", force=True)
    logging.getLogger("muster").setLevel(logging.INFO)
