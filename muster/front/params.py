"""What a caller may ask of a generation, and its translation for the engine."""

import hashlib
import reprlib
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from muster.errors import RequestError
from muster.front.constraints.constraint import Constraint
from muster.protocol.requests import Distribution, Image, Sampling, stray_place

CALL_PATH = "/muster/call"
DEPLOYMENT_QUERY = "deployment"  # picks one of those that share a port
MAX_CHOICES = 1024  # prompts times n
MAX_STOPS = 64
MAX_STOP_CHARS = 256
MAX_BIASES = 1024
MAX_KEPT_LOGPROBS = 4_000_000  # of tokens and their alternatives, in an answer that is kept until it ends
_GREEDY_BELOW = 1e-5  # dividing logits by less could overflow them
_NUMBER_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 10),
}
_INTEGER_RANGES = {
    "max_tokens": (0, None),
    "min_tokens": (0, 2**31),
    "n": (1, 128),
    "top_k": (-1, None),
    "logprobs": (0, 20),
    "prompt_logprobs": (0, 20),
    "priority": (-(2**63), 2**63 - 1),
}


class Params(msgspec.Struct, frozen=True, kw_only=True):
    max_tokens: int | None = None  # None: as many as fit
    n: int = 1  # choices for each prompt
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are no limit
    seed: int | None = None  # any integer
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None  # report each token's log-probability, and this many best alternatives
    logprobs_of: Distribution = "model"
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    scored_after: int = 0  # the place of the token in the prompt that those follow
    min_p: float = 0.0
    min_tokens: int = 0
    logit_bias: Mapping[int, float] = {}
    constraint: Constraint | None = None
    priority: int = 0  # the lower goes first
    cache_salt: str = ""
    include_stop_str_in_output: bool = False
    add_special_tokens: bool = True  # to a text prompt; one from a chat template has them already
    skip_special_tokens: bool = True
    shown_markers: tuple[str, ...] = ()  # special tokens that are part of these are never skipped

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    @property
    def logprobs_a_token(self) -> int:
        return 0 if self.logprobs is None else 1 + self.logprobs

    @property
    def sure_tokens(self) -> int:
        """That it will generate whatever the model says."""
        return self.n * (self.max_tokens or 1 if self.ignore_eos and not (self.stops or self.stop_token_ids) else 1)

    def check(self, vocab: int | None) -> None:
        for name, (low, high) in _NUMBER_RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not low <= value <= high:  # NaN fails the comparison too
                raise RequestError(f"{name} must be a number from {low} to {high}, not {value!r}", param=name)
        for name, (least, most) in _INTEGER_RANGES.items():
            value = getattr(self, name)
            if value is None and name in ("max_tokens", "logprobs", "prompt_logprobs"):
                continue
            if type(value) is not int or value < least or (most is not None and value > most):
                span = f"of at least {least}" if most is None else f"from {least} to {most}"
                raise RequestError(f"{name} must be an integer {span}, not {value!r}", param=name)
        if self.seed is not None and not isinstance(self.seed, int):
            raise RequestError(f"seed must be an integer, not {self.seed!r}", param="seed")
        too_many = not isinstance(self.stop, str) and len(self.stop) > MAX_STOPS
        if too_many or any(not isinstance(stop, str) or len(stop) > MAX_STOP_CHARS for stop in self.stops):
            raise RequestError(
                f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_CHARS} characters", param="stop"
            )
        if len(self.stop_token_ids) > MAX_STOPS:
            raise RequestError(f"stop_token_ids takes up to {MAX_STOPS} ids", param="stop_token_ids")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is over max_tokens, which is {self.max_tokens}", param="min_tokens")
        if len(self.logit_bias) > MAX_BIASES or not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise RequestError(f"logit_bias takes up to {MAX_BIASES} biases from -100 to 100", param="logit_bias")
        if self.constraint and self.ignore_eos:
            message = f"ignore_eos cannot go with {self.constraint.param}: a reply must end when it is complete"
            raise RequestError(message, param="ignore_eos")
        if vocab is not None:
            check_ids(self.stop_token_ids, vocab, "stop_token_ids")
            check_ids(list(self.logit_bias), vocab, "logit_bias")

    def sampling(
        self,
        choice: int,
        room: int,
        eos_ids: Collection[int],
        vocab: int,
        grammar: str | None,
        images: tuple[Image, ...] = (),
    ) -> Sampling:
        """`room` is what the prompt leaves. Asked for no token, the engine samples one all the same."""
        greedy = self.temperature < _GREEDY_BELOW or self.top_p < _GREEDY_BELOW
        return Sampling(
            max_tokens=room if self.max_tokens is None else max(1, self.max_tokens),
            seed=_engine_seed(self.seed, choice),
            temperature=0.0 if greedy else float(self.temperature),
            top_p=1.0 if greedy else float(self.top_p),
            top_k=self.top_k if 0 < self.top_k < vocab and not greedy else 0,
            stop_ids=tuple(sorted({*self.stop_token_ids, *(() if self.ignore_eos else eos_ids)})),
            presence_penalty=float(self.presence_penalty),
            frequency_penalty=float(self.frequency_penalty),
            repetition_penalty=float(self.repetition_penalty),
            logprobs=None if self.logprobs is None else min(self.logprobs, vocab),
            logprobs_of=self.logprobs_of,
            prompt_logprobs=None if self.prompt_logprobs is None else min(self.prompt_logprobs, vocab),
            scored_from=self.scored_after + 1,
            grammar=grammar,
            logit_bias=tuple((token, float(bias)) for token, bias in self.logit_bias.items() if bias),
            min_p=0.0 if greedy else float(self.min_p),
            min_tokens=self.min_tokens,
            priority=self.priority,
            cache_salt=hashlib.blake2b(self.cache_salt.encode(), digest_size=16).digest() if self.cache_salt else b"",
            images=images,
        )


class Call(msgspec.Struct, frozen=True):
    """What the Python API sends to CALL_PATH."""

    prompts: list[Any]
    params: Params
    stream: bool


def check_choices(count: int, param: str) -> None:
    if count < 1:
        raise RequestError("a request needs at least one prompt", param=param)
    if count > MAX_CHOICES:
        raise RequestError(f"a request may ask for {MAX_CHOICES} choices (prompts times n), not {count}", param=param)


def check_kept(logprobs: int) -> None:
    if logprobs > MAX_KEPT_LOGPROBS:
        message = (
            f"an answer may hold {MAX_KEPT_LOGPROBS} log-probabilities, alternatives included; ask for fewer, or "
            "stream them from /v1/chat/completions or /v1/completions"
        )
        raise RequestError(message, param="logprobs", code="answer_too_large")


def check_ids(ids: Sequence[int], vocab: int, param: str) -> None:
    if (place := stray_place(ids, vocab)) is not None:
        wrong = ids[place]
        shown = "an object" if isinstance(wrong, dict) else reprlib.repr(wrong)
        raise RequestError(f"{param} holds {shown}, but this model's token ids are 0 to {vocab - 1}", param=param)


def _engine_seed(seed: int | None, choice: int) -> int:
    """Hashed, not counted up: the second choice of seed 1 must not be the first choice of seed 2."""
    if seed is None:
        return secrets.randbits(63)
    if choice == 0 and 0 <= seed < 2**63:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed:x} {choice}".encode(), digest_size=8).digest()) >> 1
