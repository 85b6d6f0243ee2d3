"""The GPU's layer kernels against their references. Under TRITON_INTERPRET=1 the small cases run on a CPU."""

import os
import shutil

import pytest
import torch

from muster.configs.geometry import Streams
from muster.configs.model import Precision
from muster.configs.presets import PRESETS
from muster.kernels.attention.buffers import new_buffers
from muster.kernels.attention.interface import Limits
from muster.kernels.card import Card
from muster.kernels.layers import reference
from muster.kernels.layers.interface import (
    DeltaInput,
    DeltaState,
    Entries,
    Hashed,
    Mixer,
    Normed,
    Residual,
    Route,
    Routing,
    Runs,
    SamplerState,
    Weight,
)
from muster.topology.layers import cut
from muster.workers.weights import loader
from muster.workers.weights.sources import Seeded

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = pytest.mark.skipif(not INTERPRETED and not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
DTYPES = [torch.float32] if INTERPRETED else [torch.float32, torch.bfloat16]
STORED = [*DTYPES, torch.float8_e4m3fn]
EXACT = {torch.float32: 1e-5, torch.bfloat16: 8e-3}
# Rounding activations to e4m3 costs 2.6% of a product; the interpreter's conversion is cruder than the hardware's.
FP8_ERROR = 0.15 if INTERPRETED else 0.035
BY_CHANNEL = 1, 1 << 20
INT4, MXFP4 = torch.uint8, torch.float8_e8m0fnu


def large(*cases):
    return [] if INTERPRETED else list(cases)


def working(stored, roundings):
    """The activations' dtype, and the error allowed, where FP8 would cost `roundings` times FP8_ERROR."""
    return (DTYPES[-1], roundings * FP8_ERROR) if stored == torch.float8_e4m3fn else (stored, 3 * EXACT[stored])


@pytest.fixture
def gpu(monkeypatch):
    torch.manual_seed(0)
    pytest.importorskip("triton")
    from muster.kernels.layers import gpu

    if INTERPRETED:
        from tests.kernels.simulation import mend_interpreter

        mend_interpreter(monkeypatch)
    return gpu


@pytest.fixture(params=["portable", "hopper"])
def matmuls(gpu, monkeypatch, request):
    """The kernels, with the products that suit it sent to the Hopper kernel, or with none."""
    from muster.kernels.layers.gpu import hopper, matmul

    if request.param == "hopper" and INTERPRETED and shutil.which("g++"):
        from tests.kernels.simulation import EmulatedKernel

        monkeypatch.setattr(hopper, "Kernel", EmulatedKernel)
        monkeypatch.setattr(hopper, "tensor_map", lambda *fields: fields)
        monkeypatch.setattr(
            matmul, "card_of", lambda device: Card((9, 0), 4, 80_000)
        )  # so small cases fill and refill it
    elif request.param == "hopper" and (INTERPRETED or torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("needs a Hopper GPU, or g++ to emulate one")
    monkeypatch.setattr(hopper, "runs_on", lambda card: request.param == "hopper")
    return gpu


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def error(got, wanted):
    """Relative, of the worst row."""
    assert got.shape == wanted.shape and got.dtype == wanted.dtype
    return ((got.float() - wanted.float()).flatten(1).norm(dim=1) / wanted.float().flatten(1).norm(dim=1)).max().item()


def weight(*shape, dtype, block=(128, 128)):
    if dtype in (torch.float32, torch.bfloat16):
        return Weight(noise(*shape, dtype=dtype) * shape[-1] ** -0.5)
    blocks = *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])
    scale = (0.2 + 2 * torch.rand(blocks, device=DEVICE)) * shape[-1] ** -0.5 / 64
    if dtype in (INT4, MXFP4):
        values = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8, device=DEVICE)
        return Weight(values, (16 * scale).to(torch.bfloat16 if dtype == INT4 else dtype))
    return Weight((noise(*shape) * 64).clamp(-448, 448).to(dtype), scale)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 144), (2, 5, 64), (2, 19, 128), *large((67, 7168))])
