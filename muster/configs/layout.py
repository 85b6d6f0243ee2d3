"""How many ranks there are, and which hardware they may use."""

from typing import Annotated, Literal

from muster.configs.section import Count, Index, Section, about

Device = Literal["cuda", "cpu"]

MAX_RANKS = 131_072  # also the most GPUs that a described cluster may have


class Layout(Section, frozen=True):
    tp: Annotated[
        Count | Literal["auto"],
        about("Ranks that share each layer.", "tp-size", "tensor-parallel-size", cost="rollout"),
    ] = 1
    pp: Annotated[
        Count | Literal["auto"], about("Pipeline stages.", "pp-size", "pipeline-parallel-size", cost="rollout")
    ] = 1
    dp: Annotated[
        Count | Literal["auto"],
        about("Replicas of the whole model; auto fills the cluster.", "dp-size", "data-parallel-size", cost="nothing"),
    ] = 1
    attn_dp_size: Annotated[
        Count | Literal["auto"],
        about("Attention groups among a stage's tp ranks, each with its own requests and cache.", cost="rollout"),
    ] = 1
    ep: Annotated[
        Count,
        about(
            "Deal the experts out in this many sets, among the tp ranks.",
            "ep-size",
            "expert-parallel-size",
            cost="rollout",
        ),
    ] = 1
    pp_layers: Annotated[tuple[Count, ...], about("Layers in each stage, such as 20,21,20.", cost="rollout")] = ()
    nnodes: Annotated[Count | None, about("Use exactly this many nodes.", cost="rollout")] = None
    base_gpu_id: Annotated[Index, about("The first GPU to use on each node.", cost="rollout")] = 0
    gpu_id_step: Annotated[Count, about("The distance between the GPUs used on a node.", cost="rollout")] = 1
    ranks_per_gpu: Annotated[Count, about("Ranks that share one GPU; above 1 this is for testing.", cost="rollout")] = 1
    exclude: Annotated[tuple[str, ...], about("Keep NODE or NODE:GPU out of the plan.", cost="rollout")] = ()
    device: Annotated[
        Device | Literal["auto"], about("Where ranks compute; auto takes GPUs if there are any.", cost="rollout")
    ] = "auto"

    @property
    def fewest_gpus(self) -> int:
        """A size of `auto` counts as 1."""
        tp, pp, dp = (size if isinstance(size, int) else 1 for size in (self.tp, self.pp, self.dp))
        return -(-tp * pp * dp // self.ranks_per_gpu)
