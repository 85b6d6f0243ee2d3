"""A trainer's end of a weight update, which forms its group as the trainers that are written for SGLang do."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from muster.workers.distributed.collectives import _without_dns

_PATIENCE = timedelta(seconds=120)


class Trainer:
    """`post(path, **body)` reaches the deployment, which has `ranks`."""

    def __init__(self, post, ranks, backend="gloo", name="trainer"):
        self._post, self._name = post, name
        with _without_dns():
            store = dist.TCPStore("127.0.0.1", 0, 1 + ranks, True, _PATIENCE, wait_for_workers=False)
        place = {"master_address": "127.0.0.1", "master_port": store.port, "rank_offset": 1, "world_size": 1 + ranks}
        with ThreadPoolExecutor(1) as pool:
            joined = pool.submit(post, "/init_weights_update_group", group_name=name, backend=backend, **place)
            self._group, _ = distributed_c10d._new_process_group_helper(
                1 + ranks, 0, [], dist.Backend(backend), dist.PrefixStore(name, store), name, timeout=_PATIENCE
            )
            distributed_c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(1 + ranks)}
            assert joined.result().json()["success"]

    def send(self, tensors, *, dies_after=None, **more):
        described = {
            "names": list(tensors),
            "dtypes": [str(tensor.dtype) for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(
                self._post, "/update_weights_from_distributed", group_name=self._name, **described, **more
            )
            for tensor in list(tensors.values())[:dies_after]:
                self._group.broadcast(
                    tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, 0
                ).wait()  # gloo has no FP8
            if dies_after is not None:
                self.close()
            return reply.result()

    def close(self):
        if (group := self.__dict__.pop("_group", None)) is not None:
            world = distributed_c10d._world
            for known in (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config, world.pg_to_tag):
                del known[group]
            world.tags_to_pg.clear()
            distributed_c10d._unregister_process_group(self._name)