def test_norm_of_strided_rows(gpu, dtype, shape):
    x, gain = noise(*shape[:-1], shape[-1] + 16, dtype=dtype)[..., 16:], noise(shape[-1])
    x[0] *= 1e-3  # where eps matters
    assert error(gpu.rms_norm(x, gain, 1e-5), reference.rms_norm(x, gain, 1e-5)) < EXACT[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
def test_residual_sum_and_norm(gpu, dtype):
    residual, update, gain = noise(5, 576, dtype=dtype), noise(5, 576, dtype=dtype), noise(576)
    expected = residual + update
    matrix = weight(200, 576, dtype=torch.float8_e4m3fn)
    got, wanted = gpu.add_rms_norm(residual, update, gain, 1e-6, matrix), reference.rms_norm(expected, gain, 1e-6)
    assert error(got.values, wanted) < EXACT[dtype] and torch.equal(residual, expected)
    assert got.rounded and error(gpu.linear(got, matrix), reference.linear(wanted, matrix)) < FP8_ERROR * 1.3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [16, 96])
def test_rope_turns_only_its_own_channels(gpu, dtype, interleaved, width):
    table, positions = noise(50, width), torch.tensor([49, 0, -1, 7], dtype=torch.int32, device=DEVICE)
    got = noise(4, 21, width + 16, dtype=dtype)
    wanted = got.clone()
    for kernels, x in ((gpu, got), (reference, wanted)):
        query, key = x[:, :18, 16:], x[:, 18:20, 16:]
        kernels.rope(query, key, positions, table, interleaved)
    assert error(got, wanted) < EXACT[dtype]


@pytest.mark.parametrize(
    ("tokens", "rows", "depth"),
    [
        (1, 192, 256),
        (20, 200, 208),
        (70, 320, 256),
        (2, 70, 4096),
        *large((1, 2240, 7168), (9, 7168, 2304), (32, 7168, 2048), (50, 11264, 1536), (96, 11264, 1536)),
        *large((128, 2240, 7168), (200, 7168, 2048), (4000, 2240, 7168)),
    ],
)
@pytest.mark.parametrize("block", [(128, 128), BY_CHANNEL])
def test_fp8_linear(matmuls, tokens, rows, depth, block):
    x = noise(tokens, depth + 16, dtype=DTYPES[-1])[:, 16:]
    x[:, :128] = 0  # a block without a largest value to scale by
    matrix = weight(rows, depth, dtype=torch.float8_e4m3fn, block=block)._replace(bias=0.1 * noise(rows, dtype=x.dtype))
    assert error(matmuls.linear(x, matrix), reference.linear(x, matrix)) < FP8_ERROR * 1.3


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(3, 2048, 128), *large((19, 576, 200), (300, 4096, 1024))])
def test_mlp_with_biases(matmuls, stored, tokens, hidden, width):
    dtype, limit = working(stored, 3.5)
    x = Normed(noise(tokens, hidden, dtype=dtype))
    shapes = (2 * width, hidden), (hidden, width)
    weights = [weight(*shape, dtype=stored)._replace(bias=noise(shape[0], dtype=dtype) / 2) for shape in shapes]
    assert error(matmuls.mlp(x, *weights), reference.mlp(x, *weights)) < limit


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize(("tokens", "width"), [(3, 336), *large((200, 1536))])
def test_normed_linear(matmuls, stored, tokens, width):
    dtype, limit = working(stored, 1.3)
    given = 5 * noise(tokens, width + 16, dtype=dtype)[:, 16:], noise(width), 1e-6, weight(200, width, dtype=stored)
    assert error(matmuls.normed_linear(*given), reference.normed_linear(*given)) < limit


@pytest.mark.parametrize(
    ("tokens", "heads", "width", "depth"),
    [(3, 2, 256, 128), (2, 3, 16, 32), *large((35, 16, 128, 512), (300, 16, 128, 512))],
)
def test_per_head(matmuls, tokens, heads, width, depth):
    x = noise(tokens, heads, 2, depth, dtype=torch.bfloat16)[:, :, 0]
    matrices = noise(heads, 16 + width, depth, dtype=x.dtype)[:, 16:]
    assert error(matmuls.per_head(x, matrices), reference.per_head(x, matrices)) < EXACT[x.dtype]


