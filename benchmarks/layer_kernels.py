"""python benchmarks/layer_kernels.py: INT4 experts and linear attention on a GPU, against the bytes they must move.

The experts are one rank's of Kimi-K2.5 at tp 8, with uniform routing. The attention is one of Kimi-Linear's layers.
"""

import torch

from muster.bench.kernels.cases import LAYERS
from muster.bench.kernels.timing import replay_us
from muster.kernels.layers import gpu
from muster.kernels.layers.interface import DeltaInput, DeltaState, Normed, Route, Runs, Weight

EXPERTS, ACTIVE, HIDDEN, WIDTH = 384, 8, 7168, 256
HEADS, HEAD_DIM, TAPS = 32, 128, 4


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def packed(rows: int, columns: int) -> Weight:
    values = torch.randint(256, (EXPERTS, rows, columns // 2), dtype=torch.uint8)
    return Weight(values, noise(EXPERTS, rows, columns // 32) / 4 / columns**0.5)


def experts(tokens: int) -> tuple[float, float]:
    """Microseconds and bytes. Each call visits other experts, so that none is found in L2."""
    weights, x = (packed(2 * WIDTH, HIDDEN), packed(HIDDEN, WIDTH)), noise(tokens, HIDDEN)
    visits = torch.rand(LAYERS, tokens, EXPERTS).topk(ACTIVE).indices.int()
    routes = [Route(each, torch.ones(tokens, ACTIVE)) for each in visits]
    share = sum(len(each.unique()) for each in visits) / LAYERS / EXPERTS
    size = share * sum(part.nbytes for weight in weights for part in weight[:2]) + 2 * x.nbytes
    return replay_us(lambda layer: gpu.experts(Normed(x), routes[layer], *weights)), size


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

    for tokens in (1, 8, 32, 128, 4096):
        report(f"INT4 experts, {tokens} tokens", *experts(tokens))
    for requests, each in ((1, 1), (32, 1), (128, 1), (1, 4096), (8, 512)):
        report(f"linear attention, {requests} x {each} tokens", *delta_rule(requests, each))


if __name__ == "__main__":
    main()
