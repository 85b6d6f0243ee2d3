"""A small DistributedDataParallel training run. It knows nothing of muster, and prints the same under either of:

torchrun --standalone --nproc-per-node 4 examples/train_ddp.py
muster run --dp 4 -- python examples/train_ddp.py

With --checkpoint it saves every few steps and on SIGUSR1, and goes on from there with any number of ranks:

muster run --dp 16 --min-dp 8 -- python examples/train_ddp.py --steps 1000 --checkpoint /shared/ddp.pt
"""

import argparse
import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # DDP would import it later, and its default arguments would then keep the group alive
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FEATURES, BATCH = 16, 32


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a small network to a fixed function.")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, help="a file that every node can reach")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    arguments = parser.parse_args()
    checkpoint, warned = arguments.checkpoint, threading.Event()

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
    first = 0
    if checkpoint is not None:
        signal.signal(signal.SIGUSR1, lambda *_: warned.set())
        if checkpoint.exists():
            saved = torch.load(checkpoint, map_location=device)
            network.load_state_dict(saved["network"])
            first = saved["steps"]
    model = DistributedDataParallel(network)
    for step in range(first, arguments.steps):
        samples = torch.Generator().manual_seed(step << 16 | rank)  # each step and rank has data of its own
        inputs = torch.randn(BATCH, FEATURES, generator=samples).to(device)
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sum(dim=1, keepdim=True))
        model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.05 * parameter.grad
        total = loss.detach().clone()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: loss {total.item() / ranks:.8f} over {ranks} ranks")
            done = step + 1
            if checkpoint and (warned.is_set() or done % arguments.save_every == 0 or done == arguments.steps):
                warned.clear()
                save(network, done, checkpoint)
    del model  # it holds the group, whose threads must end before Python does, or they may abort it
    dist.destroy_process_group()


def save(network: nn.Module, steps: int, checkpoint: Path) -> None:
    """A kill at any moment leaves a whole file."""
    draft = checkpoint.with_name(f"{checkpoint.name}.part")
    torch.save({"network": network.state_dict(), "steps": steps}, draft)
    draft.replace(checkpoint)
    print(f"saved after {steps} steps")


if __name__ == "__main__":
    main()
