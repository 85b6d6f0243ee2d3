"""A rank whose steps take as long as a real model's. So a load keeps its streams open, and leaves the cores idle."""

import functools
import time

from muster.workers.process import rank

STEP_S = 0.05


@functools.cache
def import_paced(import_worker=rank._import_worker):
    worker = import_worker()
    from muster.workers.engine.loops import InFlightSteps  # only now, since it imports torch

    launch = InFlightSteps.launch
    InFlightSteps.launch = lambda *arguments: time.sleep(STEP_S) or launch(*arguments)
    return worker


if __name__ == "__main__":
    rank._import_worker = import_paced
    rank.main()
