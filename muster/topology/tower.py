"""What a vision tower holds. It is never sharded, and its names are a checkpoint's whole ones."""

from typing import NamedTuple

from muster.configs.geometry import Vision
from muster.topology.layers import Matrix, Vector, cut

Norm = tuple[Vector, Vector]  # a LayerNorm's weight and bias


class Block(NamedTuple):
    attention_norm: Norm
    qkv: Matrix
    out: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix


class TowerWeights(NamedTuple):
    patches: Matrix
    positions: Matrix
    blocks: tuple[Block, ...]
    norms: tuple[Norm, Norm]  # the tower's last, and the projector's
    projector: tuple[Matrix, Matrix]


def tower_weights(sizes: Vision, model_hidden: int) -> TowerWeights:
    hidden, merged = sizes.hidden, sizes.hidden * sizes.merge**2

    def norm(name: str) -> Norm:
        return Vector(f"{name}.weight", hidden), Vector(f"{name}.bias", hidden)

    def matrix(name: str, height: int, width: int, *, bias: bool = True) -> Matrix:
        return Matrix((cut(name, height, width),), bias, plain=True)

    def block(name: str) -> Block:
        return Block(
            norm(f"{name}.norm0"),
            matrix(f"{name}.wqkv", 3 * hidden, hidden),
            matrix(f"{name}.wo", hidden, hidden),
            norm(f"{name}.norm1"),
            matrix(f"{name}.mlp.fc0", sizes.mlp_width, hidden),
            matrix(f"{name}.mlp.fc1", hidden, sizes.mlp_width),
        )

    (height, width), (projector_norm, first, second) = sizes.position_grid, sizes.projector
    return TowerWeights(
        matrix("vision_tower.patch_embed.proj", hidden, 3 * sizes.patch**2),
        matrix("vision_tower.patch_embed.pos_emb", height * width, hidden, bias=False),
        tuple(block(f"vision_tower.encoder.blocks.{index}") for index in range(sizes.layers)),
        (norm("vision_tower.encoder.final_layernorm"), norm(projector_norm)),
        (matrix(first, merged, merged), matrix(second, model_hidden, merged)),
    )