def test_per_head_linear(matmuls):
    x, matrices = noise(2, 2, 1024, dtype=torch.bfloat16), noise(2, 64, 1024, dtype=torch.bfloat16)
    given = x, matrices, weight(64, 128, dtype=torch.float8_e4m3fn)
    assert error(matmuls.per_head_linear(*given), reference.per_head_linear(*given)) < 1.5 * FP8_ERROR


def test_scores_are_not_rounded_to_the_input_format(matmuls):
    x, matrix = noise(3, 256, dtype=DTYPES[-1]), noise(100, 256, dtype=DTYPES[-1])
    assert error(matmuls.scores(x, matrix), reference.scores(x, matrix)) < 1e-5


@pytest.mark.parametrize(
    ("routed", "routing"),
    [
        (256, Routing(8, 8, 4, 2.5, True, range(256), True)),
        (256, Routing(8, 1, 1, 2.5, True, range(64, 96), False)),
        (18, Routing(3, 3, 2, 1.0, False, range(6, 12), True)),
        (24, Routing(4, 1, 1, 1.0, False, range(6, 12), False, softmax=True)),
    ],
)
@pytest.mark.parametrize("tokens", [3, *large(100, 300)])
def test_route(matmuls, routed, routing, tokens):
    # In sixteenths, so that the scores are exact in any order of summation.
    x, router = (
        ((size * noise(count, 1024)).round() / 16).to(DTYPES[-1]) for count, size in ((tokens, 4), (routed, 2))
    )
    bias, positions = 0.1 * noise(routed), torch.arange(tokens, dtype=torch.int32, device=DEVICE) - 1
    for tied in (False, True):
        scale = 0 if tied else 1
        given = x * scale, router, None if routing.softmax else bias * scale, routing, positions
        got, wanted = matmuls.route(*given), reference.route(*given)
        assert torch.equal(got.experts, wanted.experts)
        torch.testing.assert_close(got.weights, wanted.weights)


@pytest.mark.parametrize("is_hashed", [False, True])
def test_route_by_softplus(gpu, is_hashed):
    x, router = noise(9, 64) * torch.arange(1, 10, device=DEVICE)[:, None], 0.2 * noise(20, 64)
    table = torch.randint(20, (5, 6), device=DEVICE).float()  # which names some experts twice
    hashed = Hashed(table, torch.randint(5, (9,), device=DEVICE)) if is_hashed else None
    routing = Routing(6, 1, 1, 1.5, True, range(4, 20), False, softplus=True)
    given = x, router, None if is_hashed else noise(20), routing, None, hashed
    got, wanted = gpu.route(*given), reference.route(*given)
    assert torch.equal(got.experts, wanted.experts)
    torch.testing.assert_close(got.weights, wanted.weights, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("tokens", "count", "hidden"),
    [(3, 4, 128), (1, 3, 72), (2, 4, 1024), *large((1, 4, 4096), (7, 4, 7168), (300, 4, 7168), (2100, 4, 4096))],
)
def test_streams(matmuls, tokens, count, hidden):
    dtype = torch.bfloat16 if count == 4 else torch.float32

    def mixer(weights, kinds):
        return Mixer(noise(weights * count * hidden) * hidden**-0.5, noise(weights), 0.5 + noise(kinds).abs() / 4)

    sizes, gain, limit = Streams(count=count, rounds=20, eps=1e-6), noise(hidden), 3 * EXACT[dtype]
    residual = Residual(noise(tokens, 1, hidden, dtype=dtype).expand(-1, count, -1))
    reader = weight(128, hidden, dtype=torch.float8_e4m3fn)
    for each in (mixer(count * (2 + count), 3), mixer(count * (2 + count), 3), mixer(count, 1)):
        assert error(matmuls.merge_streams(residual, sizes), reference.merge_streams(residual, sizes)) < limit
        x, got = matmuls.read_streams(residual, each, sizes, gain, 1e-6, reader)
        wanted_x, wanted = reference.read_streams(residual, each, sizes, gain, 1e-6)
        assert error(x.values, wanted_x.values) < limit and error(got.streams, wanted.streams) < limit
        rounded = x.rounded[0].float() * x.rounded[1].repeat_interleave(128, 1)[:, :hidden]
        assert error(rounded, wanted_x.values.float()) < FP8_ERROR
        assert got.logits is wanted.logits is None or error(got.logits, wanted.logits) < limit
        residual = wanted._replace(update=noise(tokens, hidden, dtype=dtype))


