"""Carries out a controller's directives on one rank, while no step is in flight."""

from msgspec.structs import replace

from muster.errors import ConfigError, MusterError
from muster.protocol.directives import (
    CheckFolder,
    Directive,
    DirectiveAck,
    Held,
    JoinTrainer,
    LeaveTrainer,
    ReceiveTensors,
)
from muster.protocol.heartbeat import Heart
from muster.protocol.rank import WorkerSpec
from muster.protocol.vitals import Vitals
from muster.workers.weights.resident import Resident, Update
from muster.workers.weights.sent import Sent
from muster.workers.weights.trainer import Trainers

_TRAINER_S = 60


class DirectiveHandler:
    def __init__(self, spec: WorkerSpec, resident: Resident, vitals: Vitals, heart: Heart) -> None:
        self._geometry, self._resident, self._vitals, self._heart = spec.geometry, resident, vitals, heart
        place, health = spec.plan.ranks[spec.rank], spec.health
        timeout_s = min(_TRAINER_S, health.step_timeout, health.load_timeout / 2)
        in_replica = spec.plan.mesh.rank(0, place.pp_rank, place.tp_rank)
        self._trainers = Trainers(resident.device, in_replica, timeout_s, vitals)
        self._staged: tuple[str, Update] | None = None  # with the id of its maintenance
        self.news = heart.directed  # a descriptor that is readable when `due` may have changed
        heart.report_ack(DirectiveAck(Held(version=resident.version), files=resident.unnamed_files))

    @property
    def weights_version(self) -> int:
        return self._resident.version

    def due(self) -> Directive | None:
        """On a lead."""
        directive = self._heart.directive
        return directive if directive.is_due(self._heart.acked.held) else None

    def obey(self, directive: Directive) -> None:
        """Raises if it cannot be carried out, as the rank is then of no use, unless it is only to be prepared."""
        staged, self._staged, resident = self._staged, None, self._resident
        try:
            resident.change(directive.weights, staged[1] if staged and staged[0] == directive.id else None)
            resident.enter(directive.mode)
            acked = self._prepare(directive)
        except MusterError as error:
            if not directive.is_prepare:
                raise
            acked = DirectiveAck(refusal=str(error), bad_input=isinstance(error, ConfigError))
        self._vitals.enter("sleeping" if directive.mode.is_asleep else "serving")
        held = directive.goal._replace(version=resident.version)
        self._heart.report_ack(replace(acked, held=held, files=resident.unnamed_files))

    def _prepare(self, directive: Directive) -> DirectiveAck:
        match weight_op := directive.weight_op:
            case CheckFolder():
                return DirectiveAck(checked=self._resident.check_folder(weight_op.folder))
            case JoinTrainer():
                self._trainers.join(weight_op)
            case LeaveTrainer():
                self._trainers.leave(weight_op.group)
            case ReceiveTensors():
                sent = Sent(weight_op.tensors, self._geometry, self._resident.loader)
                self._trainers.receive(weight_op, sent.keep)
                self._staged = directive.id, Update(sent, sent.names())
                return DirectiveAck(unread=sent.unread())
        return DirectiveAck()
