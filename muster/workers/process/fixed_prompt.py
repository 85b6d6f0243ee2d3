"""A lead asks its own replica for the log-probabilities of one prompt, now and then. The controller compares them.

The prompt's own tokens are scored and nothing is sampled, so rounding moves the answer only a little.
"""

import itertools
import secrets
import threading
import time
from array import array

from muster.protocol.inbox import FromLead
from muster.protocol.rank import WorkerSpec
from muster.protocol.requests import Abort, Admitted, Sampling, Submit, Tokens
from muster.protocol.vitals import Answer, Vitals
from muster.protocol.wire import Connection, Endpoint

_TOKENS = 32  # under a page, so none comes from the prefix cache
_COMMON_IDS = 20_000  # a vocabulary's last entries may never have been trained
_TRIES = 2


def ask_now_and_then(spec: WorkerSpec, inbox: Endpoint, vitals: Vitals) -> None:
    threading.Thread(target=_keep_asking, args=[spec, inbox, vitals], name="fixed prompt", daemon=True).start()


def _keep_asking(spec: WorkerSpec, inbox: Endpoint, vitals: Vitals) -> None:
    prompt = [(300 + 37 * place**2) % min(spec.geometry.vocab, _COMMON_IDS) for place in range(_TOKENS)]
    lead: Connection[FromLead] | None = None
    for number in itertools.count(1):
        time.sleep(spec.health.self_check_interval)
        if vitals.phase != "serving":
            continue
        lead = lead or Connection(inbox, b"fixed prompt", FromLead)
        replies = [reply for _ in range(_TRIES) if (reply := _ask(lead, prompt, spec.health.step_timeout))]
        if len(replies) == _TRIES and len({reply.weights for reply in replies}) == 1:
            tries = tuple(tuple(array("f", reply.tokens[0].scores)[::2]) for reply in replies)  # without their ranks
            vitals.answer = Answer(number, replies[0].weights, tries)


def _ask(lead: Connection[FromLead], prompt: list[int], timeout_s: float) -> Tokens | None:
    """None if it is refused, fails, is handed back or waits too long."""
    request, deadline = secrets.randbits(62), time.monotonic() + timeout_s
    lead.receive()  # what is left of an earlier one
    lead.send(Submit(request, prompt, Sampling(max_tokens=1, prompt_logprobs=0)))
    while (left_s := deadline - time.monotonic()) > 0:
        for message in lead.receive(left_s):
            if isinstance(message, Tokens) and message.tokens[0].request == request:
                return message if message.tokens[0].scores and not message.tokens[0].failure else None
            if not isinstance(message, Admitted | Tokens):
                return None
    lead.send(Abort(request))
    return None
