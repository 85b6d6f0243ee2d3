"""Attention backends by name. Triton and the peers' packages are imported only once they are picked."""

import logging
from typing import TYPE_CHECKING, Any, overload

import torch

from muster.configs.backends import MIXED, NAMES, parts_of, refusal, suited
from muster.errors import ConfigError
from muster.kernels.attention.compressed import CompressedBackend
from muster.kernels.attention.interface import (
    CompressedShape,
    GroupedBackend,
    GroupedShape,
    LatentBackend,
    LatentShape,
    Limits,
    Shape,
)
from muster.kernels.attention.pooled import ReferencePooled
from muster.kernels.attention.reference import ReferenceGrouped, ReferenceLatent
from muster.kernels.attention.split import SplitBackend
from muster.kernels.attention.support import demand_of, machine_refusal
from muster.kernels.card import Card

if TYPE_CHECKING:
    from muster.kernels.attention.portable.backend import TritonKernels

log = logging.getLogger(__name__)


def backend_support() -> dict[str, str | None]:
    """For each backend, None if it can run on this machine, or else the reason."""
    card = Card.of(torch.device("cuda")) if torch.cuda.is_available() else None
    return {name: machine_refusal(name, card) for name in NAMES}


@overload
def open_backend(
    shape: GroupedShape,
    limits: Limits,
    device: torch.device,
    name: str = ...,
    prefill: str | None = ...,
    decode: str | None = ...,
    planned: tuple[str, ...] | None = ...,
) -> GroupedBackend: ...
@overload
def open_backend(
    shape: LatentShape,
    limits: Limits,
    device: torch.device,
    name: str = ...,
    prefill: str | None = ...,
    decode: str | None = ...,
    planned: tuple[str, ...] | None = ...,
) -> LatentBackend: ...
@overload
def open_backend(
    shape: CompressedShape,
    limits: Limits,
    device: torch.device,
    name: str = ...,
    prefill: str | None = ...,
    decode: str | None = ...,
    planned: tuple[str, ...] | None = ...,
) -> CompressedBackend: ...
def open_backend(
    shape: Shape,
    limits: Limits,
    device: torch.device,
    name: str = "auto",
    prefill: str | None = None,
    decode: str | None = None,
    planned: tuple[str, ...] | None = None,
) -> GroupedBackend | LatentBackend | CompressedBackend:
    """Opens the backend `name`; `prefill` and `decode` override it for their kind of step.

    `auto` is the first of `planned` whose packages load. Without a plan, the same rule is applied to this device.
    """
    prefill, decode = prefill or name, decode or name
    for wanted in (name, prefill, decode):
        if wanted not in ("auto", *NAMES):
            raise ConfigError(f"there is no attention backend {wanted!r}; choose from auto, {', '.join(NAMES)}")
    card = Card.of(device) if device.type == "cuda" else None
    opened = [_open(wanted, shape, limits, device, card, planned) for wanted in dict.fromkeys((prefill, decode))]
    return opened[0] if opened[0].name == opened[-1].name else SplitBackend(*opened)


def _open(
    name: str,
    shape: Shape,
    limits: Limits,
    device: torch.device,
    card: Card | None,
    planned: tuple[str, ...] | None,
) -> Any:
    capability, demand = card.capability if card else None, demand_of(shape, limits)
    unsuited = card and refusal("triton", capability, demand)  # no list names it then, and torch is far slower
    passed_over = [f"; not triton, since {unsuited}"] if unsuited else []
    for candidate in (planned or suited(capability, demand)) if name == "auto" else [name]:
        lacks = (machine_refusal(part, card) for part in parts_of(candidate))
        reason = refusal(candidate, capability, demand) or next(filter(None, lacks), None)
        if reason is None:
            try:
                backend = _build(candidate, shape, limits, device, card)
            except (ImportError, OSError, ConfigError) as error:  # such as a peer that was built for another torch
                reason = f"it failed to load: {error}"
            else:
                if name == "auto":
                    level = logging.WARNING if card and candidate == "torch" else logging.INFO
                    log.log(level, "attention backend: %s%s", candidate, "".join(passed_over))
                return backend
        passed_over.append(f"; not {candidate}, since {reason}")
    raise ConfigError(f"the {name} attention backend cannot run: {reason}")


def _build(name: str, shape: Shape, limits: Limits, device: torch.device, card: Card | None) -> Any:
    if name == "torch" or card is None:
        if isinstance(shape, GroupedShape):
            return ReferenceGrouped(shape, limits, device)
        if isinstance(shape, CompressedShape):
            return CompressedBackend(shape, limits, device)
        return (ReferencePooled if shape.has_pools else ReferenceLatent)(shape, limits, device)

    from muster.kernels.attention.hopper.backend import HopperEntries
    from muster.kernels.attention.hopper.grouped import HopperGrouped
    from muster.kernels.attention.pipeline import GpuCompressed, GpuLatent, GpuPooled
    from muster.kernels.attention.portable.backend import TritonGrouped
    from muster.kernels.attention.portable.compressed import TritonEntries

    if isinstance(shape, GroupedShape):
        return (HopperGrouped if name == "hopper" else TritonGrouped)(shape, limits, device, card)
    if isinstance(shape, CompressedShape):
        return GpuCompressed(name, (HopperEntries if name == "hopper" else TritonEntries)(shape, limits, device, card))
    return (GpuPooled if shape.has_pools else GpuLatent)(name, _kernels(name)(shape, limits, device, card))


def _kernels(name: str) -> "type[TritonKernels]":
    if name == "triton":
        from muster.kernels.attention.portable.backend import TritonKernels

        return TritonKernels
    if name == "hopper":
        from muster.kernels.attention.hopper.backend import HopperKernels

        return HopperKernels
    if name == "flashinfer":
        from muster.kernels.attention.peers.flash_infer import FlashInferKernels

        return FlashInferKernels
    from muster.kernels.attention.peers.flash_mla import HopperWithFlashMla, SglKernels

    return HopperWithFlashMla if name == MIXED else SglKernels
