"""python benchmarks/layer_kernels.py: four-bit experts and linear attention on a GPU, against the bytes they must move.

The experts are one rank's, with uniform routing: of DeepSeek-V4-Flash at tp 4, and of Kimi-K2.5 at tp 8. Beside each
stand FP8 experts of the same shape. The attention is one of Kimi-Linear's layers.
"""

from typing import NamedTuple

import torch

from muster.bench.kernels.cases import LAYERS
from muster.bench.kernels.timing import replay_us
from muster.kernels.layers import gpu
from muster.kernels.layers.interface import DeltaInput, DeltaState, Route, Runs, Weight


class Rank(NamedTuple):
    experts: int
    active: int
    hidden: int
    width: int
    scales: torch.dtype
    limit: float | None = None


RANKS = {"MXFP4": Rank(256, 6, 4096, 512, torch.float8_e8m0fnu, 10), "INT4": Rank(384, 8, 7168, 256, torch.bfloat16)}
TOKENS = 1, 8, 32, 128, 512, 4096, 8192
HEADS, HEAD_DIM, TAPS = 32, 128, 4


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def packed(rank: Rank, rows: int, columns: int, gated: bool) -> Weight:
    values = torch.randint(256, (rank.experts, rows, columns // 2), dtype=torch.uint8)
    scale = ((0.5 + torch.rand(rank.experts, rows, columns // 32)) / 4 / columns**0.5).to(rank.scales)
    if not (arrange := gpu.arranger(rows, columns, values.device)):
        return Weight(values, scale)
    held = torch.empty_like(values).view(torch.int32), torch.empty_like(scale)
    for own, scales, *matrix in zip(values, scale, *held, strict=True):
        arrange(Weight(own, scales), Weight(*matrix), 0, gated)
    return Weight(*held)


def fp8(rank: Rank, rows: int, columns: int) -> Weight:
    values = noise(rank.experts, rows, columns).mul_(64).to(torch.float8_e4m3fn)
    return Weight(values, torch.full((rank.experts, rows // 128, columns // 128), columns**-0.5 / 64))


def experts(rank: Rank, tokens: int, gate_up: Weight, down: Weight) -> tuple[float, float]:
    """Microseconds and bytes. Each call visits other experts, so that none is found in L2."""
    torch.manual_seed(tokens)
    x = gpu.add_rms_norm(noise(tokens, rank.hidden), None, torch.ones(rank.hidden), 1e-6, gate_up)
    visits = torch.rand(LAYERS, tokens, rank.experts).topk(rank.active).indices.int()
    routes = [Route(each, torch.ones(tokens, rank.active)) for each in visits]
    share = sum(len(each.unique()) for each in visits) / LAYERS / rank.experts
    held = sum(part.nbytes for part in (*gate_up, *down) if part is not None)
    size = share * held + 2 * x.values.nbytes
    return replay_us(lambda layer: gpu.experts(x, routes[layer], gate_up, down, rank.limit)), size


def delta_rule(requests: int, each: int) -> tuple[float, float]:
    tokens, channels = requests * each, HEADS * HEAD_DIM
    at = torch.arange(tokens, dtype=torch.int32)
    runs = Runs.of(at % each + 100, at // each, requests)
    states = [
        DeltaState(torch.zeros(requests, HEADS, HEAD_DIM, HEAD_DIM), noise(requests, TAPS - 1, 3 * channels))
        for _ in range(LAYERS)
    ]
    vectors = torch.zeros(channels), torch.linspace(-4, 1, HEADS)
    qkv, decay = noise(tokens, 3 * channels), noise(tokens, channels)
    given = DeltaInput(qkv, noise(3 * channels, TAPS), decay, *vectors, noise(tokens, HEADS))
    size = 2 * states[0].matrices.nbytes + states[0].tails.nbytes + qkv.nbytes + 2 * decay.nbytes
    return replay_us(lambda layer: gpu.delta_rule(given, runs, states[layer])), size


def main() -> None:
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    source, target = noise(1 << 29), noise(1 << 29)
    bytes_per_us = 2 * source.nbytes / replay_us(lambda _: torch.neg(source, out=target))
    print(f"{torch.cuda.get_device_name()}, copying at {bytes_per_us / 1e6:.2f} TB/s")

    def report(case: str, us: float, size: float) -> None:
        print(f"{case}: {us:.1f} us, against {size / bytes_per_us:.1f} for its bytes ({size / bytes_per_us / us:.0%})")

    for name, rank in RANKS.items():
        first, second = (2 * rank.width, rank.hidden), (rank.hidden, rank.width)
        own = packed(rank, *first, gated=True), packed(rank, *second, gated=False)
        wider = fp8(rank, *first), fp8(rank, *second)
        for tokens in TOKENS:
            report(f"{name} experts, {tokens} tokens", *experts(rank, tokens, *own))
            report("  in FP8", *experts(rank, tokens, *wider))
    for requests, each in ((1, 1), (32, 1), (128, 1), (1, 4096), (8, 512)):
        report(f"linear attention, {requests} x {each} tokens", *delta_rule(requests, each))


if __name__ == "__main__":
    main()
