"""The tensors of one update from a trainer, as a source for the loader."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from muster.configs.checkpoint_files import (
    EMBEDDING,
    HEAD,
    PACKED,
    TORCH_NAMES,
    dtypes_for,
    folds_into,
    is_needless,
    is_quantized,
    scale_suffix,
    stored_name,
)
from muster.configs.geometry import Geometry
from muster.configs.tensor_names import Publisher, thirds_of
from muster.errors import DeploymentError, ModelError, MusterError
from muster.protocol.directives import SentTensor
from muster.workers.weights.loader import Loader, Read
from muster.workers.weights.memory import check_host_memory
from muster.workers.weights.thirds import JoinsThirds

_STORED_AS = {name: dtype for dtype, name in TORCH_NAMES.items()}


class Sent(JoinsThirds):
    """A source of the parts that a rank needs of some tensors. They wait on the host until all ranks have theirs."""

    waits = False

    def __init__(self, tensors: Sequence[SentTensor], geometry: Geometry, loader: Loader) -> None:
        self._geometry, self._stored = geometry, partial(stored_name, geometry)
        self.token_modules, self.scale_suffix = loader.token_modules, scale_suffix(geometry)
        self._check_numbers = loader.check_numbers
        publisher = Publisher(geometry)
        self._pieces: dict[str, list[str]] = {}  # the published names in each tensor as it is sent
        self._tensors: dict[str, SentTensor] = {}  # by those
        for tensor in tensors:
            self._pieces[tensor.name], shape = publisher.pieces(tensor.name, tensor.shape)
            self._tensors |= {name: SentTensor(name, tensor.dtype, shape) for name in self._pieces[tensor.name]}
        self._dtypes = {name: _STORED_AS[tensor.dtype] for name, tensor in self._tensors.items()}
        sent = {name.removesuffix(PACKED) for name in self._tensors}
        self._names = [name for name in loader.names if self._stored(name) in sent or thirds_of(name, self._has)]
        self._reads: dict[str, list[Read]] = defaultdict(list)
        self._parts: dict[Read, Tensor] = {}
        self._error: MusterError | None = None
        try:
            for read in loader.checked_reads(self, self._names):
                for own in map(Read._make, self._stored_reads(*read)):
                    self._reads[self._stored(own.name)].append(own)
        except ModelError as error:
            self._error = error

    def keep(self, name: str, tensor: Tensor) -> None:
        if self._error is not None:
            return
        try:
            for piece, values in zip(self._pieces[name], tensor.view(len(self._pieces[name]), -1), strict=True):
                for read in self._reads.get(piece, ()):
                    rows = values.view(read.shape[0], -1)[read.rows.start : read.rows.stop]
                    self._check_numbers(name, part := rows[:, read.columns.start : read.columns.stop])
                    check_host_memory(part.nbytes)
                    self._parts[read] = part.to("cpu", copy=True)
        except ModelError as error:
            self._error = error
        except OSError as error:
            self._error = DeploymentError(f"there is no memory for {name} ({error}); send fewer tensors at once")

    def names(self) -> list[str]:
        """Those for the loader. Raises MusterError if they do not suit it, or could not be kept."""
        if self._error is not None:
            raise self._error
        return self._names

    def unread(self) -> tuple[str, ...]:
        """A tied matrix is sent under both of its names."""
        pair = {self._stored(f"{module}.weight") for module in (EMBEDDING, HEAD)}
        is_tied = len(set(self.token_modules)) == 1 and not pair.isdisjoint(self._reads)

        def has_a_use(name: str) -> bool:
            return name in self._reads or (is_tied and name in pair) or is_needless(self._geometry, name)

        return tuple(name for name, pieces in self._pieces.items() if not any(map(has_a_use, pieces)))

    def is_quantized(self, name: str) -> bool:
        return is_quantized(self._geometry, self._stored(name), self._dtypes.get)

    def _has(self, name: str) -> bool:
        return name in self._tensors

    def _check_stored(self, name: str, shape: tuple[int, ...]) -> None:
        if (tensor := self._tensors.get(self._stored(name))) is None:
            raise ModelError(f"{name} must be sent in the same update as the tensor that it scales")
        if self._dtypes[tensor.name] not in (dtypes := dtypes_for(self._geometry, name)):
            taken = ", ".join(TORCH_NAMES[each] for each in dtypes)
            raise ModelError(f"{name} is sent as {tensor.dtype}; muster takes it as {taken}")
        if not folds_into(tensor.shape, shape):
            raise ModelError(f"{name} is sent with shape {list(tensor.shape)}, but the model has {list(shape)}")

    def _read_stored(self, name: str, shape: tuple[int, ...], rows: range, columns: range) -> Tensor:
        return self._parts[Read(name, shape, rows, columns)]

    def finish(self) -> list[str]:
        return []
