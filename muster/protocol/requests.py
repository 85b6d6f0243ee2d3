"""Requests and their tokens, as they cross between a front and a lead rank. Loads without torch."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from muster.protocol.wire import Endpoint

NOT_FINITE = "the model's logits are not finite: its weights hold NaN, or its numbers have overflowed"

# The distribution that log-probabilities are under. "sampler" is the model's after biases, grammar, penalties and
# temperature. "nucleus" is that one within top-k, top-p and min-p, and so the one that the token is drawn from.
Distribution = Literal["model", "sampler", "nucleus"]


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Image(msgspec.Struct, frozen=True, array_like=True):
    """What a run of a prompt's tokens stands for."""

    start: int  # the position of the first
    tokens: int
    digest: bytes  # of its size and pixels
    height: int
    pixels: bytes  # RGB, row by row

    @property
    def end(self) -> int:
        return self.start + self.tokens


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A token depends on the logits, these settings and its position alone, so a resumed request goes on unchanged."""

    max_tokens: int  # counts resumed tokens too
    seed: int = 0  # 0 <= seed < 2**63; the front draws one when the client gives none
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    stop_ids: tuple[int, ...] = ()  # the end-of-sequence ids are among these, unless the client ignores them
    presence_penalty: float = 0.0  # over generated tokens
    frequency_penalty: float = 0.0  # over generated tokens
    repetition_penalty: float = 1.0  # over the prompt too
    logprobs: int | None = None  # report each token's log-probability, and this many best alternatives
    logprobs_of: Distribution = "model"
    prompt_logprobs: int | None = None  # the same for the prompt's tokens, always under the model's
    scored_from: int = 1  # the first of those
    grammar: str | None = None  # in llguidance's JSON form; the lead must have had the `Vocabulary`
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_p: float = 0.0
    min_tokens: int = 0  # before which `stop_ids` are not sampled
    key: str = ""  # the name of the caller's. Keys share a replica by their weights.
    weight: float = 1.0
    priority: int = 0  # the lower goes first among its key's
    cache_salt: bytes = b""  # only requests with the same share pages
    images: tuple[Image, ...] = ()  # in the prompt, in order. They go no further than the lead's scheduler.


class Token(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    request: int
    id: int
    finish: Literal["stop", "length"] | None = None  # set on a request's last token; "stop" means id is in stop_ids
    logprob: float | None = None  # under the distribution that `Sampling.logprobs_of` names
    alternatives: tuple[tuple[int, float], ...] = ()
    # With the first token, float32 for each scored token of the prompt: its log-probability, its rank from 1, the ids
    # of its alternatives, and their log-probabilities.
    scores: bytes = b""
    failure: str | None = None  # this token is none: the request ends here, for this reason
    nucleus: bytes = b""  # int32: the ids that it was drawn among, if its log-probability is within those


# Front to lead.


class Submit(Message, frozen=True):
    """To a lead. `generated` holds the tokens that an earlier start already produced; they are not sent again."""

    request: int
    prompt: list[int]
    sampling: Sampling
    generated: list[int] = []
    peers: tuple[Endpoint, ...] = ()  # the host tiers of other nodes that may have some of it
    hands_over: bool = False  # it is returned after one token, once its blocks are in the host tier


class Abort(Message, frozen=True):
    """To a lead. An unknown or finished request is ignored."""

    request: int


class Vocabulary(Message, frozen=True):
    """To a lead, ahead of the first request with a grammar: what each token adds to a reply."""

    tokens: list[bytes]
    hidden: list[int]  # are left out of a reply, so no grammar allows them
    ends: list[int]  # end a reply


# From a rank.


class Ready(Message, frozen=True):
    kv_tokens: int  # usable in its attention group, and equal on all ranks of a replica
    weight_bytes: int  # as loaded
    kv_bytes: int  # as allocated
    attention_backend: str
    graph_batch_sizes: tuple[int, ...]  # empty where decode is eager
    transports: tuple[str, ...] = ()  # to its peers, such as P2P, NET/IB/GDRDMA, NET/Socket or gloo
    warnings: tuple[str, ...] = ()  # for the user to see at the start
    mapped: bool = False  # its weights were resident, and it read no checkpoint


class Tokens(Message, frozen=True):
    """From a lead: what one step produced."""

    tokens: list[Token]
    weights: int = 0  # their version


class Admitted(Message, frozen=True):
    """From a lead: this request begins to be computed, or does so again."""

    request: int
    cached: int  # of its tokens, those that are found in any tier of the prefix cache
    from_host: int = 0  # of those
    from_remote: int = 0
    computed: int = 0  # the others
    was_preempted: bool = False


class Refused(Message, frozen=True):
    """From a lead: this request cannot run, and the others are not disturbed."""

    request: int
    reason: str


def stray_place(ids: Sequence[object], vocab: int) -> int | None:
    """Of the first that is no token's id. A long prompt passes in one call, since other requests wait meanwhile."""
    try:
        msgspec.convert(list(ids), list[Annotated[int, msgspec.Meta(ge=0, lt=vocab)]])
    except msgspec.ValidationError:
        return next(place for place, each in enumerate(ids) if type(each) is not int or not 0 <= each < vocab)
    return None
