"""The keys that describe rope and its scaling."""

import math

import msgspec

from muster.configs.families.keys import Positive, Size
from muster.configs.geometry import Rope
from muster.errors import ModelError


class RopeKeys(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: Positive | None = None
    factor: Positive | None = None
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None
    truncate: bool = True
    partial_rotary_factor: Positive | None = None

    def rope(self, theta: float, positions: int, original: int | None) -> Rope:
        """The arguments are the config's own keys, beside these."""
        kind, theta = self.rope_type or self.type, self.rope_theta or theta
        if kind not in ("default", "linear", "llama3", "yarn"):
            raise ModelError(f"the rope type {kind!r} is not supported; muster has default, linear, llama3, yarn")
        if kind == "default":
            return Rope(theta=theta)
        if self.factor is None and kind != "yarn":
            raise ModelError(f"the rope type {kind!r} needs a factor")
        original = original or self.original_max_position_embeddings or positions
        factor = self.factor or positions / original
        if kind == "linear":
            return Rope(theta=theta, kind="linear", factor=factor, original_positions=original)
        if kind == "llama3":
            return Rope(
                theta=theta,
                kind="llama3",
                factor=factor,
                original_positions=original,
                low_freq_factor=self.low_freq_factor,
                high_freq_factor=self.high_freq_factor,
            )
        if theta <= 1 or min(self.beta_fast or 0, self.beta_slow or 0) < 0:
            raise ModelError("yarn needs a rope_theta above 1, and a positive beta_fast and beta_slow")
        return Rope(
            theta=theta,
            kind="yarn",
            factor=factor,
            original_positions=original,
            beta_fast=self.beta_fast or 32.0,
            beta_slow=self.beta_slow or 1.0,
            truncate=self.truncate,
            amplitude=self._amplitude(factor),
        )

    def softmax_gain(self, factor: float) -> float:
        """By how much scaling multiplies the softmax scale of latent attention."""
        return _mscale(factor, self.mscale_all_dim or 0.0) ** 2

    def _amplitude(self, factor: float) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return _mscale(factor, self.mscale) / _mscale(factor, self.mscale_all_dim)
        return _mscale(factor, 1.0)


def _mscale(factor: float, weight: float) -> float:
    return 1.0 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0
