"""Carries out a controller's directives on one rank, while no step is in flight."""

from muster.errors import ConfigError, MusterError
from muster.protocol.directives import CheckFolder, Directive, DirectiveAck, JoinTrainer, LeaveTrainer, ReceiveTensors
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
        self._staged: tuple[int, Update] | None = None  # with the number of the directive that may apply it
        self.news = heart.directed  # a descriptor that is readable when `due` may have changed

    def due(self) -> Directive | None:
        """On a lead."""
        directive = self._heart.directive
        return directive if directive.number > self._heart.acked.number else None

    def obey(self, directive: Directive) -> None:
        """Raises for a directive that is no trial and cannot be carried out, as the rank is then of no use."""
        staged, self._staged = self._staged, None
        try:
            self._resident.change(directive.weights, staged[1] if staged and staged[0] == directive.number else None)
            self._resident.enter(directive.mode)
            acked = DirectiveAck(directive.number, unread=self._prepare(directive))
        except MusterError as error:
            if not directive.is_prepare:
                raise
            acked = DirectiveAck(directive.number, str(error), bad_input=isinstance(error, ConfigError))
        self._vitals.enter("sleeping" if directive.mode.is_asleep else "serving")
        self._heart.report_ack(acked)

    def _prepare(self, directive: Directive) -> tuple[str, ...]:
        match weight_op := directive.weight_op:
            case CheckFolder():
                self._resident.check_folder(weight_op.folder)
            case JoinTrainer():
                self._trainers.join(weight_op)
            case LeaveTrainer():
                self._trainers.leave(weight_op.group)
            case ReceiveTensors():
                sent = Sent(weight_op.tensors, self._geometry, self._resident.loader)
                self._trainers.receive(weight_op, sent.keep)
                self._staged = directive.number + 1, Update(sent, sent.names())
                return sent.unread()
        return ()
