"""Our kernels, eager, for compute-sanitizer, as docs/internals/attention.md shows. Arguments pick among CASES."""

import sys

import torch

from muster.kernels.attention.interface import Limits
from tests.gpu.attention.test_backends import CASES, GPU, OURS, check_eager, opened, rig_for
from tests.kernels.attention.rig import check_top_k, hard_scores

if __name__ == "__main__":
    for case in sys.argv[1:] or [case for case, (name, _) in CASES.items() if name in OURS]:
        rig = rig_for(*CASES[case])
        check_eager(rig)
        if rig.indexer:
            long = opened(*CASES[case], Limits(8, 2, 32_768))
            for copies in (1, 2, 4, 6, 30):
                scores = hard_scores(20_001, GPU).repeat(copies, 1)
                check_top_k(long.kernels, scores, [5001, 20_001] * (len(scores) // 2), rig.indexer.topk)
        torch.cuda.synchronize()
        print(case, "agrees")
