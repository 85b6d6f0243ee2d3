"""The choice of an all-reduce. Symmetric memory needs GPUs, so stand-ins sum over gloo, and their times are given."""

import functools

import pytest

from muster.errors import DeploymentError
from muster.workers.distributed import all_reduce
from tests.support.checkpoints import golden, tiny_checkpoint
from tests.support.deployments import deploy
from tests.support.engines import greedy_requests, ids, over_http

ROW_BYTES = 144 * 4


def stand_ins(folder, spec):
    """The broken ones are the fastest. Above 64 KiB `sound` is slower than NCCL, but only on rank 1."""

    def method(name, ranks, tensor):
        with (folder / f"{name} {spec.rank}").open("a") as file:
            print(tensor.nbytes, file=file)
        total = all_reduce.plain_all_reduce(ranks, tensor)
        if spec.rank == 1 and name == "raising":
            raise RuntimeError("no kernel for this size")
        if name == "wrong":
            return total + 1
        return total + 1e-5 if spec.rank == 1 and name == "unequal" else total

    def seconds(timed, tensor):
        name = timed.args[0] if timed.func is method else all_reduce.NCCL
        return {all_reduce.NCCL: 2, "sound": 3 if spec.rank == 1 and tensor.nbytes > 64 << 10 else 1}.get(name, 0)

    names = "raising", "wrong", "unequal", "sound"
    all_reduce.symmetric_methods = lambda ranks, _: {name: functools.partial(method, name, ranks) for name in names}
    all_reduce.seconds, all_reduce.SIZES = seconds, all_reduce.SIZES[:3]


def test_all_ranks_take_the_fastest_sound_method_for_each_size(tmp_path):
    before = functools.partial(stand_ins, tmp_path)
    with deploy(tiny_checkpoint("llama"), tp=2, all_reduce="auto", before=before) as deployment:
        for file in tmp_path.iterdir():  # of the start
            file.unlink()
        outputs = [tokens for request in greedy_requests("llama") for tokens in over_http(deployment, [request])]
    assert ids(outputs) == [tokens for _, tokens in golden("llama")]
    used = {file.name: set(map(int, file.read_text().split())) for file in tmp_path.iterdir()}
    assert used == {f"sound {rank}": {rows * ROW_BYTES for rows in (1, 21, 56)} for rank in (0, 1)}  # and not 139


@pytest.mark.thorough
def test_without_symmetric_memory_auto_serves_and_symmetric_is_refused():
    with deploy(tiny_checkpoint("llama"), tp=2, all_reduce="auto") as deployment:
        assert ids(over_http(deployment, greedy_requests("llama"))) == [tokens for _, tokens in golden("llama")]
    with pytest.raises(DeploymentError, match="--all-reduce symmetric cannot run: the ranks have no GPUs"):
        deploy(tiny_checkpoint("llama"), tp=2, all_reduce="symmetric")
