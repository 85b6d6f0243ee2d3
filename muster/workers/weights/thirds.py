"""A tower's projection of queries, keys and values, which transformers stores as three tensors."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from muster.configs.geometry import Geometry
from muster.configs.tensor_names import thirds_of


class JoinsThirds(ABC):
    """A source's `check` and `read`, from those of the tensors as they are stored."""

    _geometry: Geometry

    @abstractmethod
    def _has(self, name: str) -> bool: ...

    @abstractmethod
    def _check_stored(self, name: str, shape: tuple[int, ...]) -> object: ...

    @abstractmethod
    def _read_stored(self, name: str, shape: tuple[int, ...], rows: range, columns: range) -> Tensor: ...

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        for stored, own_shape, *_ in self._stored_reads(name, shape, range(0), range(0)):
            self._check_stored(stored, own_shape)

    def read(self, name: str, shape: tuple[int, ...], rows: range, columns: range) -> Tensor:
        """transformers has the channels that rope pairs half a head apart; they were neighbours."""
        *turned, last = (self._read_stored(*each) for each in self._stored_reads(name, shape, rows, columns))
        if not turned:
            return last
        assert self._geometry.vision is not None
        halves = (self._geometry.vision.heads, 2, -1)
        paired = (each.unflatten(0, halves).transpose(1, 2).flatten(0, 2) for each in turned)
        return torch.cat([*paired, last])[rows.start : rows.stop]

    def _stored_reads(
        self, name: str, shape: tuple[int, ...], rows: range, columns: range
    ) -> list[tuple[str, tuple[int, ...], range, range]]:
        third = shape[0] // 3, *shape[1:]
        thirds = [(each, third, range(third[0]), columns) for each in thirds_of(name, self._has)]
        return thirds or [(name, shape, rows, columns)]
