"""Ways to try a grammar, byte by byte."""

import numpy as np

from muster.front.constraints.constraint import Calls
from muster.front.replies.forms import FORMS
from muster.workers.sampling.grammars import Grammars
from tests.support.schemas import END, byte_vocabulary

GRAMMARS = Grammars(samples=True)
GRAMMARS.take(byte_vocabulary(256))


def calls_in(form, offers, *, forced=False, several=True):
    own = FORMS[form]
    return Calls(offers=offers, forced=forced, several=several, opener=own.opener, closer=own.closer, syntax=own.syntax)


def allows(grammar, text):
    matcher = GRAMMARS.build(grammar).start.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def walk(grammar, rng, ends):
    """A text that the grammar allows, or None if it takes too long. It leans to what closes things, such as `ends`."""
    matcher, text = GRAMMARS.build(grammar).start.deep_copy(), bytearray()
    while len(text) < 1500:
        end = list(rng.choice(ends).encode())
        fitting = matcher.validate_tokens([*end, *b"zz"])  # a tag that text can follow is inside a JSON string
        if end and rng.random() < 0.3 and (fitting == len(end) or (fitting > len(end) and ord("<") not in end)):
            chosen = end
        else:
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), "u1"), bitorder="little"))
            chosen = [int(rng.choice(allowed))]
        if chosen == [END]:
            assert matcher.is_accepting(), (text, matcher.get_error())
            return text.decode()
        assert matcher.consume_tokens(chosen), (text, matcher.get_error())
        text += bytes(chosen)
    return None
