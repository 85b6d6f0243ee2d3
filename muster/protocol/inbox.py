"""Where fronts reach a lead rank: it keeps track of whose each request is, and runs a suspect alone. Needs no torch."""

from collections import defaultdict, deque
from collections.abc import Iterator

from muster.protocol.requests import Abort, Admitted, Message, Refused, Submit, Token, Tokens, Vocabulary
from muster.protocol.wire import Listener

# One token proves too little: prefill gives it, and a request that crashes in decode would get it after each restart.
TOKENS_TO_CLEAR = 8
_TOKENS_A_TURN, _TOKENS_A_MESSAGE = 1 << 18, 256  # read between two steps, and the least that a message counts as


class RunIsolated(Message, frozen=True):
    """A request that is suspected of crashing replicas. It runs alone until it has TOKENS_TO_CLEAR more tokens."""

    submit: Submit


class Alone(Message, frozen=True):
    """This request now runs alone."""

    request: int


class Returned(Message, frozen=True):
    """These requests made room for a suspect or a directive, or are handed over. They are to be sent again."""

    requests: list[int]


ToLead = Submit | Abort | RunIsolated | Vocabulary
FromLead = Tokens | Admitted | Refused | Alone | Returned


class Inbox:
    """Fronts draw their requests' ids at random, so no two share one."""

    def __init__(self, host: str, silence_s: float) -> None:
        self._listener: Listener[ToLead] = Listener(host, ToLead, silence_s=silence_s)
        self.endpoint, self.socket = self._listener.endpoint, self._listener.socket
        self._fronts: dict[int, bytes] = {}  # of the requests that the scheduler has
        self._held: deque[tuple[bytes, Submit | RunIsolated]] = deque()
        self._orders: list[Submit | Abort | Vocabulary] = []  # for the scheduler
        self._isolated: int | None = None
        self._tokens_to_clear = 0
        self.weights = 0  # the version that its replica holds
        self.is_open = True  # otherwise requests wait here

    def receive(self) -> list[Submit | Abort | Vocabulary]:
        for front, message in self._arrivals():
            if isinstance(message, Vocabulary):
                self._orders.append(message)
            elif not isinstance(message, Abort):
                self._held.append((front, message))
            elif message.request in self._fronts:
                self._abort(message.request)
            else:
                self._held = deque(held for held in self._held if _submit_of(held[1]).request != message.request)
        while self._held and self._isolated is None and self.is_open:
            front, message = self._held.popleft()
            submit = _submit_of(message)
            if isinstance(message, RunIsolated):
                self._return_all()
                self._isolated, self._tokens_to_clear = submit.request, TOKENS_TO_CLEAR
                self._listener.send(front, Alone(submit.request))
            self._fronts[submit.request] = front
            self._orders.append(submit)
        orders, self._orders = self._orders, []
        return orders

    def send(self, message: Tokens | Admitted | Refused) -> None:
        if not isinstance(message, Tokens):
            if (front := self._fronts.get(message.request)) is not None:
                if isinstance(message, Refused):
                    self._forget(message.request)
                self._tell(front, message)
            return
        by_front: dict[bytes, list[Token]] = defaultdict(list)
        for token in message.tokens:
            if (front := self._fronts.get(token.request)) is not None:
                by_front[front].append(token)
                if token.finish:
                    self._forget(token.request)
        if self._isolated is not None:
            self._tokens_to_clear -= sum(token.request == self._isolated for token in message.tokens)
            if self._tokens_to_clear <= 0:
                self._isolated = None
        for front, tokens in by_front.items():
            self._tell(front, Tokens(tokens, self.weights))

    def hand_over(self, request: int) -> None:
        """One that the scheduler no longer has."""
        if (front := self._fronts.get(request)) is not None:
            self._forget(request)
            self._tell(front, Returned([request]))

    def hold(self) -> None:
        """Has the fronts take back what runs, and keeps what they send until it is opened."""
        self.is_open = False
        self._return_all()

    def close(self) -> None:
        self._listener.close()

    def _arrivals(self) -> Iterator[tuple[bytes, ToLead]]:
        """The rest of a flood waits for the next call, so that running requests get their steps meanwhile."""
        tokens = 0
        while tokens < _TOKENS_A_TURN and (arrived := self._listener.receive(most=1)):
            ((front, message),) = arrived
            tokens += max(_TOKENS_A_MESSAGE, len(message.prompt) if isinstance(message, Submit) else 0)
            yield front, message

    def _tell(self, front: bytes, message: FromLead) -> None:
        if not self._listener.send(front, message):  # it is gone, and nobody wants its requests any more
            for request in [request for request, owner in self._fronts.items() if owner == front]:
                self._abort(request)

    def _return_all(self) -> None:
        by_front: dict[bytes, list[int]] = defaultdict(list)
        for request, front in list(self._fronts.items()):
            by_front[front].append(request)
            self._abort(request)
        for front, requests in by_front.items():
            self._tell(front, Returned(requests))

    def _abort(self, request: int) -> None:
        self._forget(request)
        self._orders.append(Abort(request))

    def _forget(self, request: int) -> None:
        del self._fronts[request]
        if request == self._isolated:
            self._isolated = None


def _submit_of(message: Submit | RunIsolated) -> Submit:
    return message.submit if isinstance(message, RunIsolated) else message
