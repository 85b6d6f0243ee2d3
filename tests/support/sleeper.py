"""A program for `muster run` whose last rank falls asleep between two all-reduces, in its first start."""

import contextlib
import os
import time

import torch
import torch.distributed as dist


def fall_asleep():
    time.sleep(3600)


if __name__ == "__main__":
    on_gpu = bool(os.environ["CUDA_VISIBLE_DEVICES"])
    dist.init_process_group("nccl" if on_gpu else "gloo")
    total = torch.ones(1, device="cuda" if on_gpu else "cpu")
    dist.all_reduce(total)
    print("ready", total.item())
    if dist.get_rank() == dist.get_world_size() - 1 and os.environ["MUSTER_RESTART_COUNT"] == "0":
        fall_asleep()
    dist.all_reduce(total)
    print("done", total.item())
    with contextlib.suppress(RuntimeError):  # its peer may leave first
        dist.barrier()
    os._exit(0)