def test_nan_scores_still_visit_distinct_experts(gpu):
    routing = Routing(3, 3, 2, 1.0, True, range(18), False)
    visited = gpu.route(torch.nan * noise(1, 32), noise(18, 32), noise(18), routing).experts[0].tolist()
    assert len(set(visited)) == 3 and set(visited) <= set(range(18))


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize(
    ("tokens", "hidden", "width"),
    [(1, 256, 128), (21, 144, 40), (9, 256, 256), *large((1, 7168, 256), (70, 4096, 128), (1000, 7168, 256))],
)
def test_experts(matmuls, stored, tokens, hidden, width):
    check_experts(matmuls, tokens, hidden, width, *working(stored, 3.5), stored=stored)


@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(140, 384, 128), *large((777, 4096, 384), (3000, 640, 192), (9000, 7168, 256))]
)
def test_many_rows_in_fp8(matmuls, tokens, hidden, width):
    check_experts(matmuls, tokens, hidden, width, torch.bfloat16, 3.5 * FP8_ERROR, stored=torch.float8_e4m3fn)
    x = Normed(noise(tokens, hidden, dtype=torch.bfloat16))
    weights = [weight(*shape, dtype=torch.float8_e4m3fn) for shape in ((2 * width, hidden), (hidden + 8, width))]
    assert error(matmuls.mlp(x, *weights), reference.mlp(x, *weights)) < 3.5 * FP8_ERROR


def test_experts_by_channel(matmuls):
    check_experts(
        matmuls, 9, 256, 256, *working(torch.float8_e4m3fn, 3.5), stored=torch.float8_e4m3fn, block=BY_CHANNEL
    )


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "group"),
    [
        (1, 1152, 128, 32),
        (9, 256, 96, 32),
        *large((1, 7168, 256, 32), (8, 7168, 256, 64), (12, 4096, 384, 128), (300, 7168, 256, 32)),
    ],
)
def test_int4_experts(matmuls, tokens, hidden, width, group):
    check_experts(matmuls, tokens, hidden, width, torch.bfloat16, 0.015, stored=INT4, block=(1, group))


