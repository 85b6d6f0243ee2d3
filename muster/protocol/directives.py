"""What a controller tells a serving replica about its memory and its weights. Loads without torch."""

from typing import Annotated, Literal, NamedTuple

import msgspec

from muster.protocol.requests import Message

Place = Literal["device", "host", "none"]
Dtype = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "int64", "int32", "int8"
]
FIRST_LABEL = "default"  # as in SGLang


class Mode(msgspec.Struct, frozen=True):
    weights: Place = "device"
    cache: bool = True  # whether it has memory
    paused: bool = False  # the fronts hold new requests

    @property
    def is_asleep(self) -> bool:
        return self.weights != "device" or not self.cache


class WeightSet(msgspec.Struct, frozen=True):
    version: int = 0  # counts the updates in place; 0 is the model's own
    folder: str | None = None  # of the latest, unless that came from a trainer
    label: str = FIRST_LABEL  # the latest `weight_version` that an update came with
    files: dict[str, str] = {}  # the fingerprint of each file, as the first rank to read it found it
    epoch: str = ""  # the id of the latest update or flush. Nothing that was cached before it is used.

    @property
    def is_only_in_memory(self) -> bool:
        return self.version > 0 and self.folder is None


class SentTensor(msgspec.Struct, frozen=True, array_like=True):
    name: str
    dtype: Dtype
    shape: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]


class CheckFolder(Message, frozen=True):
    folder: str
    label: str | None = None


class JoinTrainer(Message, frozen=True):
    group: str
    host: str
    port: int
    first_rank: int  # in the group, of the first of those that are told
    size: int
    backend: Literal["nccl", "gloo"] | None


class ReceiveTensors(Message, frozen=True):
    group: str
    tensors: tuple[SentTensor, ...]  # in the order of their broadcasts
    label: str | None = None


class LeaveTrainer(Message, frozen=True):
    group: str


# None of these changes a weight. The directive after one that has worked on every rank does.
WeightOp = CheckFolder | JoinTrainer | ReceiveTensors | LeaveTrainer


class Held(NamedTuple):
    """Where a rank stands."""

    directive: str = ""  # an id
    is_prepare: bool = False
    mode: Mode = Mode()
    version: int = 0  # of the weights that it holds


class Directive(Message, frozen=True):
    """Says all, so a rank that has missed some needs only the latest. Each one empties the device's cache."""

    id: str = ""  # of its maintenance
    mode: Mode = Mode()
    weights: WeightSet = WeightSet()
    is_prepare: bool = False  # a rank may refuse it, and nothing is served until the next
    weight_op: WeightOp | None = None  # to prepare

    @property
    def goal(self) -> Held:
        return Held(self.id, self.is_prepare, self.mode, self.weights.version)

    def is_due(self, held: Held) -> bool:
        """Versions of weights only rise. So one with a lower version has come late, and would undo an update."""
        return self.goal != held and self.weights.version >= held.version


class DirectiveAck(msgspec.Struct, frozen=True):
    held: Held = Held()
    refusal: str | None = None
    bad_input: bool = False
    unread: tuple[str, ...] = ()  # tensors that were sent, and that this rank has no use for
    files: dict[str, str] = {}  # as in `WeightSet`: those that it has read, and that its own did not name
    checked: dict[str, str] = {}  # likewise, of the folder that it was to check
