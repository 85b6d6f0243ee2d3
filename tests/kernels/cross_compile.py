"""Compiles the Triton kernels for GPUs that are not here: python -m tests.kernels.cross_compile 80 100 120"""

import dataclasses
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from muster.configs.geometry import Streams
from muster.kernels.attention.interface import Limits
from muster.kernels.attention.pipeline import GpuCompressed, GpuLatent, GpuPooled
from muster.kernels.attention.portable.backend import TritonGrouped, TritonKernels
from muster.kernels.attention.portable.compressed import TritonEntries
from muster.kernels.card import Card
from muster.kernels.layers import gpu
from muster.kernels.layers.gpu import hopper, matmul
from muster.kernels.layers.interface import (
    DeltaInput,
    DeltaState,
    Hashed,
    Mixer,
    Normed,
    Residual,
    Routing,
    Runs,
    Weight,
)
from tests.kernels.attention.compressed_rig import CompressedRig, compressed
from tests.kernels.attention.pooled_rig import PooledRig, pooled
from tests.kernels.attention.rig import Rig, grouped, latent

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
LIMITS = Limits(max_tokens=256, max_requests=2, max_context=2304)


class AbsentGpu:
    def __init__(self, capability):
        self._capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self):
        return self._capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device):
        return 0


def launch_layers(card):
    """Norms, routing, and each kind of tile, dense and for experts."""
    dtype = torch.float8_e4m3fn if card.native_fp8 else torch.bfloat16

    def weight(*shape):
        scale = torch.empty(*shape[:-2], shape[-2] // 128, shape[-1] // 128) if card.native_fp8 else None
        return Weight(torch.empty(shape, dtype=dtype), scale)

    def packed(*shape, scales=torch.bfloat16):
        scale = torch.empty(*shape[:-1], shape[-1] // 32, dtype=scales)
        return Weight(torch.empty(*shape[:-1], shape[-1] // 2, dtype=torch.uint8), scale)

    with (
        mock.patch.object(matmul, "card_of", lambda device: card),
        mock.patch.object(hopper, "runs_on", lambda card: False),
    ):
        for tokens in (1, 32, 1024):
            x = torch.empty(tokens, 4096, dtype=torch.bfloat16)
            for columns in (512, 4608, 16384) if card.native_fp8 else ():
                gpu.linear(x, weight(columns, 4096))
            gpu.add_rms_norm(x, x, torch.empty(4096), 1e-6, weight(128, 4096))
            routing = Routing(2, 2, 1, 1.0, True, range(2), False)
            gpu.route(x.float(), torch.empty(8, 4096), None, dataclasses.replace(routing, softmax=True))
            hashed = Hashed(torch.empty(8, 2), torch.zeros(tokens, dtype=torch.int32))
            gpu.route(x.float(), torch.empty(8, 4096), None, dataclasses.replace(routing, softplus=True), None, hashed)
            route = gpu.route(x.float(), torch.empty(8, 4096), torch.empty(8), routing)
            gpu.experts(Normed(x), route, weight(2, 512, 4096), weight(2, 4096, 256))
            gpu.experts(Normed(x), route, packed(2, 512, 4096), packed(2, 4096, 256))
            mxfp4 = (packed(2, *shape, scales=torch.float8_e8m0fnu) for shape in ((512, 4096), (4096, 256)))
            gpu.experts(Normed(x), route, *mxfp4, 10.0)


def launch_streams(card):
    sizes, mixer = (
        Streams(count=4, rounds=20, eps=1e-6),
        Mixer(torch.empty(24 * 16384), torch.empty(24), torch.empty(3)),
    )
    reader = Weight(torch.empty(0, dtype=torch.float8_e4m3fn)) if card.native_fp8 else None
    for tokens in (1, 1024):
        streams = torch.empty(tokens, 4, 4096, dtype=torch.bfloat16)
        residual = Residual(streams, torch.empty(tokens, 5, 4), streams[:, 0])
        gpu.read_streams(residual, mixer, sizes, torch.empty(4096), 1e-6, reader)


def launch_delta_rule():
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    given = DeltaInput(empty(32, 1536), empty(1536, 4), empty(32, 512), torch.empty(512), torch.empty(4), empty(32, 4))
    runs = Runs.of(*torch.zeros(2, 32, dtype=torch.int32), 2)
    gpu.delta_rule(given, runs, DeltaState(torch.empty(2, 4, 128, 128), empty(2, 3, 1536)))


def compile_for(capability):
    """Every kernel that a decode and a prefill launch, for the shapes that need the most shared memory."""
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentGpu(capability))
    triton.JITFunction.run = compile_only
    card, cpu = Card(divmod(capability, 10), 100, SHARED_BYTES[capability]), torch.device("cpu")
    rigs = [
        Rig(TritonGrouped(shape, LIMITS, cpu, card), shape, LIMITS)
        for shape in (grouped(32, 8, 128), grouped(8, 2, 256), grouped(16, 1, 128, fp8=True))
    ]
    for shape in (latent(16), latent(128), latent(16, None)):
        rigs.append(Rig(GpuLatent("triton", TritonKernels(shape, LIMITS, cpu, card)), shape, LIMITS))
    shape = pooled(16)
    rigs.append(PooledRig(GpuPooled("triton", TritonKernels(shape, LIMITS, cpu, card)), shape, LIMITS))
    for rig in rigs:
        for tokens in (1, 128):
            rig.backend.plan(rig.stage([(tokens, 2304)]))
            rig.run(*rig.inputs(tokens))
    for shape in (compressed(16, True), compressed(64, True), compressed(64, False)):
        rig = CompressedRig(GpuCompressed("triton", TritonEntries(shape, LIMITS, cpu, card)))
        for ratio in (4, 128):
            rig.run(rig.backend, rig.step([(1, 2304)], 0, ratio))
    launch_layers(card)
    launch_streams(card)
    launch_delta_rule()
    words = torch.empty(2, 8, dtype=torch.int64)
    gpu.block_mover([words])(words, words[0], True)
    triton.JITFunction.run = run
    return list(compiled.values())


if __name__ == "__main__":
    for capability in map(int, sys.argv[1:]):
        kernels = compile_for(capability)
        print(capability, *(f"{kernel.name}:{kernel.metadata.shared}" for kernel in kernels))
        assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[capability] for kernel in kernels)