@pytest.mark.parametrize(("tokens", "hidden", "width"), [(3, 640, 128), *large((9, 256, 96), (300, 4096, 512))])
def test_mxfp4_experts(matmuls, tokens, hidden, width):
    check_experts(matmuls, tokens, hidden, width, torch.bfloat16, 0.015, stored=MXFP4, block=(1, 32))


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("tokens", [3, 130])
def test_a_limit_clamps_the_gate_from_above_and_what_it_lets_through_from_both_sides(matmuls, stored, tokens):
    dtype, allowed = working(stored, 2)
    x, weights = Normed(3 * noise(tokens, 128, dtype=dtype)), [weight(rows, 128, dtype=stored) for rows in (256, 128)]
    assert error(matmuls.mlp(x, *weights, 0.5), reference.mlp(x, *weights, 0.5)) < 2 * allowed
    check_experts(matmuls, tokens // 4 + 1, 128, 128, dtype, 2 * allowed, stored=stored, clamp=0.5)


@pytest.mark.parametrize("stored", [MXFP4, *large(INT4)])
@pytest.mark.parametrize("tokens", [24, *large(1, 2, 8, 12, 40, 60, 80, 100, 120, 140, 165, 230, 18000)])
def test_four_bit_experts_in_tiles_of_every_height(matmuls, stored, tokens):
    sizes = (256, 128) if INTERPRETED else (7168, 256)
    check_experts(matmuls, tokens, *sizes, torch.bfloat16, 0.015, stored=stored, block=(1, 32), clamp=1.0)


@pytest.mark.parametrize("model", ["deepseek-v4-flash", *large("kimi-k2.5")])
def test_a_loader_holds_four_bit_experts_as_the_kernels_want_them(matmuls, monkeypatch, model):
    monkeypatch.setattr(loader, "READ_ELEMENTS", 50 * 640)
    geometry, device = PRESETS[model], torch.device(DEVICE)
    source, names = Seeded(geometry, device), [f"model.layers.3.mlp.experts.{expert}." for expert in range(2)]
    load = loader.Loader(source, Precision("bfloat16", False, False, int4_experts=True), geometry, device)
    own = range(128, 256)
    gate_up = [[cut(name + part, 256, 640, rows=own) for part in ("gate_proj", "up_proj")] for name in names]
    down = [[cut(name + "down_proj", 640, 256, columns=own)] for name in names]
    held, plain = (
        [load.experts(each, kernels.arranger) for each in (gate_up, down)] for kernels in (matmuls, reference)
    )
    load.fill(source, on_copy=(sizes := []).append)
    assert sum(sizes) == load.total_bytes == 2 * sum(each.values.nbytes + each.scale.nbytes for each in plain)
    x = Normed(noise(2, 640, dtype=torch.bfloat16))
    route = Route(torch.tensor([[0, 1], [1, -1]], dtype=torch.int32, device=DEVICE), noise(2, 2))
    assert error(matmuls.experts(x, route, *held), reference.experts(x, route, *plain)) < 0.015


@pytest.mark.parametrize(("stored", "group"), [(MXFP4, 32), (INT4, 64), *large((INT4, 32), (INT4, 128))])
def test_four_bit_weights_are_unpacked_exactly_whatever_their_scale(matmuls, stored, group):
    from muster.kernels.layers.gpu import matmul, mixture, operands

    values, scale, _ = weight(1, 64, 128, dtype=stored, block=(1, group))
    spread = torch.randint(-60, 40, scale.shape, device=DEVICE).exp2()
    matrix, x = Weight(values, (scale.float() * spread).to(scale.dtype)), torch.eye(128, device=DEVICE).bfloat16()
    groups = mixture._groups(torch.zeros(128, 1, dtype=torch.int32, device=DEVICE), 1, 64)
    (got,) = matmul.matmul(operands.Operand(x), arranged(matmuls, matrix, False), x.dtype, groups, 1)
    assert torch.equal(got, reference.linear(x, Weight(values[0], matrix.scale[0])))


def arranged(kernels, stack, gated):
    """As a loader would hold it, written in two uneven parts."""
    arrange = stack.is_packed and kernels.arranger(
        stack.values.shape[1], 2 * stack.values.shape[2], stack.values.device
    )
    if not arrange:
        return stack
    held = Weight(torch.empty_like(stack.values).view(torch.int32), torch.empty_like(stack.scale))
    for values, scale, *matrix in zip(*stack[:2], *held[:2], strict=True):
        for rows in (slice(0, 19), slice(19, None)):
            arrange(Weight(values[rows], scale[rows]), Weight(*matrix), rows.start, gated)
    return held


def check_experts(matmuls, tokens, hidden, width, dtype, limit, *, stored, block=(128, 128), clamp=None):
    x, routing = noise(tokens, hidden, dtype=dtype), Routing(2, 1, 1, 2.5, True, range(2, 6), True)
    route = reference.route(noise(tokens, 8), torch.eye(8, device=DEVICE), 0.1 * noise(8), routing)
    weights = [weight(5, *shape, dtype=stored, block=block) for shape in ((2 * width, hidden), (hidden, width))]
    padding = torch.arange(tokens, device=DEVICE) % 4 == 1  # of attention groups, which visits no expert
    route.experts[padding] = -1
    held = [arranged(matmuls, each, gated) for each, gated in zip(weights, (True, False), strict=True)]
    got, wanted = matmuls.experts(Normed(x), route, *held, clamp), reference.experts(Normed(x), route, *weights, clamp)
    assert error(got[~padding], wanted[~padding]) < limit and not got[padding].any()


def test_experts_add_one_more_term(gpu):
    x, term = noise(2, 2, 32)
    route = reference.route(x, noise(2, 32), None, Routing(1, 1, 1, 1.0, True, range(2), False))
    given = Normed(x), route, weight(2, 32, 32, dtype=x.dtype), weight(2, 32, 16, dtype=x.dtype)
    assert error(gpu.experts(*given, plus=lambda: term), reference.experts(*given) + term) < 3 * EXACT[x.dtype]


@pytest.mark.parametrize(("tokens", "held"), [(40, 7), (1100, 3), *large((8192, 256))])
def test_every_visit_is_in_one_tile_of_its_expert(gpu, tokens, held):
    from muster.kernels.layers.gpu.mixture import _groups

    visited = (torch.rand(tokens, held + 1, device=DEVICE).argsort(1)[:, :2] - 1).int()
    _, height, tiles, counts, members, _ = _groups(visited, held, 64)
    starts = [start for start in tiles.tolist() if start >= 0]
    assert starts == sorted(starts) == tiles[: len(starts)].tolist()
    found = [
        (visit, expert)
        for expert, first in (divmod(start, tokens) for start in starts)
        for visit in members[expert, first : min(first + height, int(counts[expert]))].tolist()
    ]
    assert sorted(found) == [(visit, expert) for visit, expert in enumerate(visited.flatten().tolist()) if expert >= 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "width", "long", "floor"),
    [(2, 32, 37, None), (2, 16, 17, -5.0), *large((4, 128, 700, None), (4, 128, 700, -5.0))],
)
def test_delta_rule_over_steps_of_every_kind(gpu, dtype, heads, width, long, floor):
    """Rows begin in NaN. One head hardly forgets, and the last forgets so fast that its decays underflow."""
    channels, ends, limit = heads * width, [0] * 4, 1e-4 if dtype == torch.float32 else 0.02
    shapes = ((4, heads, width, width), torch.float32), ((4, 3, 3 * channels), dtype)
    states = [
        DeltaState(*(torch.full(shape, torch.nan, dtype=kind, device=DEVICE) for shape, kind in shapes)) for _ in "ab"
    ]
    taps, bias = noise(3 * channels, 4, dtype=dtype) / 2, noise(channels)
    rate = torch.linspace(-6, 5, heads, device=DEVICE)
    for step in ({2: long}, {2: 1, 0: 1, 3: 2, 1: 19}, {3: 1, 1: 1, 2: 1}, {0: 2, 2: 16}, {}):
        places = [(ends[row] + at, row) for row, count in step.items() for at in range(count)] + [(-1, 0)] * 3
        ends = [end + step.get(row, 0) for row, end in enumerate(ends)]
        runs = Runs.of(*torch.tensor(places, dtype=torch.int32, device=DEVICE).T.contiguous(), 4)
        qkv, decay, strength = (noise(len(places), size, dtype=dtype) for size in (3 * channels, channels, heads + 16))
        given = DeltaInput(qkv, taps, decay, bias, rate, strength[:, 16:], floor)
        got, wanted = gpu.delta_rule(given, runs, states[0]), reference.delta_rule(given, runs, states[1])
        assert not got[-3:].any() and (not step or error(got[:-3], wanted[:-3]) < limit)
    assert error(states[0].matrices, states[1].matrices) < limit and torch.equal(states[0].tails, states[1].tails)


@pytest.mark.parametrize("vocab", [300, *large(129280)])
def test_sampling_picks_the_tokens_of_the_reference(gpu, vocab):
    # temperature, top-p, presence, frequency, repetition, top-k
    cases = [
        (0, 1, 0, 0, 1, vocab),
        (1, 1, 0, 0, 1, vocab),
        (0.7, 0.5, 0, 0, 1, vocab),
        (2, 1, 0, 0, 1, 5),
        (1.5, 0.9, 0, 0, 1, 40),
        (5, 0, 0, 0, 1, vocab),
        (0, 1, 1.5, 0.5, 1.3, vocab),
        (1, 0.8, -1, -0.5, 0.8, 20),
    ]
    floats = torch.tensor([case[:5] for case in cases], dtype=torch.float32, device=DEVICE)
    integers = [(2**63 - 1 - 2**31 * row, case[5], case[4] != 1) for row, case in enumerate(cases)]
    seen = torch.randint(6, (len(cases), vocab), dtype=torch.int32, device=DEVICE)
    states = [SamplerState(floats, torch.tensor(integers, device=DEVICE), seen.clone()) for _ in range(2)]
    rows = torch.arange(len(cases), dtype=torch.int32, device=DEVICE).flip(0)
    for position in range(3 if INTERPRETED else 20):
        logits = 3 * noise(len(cases), vocab)
        logits[:, 1], logits[:, 2] = torch.nan, -torch.inf
        logits[-1, [7, 200]] = 50  # a tie, for the greedy row
        got = gpu.sample(logits, rows, rows + position, states[0])
        assert torch.equal(got, reference.sample(logits, rows, rows + position, states[1]))
    assert torch.equal(states[0].seen, states[1].seen) and not torch.equal(states[0].seen, seen)
    assert gpu.sample(logits * torch.nan, rows, rows, states[0]).max() < vocab


def test_a_step_is_laid_out_as_by_the_reference(gpu):
    def drawn(low, high, *shape):
        return torch.randint(low, high, shape, device=DEVICE)

    cursors, room = torch.cat([drawn(0, 250, 5, 1), drawn(-1, 3, 5, 4)], 1), drawn(100, 257, 5)
    room[4] = 0  # the spare row, which the page table lacks
    table = torch.stack([drawn(0, 5, 300), drawn(-1, 4, 300), *drawn(0, 70, 3, 300)], 1)
    pages, results = drawn(0, 99, 4, 4), []
    for kernels in (gpu, reference):
        own, batch = table.clone(), new_buffers(Limits(300, 4, 256), torch.device(DEVICE))
        batch.page_table.copy_(pages)
        kernels.lay_out(Entries(*own.unbind(1)), cursors, room, tokens := torch.empty_like(batch.rows), batch)
        results.append([part.tolist() for part in (own, tokens, batch.positions, batch.slots, batch.rows)])
    assert results[0] == results[1] and 50 < (batch.slots >= 0).sum() < 250


def test_ngram_drafts_are_those_of_the_reference(gpu):
    text = torch.randint(6, (8, 5000), dtype=torch.int32, device=DEVICE)
    rows, ends = torch.arange(8, device=DEVICE).flip(0), torch.tensor([0, 1, 3, 9, 40, 300, 4097, 4999], device=DEVICE)
    text[2] = 1
    for lengths, count in ((range(1, 3), 16), (range(3, 9), 3)):
        wanted = reference.look_up(text, rows, ends, lengths, count)
        assert torch.equal(gpu.look_up(text, rows, ends, lengths, count), wanted) and wanted.min() < 0 < wanted.max()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_blocks_move_as_in_the_reference(gpu, dtype):
    def arrays(seed):
        torch.manual_seed(seed)
        shapes = (9, 64, 82), (9, 5, 2, 3, 7), (9, 4, 40), (9, 3)
        wholes = [torch.randint(200, shape, dtype=dtype, device=DEVICE) for shape in shapes]
        sliced = wholes[2][..., 4:28].unflatten(2, (2, 3, 4))
        return wholes, [wholes[0][:, None], wholes[1].movedim(3, 1), sliced.movedim(3, 1), wholes[3]]

    results = []
    for kernels in (gpu, reference):
        (_, sources), (wholes, targets) = arrays(0), arrays(1)
        blocks = torch.zeros(3 * sum(each[0].numel() for each in sources), dtype=dtype, device=DEVICE)
        kernels.block_mover(sources)(blocks, torch.tensor([8, 0, 3], device=DEVICE), True)
        kernels.block_mover(targets)(blocks, torch.tensor([1, 8, 2], device=DEVICE), False)
        assert all(torch.equal(target[8], source[0]) for target, source in zip(targets, sources, strict=True))
        results.append([blocks, *wholes])
    assert all(map(torch.equal, *results))
