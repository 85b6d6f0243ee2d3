"""Prompts in, text out, with no HTTP: what the routes and the Python API share. Runs on the front's event loop."""

import asyncio
import io
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import aclosing
from itertools import groupby, islice
from typing import Literal, NamedTuple, Self

import msgspec

from muster.configs.geometry import Geometry
from muster.errors import RequestError
from muster.front.constraints.compiler import Compiler
from muster.front.engine import Engine, TokenStream
from muster.front.http.turns import Turn, aside
from muster.front.keys.call import calling_key
from muster.front.params import Params, check_choices, check_ids, check_kept
from muster.front.scores import not_finite, scored_tokens
from muster.front.text.language import Text
from muster.front.text.markers import Markers
from muster.front.text.tokenizer import Detokenizer, Tokenizer
from muster.protocol.directives import FIRST_LABEL
from muster.protocol.requests import NOT_FINITE, Image, Token, Vocabulary

Prompt = str | Sequence[int]

MAX_CHARS = 1 << 22  # of a text that is only counted, which a client may do in order to cut it
_INLINE_SIZE = 2048  # characters or ids that are ready sooner than a thread would be
_DELTA_TOKENS = 64  # at most, so that catching up with a backlog can be done in turns
_LOGPROB_BYTES = 32  # about what one takes in an answer


class Delta(msgspec.Struct, kw_only=True, gc=False):
    """What one choice has added. Its text may lag its tokens, while a character or a stop string is undecided."""

    index: int  # of the choice: those of the first prompt come first
    text: str
    tokens: list[Token]  # with their log-probabilities, if asked for
    offsets: list[int]  # for each token, the characters of this choice that precede it
    finish: Literal["stop", "length"] | None = None
    matched: str | int | None = None  # the stop string or token id that ended it
    behind: bool = False  # more tokens are waiting already
    ranks: list[int] | None = None  # set if these are scored tokens of the prompt, which come first and have no text

    @property
    def token_ids(self) -> list[int]:
        return [] if self.ranks else [token.id for token in self.tokens]


class _Choice:
    """Makes deltas of one token stream."""

    def __init__(self, index: int, stream: TokenStream, detokenizer: Detokenizer, params: Params) -> None:
        self.stream = stream
        self._index = index
        self._detokenizer = detokenizer
        self._stops = Markers(params.stops) if params.stops else None
        self._include_stop = params.include_stop_str_in_output
        self._held = ""  # may be the start of a stop string
        self._chars = 0
        self.token_count = 0
        self.logprobs_a_token = params.logprobs_a_token
        self.finished = False
        self.params = params
        self.scores = b""

    def advance(self, arrived: list[Token], start: int) -> Delta:
        """Takes the next few of what the stream has yielded."""
        delta = Delta(index=self._index, text="", tokens=[], offsets=[])
        if not self.token_count and arrived:
            self.scores = arrived[0].scores
            if self.params.max_tokens == 0:
                arrived = []
        for token in arrived[start : start + _DELTA_TOKENS]:
            delta.tokens.append(token)
            delta.offsets.append(self._chars)
            piece = self._detokenizer.add(token.id) if token.finish != "stop" or self._include_stop else ""
            if token.finish:
                if token.failure == NOT_FINITE:
                    raise not_finite()
                if token.failure:
                    raise RequestError(token.failure, code="invalid_grammar")
                piece += self._detokenizer.flush()
                delta.finish, delta.matched = token.finish, token.id if token.finish == "stop" else None
            self._chars += len(piece)
            delta.text += self._release(self._stops, piece, delta) if self._stops else piece
            if delta.finish:
                break
        if not arrived:
            delta.finish, rest = "length", self._detokenizer.flush()
            delta.text = self._release(self._stops, rest, delta) if self._stops else rest
        self.token_count += len(delta.tokens)
        if delta.finish:
            self.finished, self.stream.wanted = True, self.token_count
            self.stream.close(finished=True)  # before the last delta goes out, to free the pages at once
        else:
            delta.behind = start + _DELTA_TOKENS < len(arrived)
        return delta

    def _release(self, stops: Markers, piece: str, delta: Delta) -> str:
        """The text that is now known to precede any stop string. Ends `delta` if one is complete."""
        text = self._held + piece
        if found := stops.first(text):
            at, stop = found
            delta.finish, delta.matched = "stop", stop
            return text[: at + len(stop)] if self._include_stop else text[:at]
        settled = len(text) if delta.finish else stops.undecided(text)
        self._held = text[settled:]
        return text[:settled]


class Generation:
    """The running choices of one call. Use it in a `with` block, which frees whatever has not finished."""

    def __init__(self, prompts: list[list[int]], prompt_of: list[int], choices: list[_Choice]) -> None:
        self.prompts = prompts  # as token ids
        self.prompt_of = prompt_of  # for each choice, the index of its prompt
        self._choices = choices

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def cached_tokens(self) -> int:
        """What the choices of one prompt take from each other does not count."""
        by_prompt = groupby(range(len(self._choices)), self.prompt_of.__getitem__)
        return sum(min(map(self.cached_for, choices)) for _, choices in by_prompt)

    def stream_of(self, choice: int) -> TokenStream:
        return self._choices[choice].stream

    def cached_for(self, choice: int) -> int:
        return self._choices[choice].stream.cached

    @property
    def completion_tokens(self) -> int:
        return sum(choice.token_count for choice in self._choices)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for choice in self._choices:
            choice.stream.close()

    def __aiter__(self) -> AsyncGenerator[Delta]:
        """The deltas of all choices as they come. If one choice fails, all end with its RequestError."""
        deltas = self._alone() if len(self._choices) == 1 else self._interleaved()
        scored = {index for index, choice in enumerate(self._choices) if choice.params.prompt_logprobs is not None}
        return self._with_prompts(deltas, scored) if scored else deltas

    async def kept(self) -> AsyncGenerator[Delta]:
        """The same, for a caller that keeps them all, and so up to a limit."""
        logprobs = 0
        async with aclosing(aiter(self)) as deltas:
            async for delta in deltas:
                logprobs += len(delta.tokens) * self._choices[delta.index].logprobs_a_token
                logprobs += sum(len(token.nucleus) for token in delta.tokens) // _LOGPROB_BYTES
                check_kept(logprobs)
                yield delta

    async def collect(self, record: Callable[[Delta], None]) -> list[Delta]:
        """Waits for the end, and gives each choice's text as one delta. `record` gets the tokens as they come."""
        texts, last = [io.StringIO(newline="") for _ in self._choices], {}
        async with aclosing(self.kept()) as deltas:
            async for delta in deltas:
                record(delta)
                texts[delta.index].write(delta.text)
                last[delta.index] = delta
        return [
            msgspec.structs.replace(last[index], text=text.getvalue(), tokens=[], offsets=[])
            for index, text in enumerate(texts)
        ]

    async def _with_prompts(self, deltas: AsyncGenerator[Delta], due: set[int]) -> AsyncGenerator[Delta]:
        async with aclosing(deltas):
            async for delta in deltas:
                if (index := delta.index) in due:
                    due.remove(index)
                    choice = self._choices[index]
                    ids = self.prompts[self.prompt_of[index]][choice.params.scored_after :]
                    scored = scored_tokens(ids, choice.scores)
                    while some := list(islice(scored, _DELTA_TOKENS)):
                        tokens, ranks = map(list, zip(*some, strict=True))
                        yield Delta(index=index, text="", tokens=tokens, offsets=[], behind=True, ranks=ranks)
                        await asyncio.sleep(0)
                yield delta

    async def _alone(self) -> AsyncGenerator[Delta]:
        """Most streams have one choice, and are spared a task and a queue."""
        (choice,) = self._choices
        with self:
            async for arrived in choice.stream:
                start = 0
                while (delta := choice.advance(arrived, start)).behind:
                    yield delta
                    start += _DELTA_TOKENS
                    await asyncio.sleep(0)
                yield delta
                if choice.finished:
                    return
        raise _given_up()

    async def _interleaved(self) -> AsyncGenerator[Delta]:
        """Each choice's task only passes tokens on. The work on them is done here, where it can be done in turns."""
        # Bounded, so that behind a slow reader the tokens gather in the streams, and go out in larger deltas.
        ready: asyncio.Queue[tuple[_Choice, list[Token] | Exception]] = asyncio.Queue(len(self._choices))

        async def forward(choice: _Choice) -> None:
            try:
                async for arrived in choice.stream:
                    await ready.put((choice, arrived))
                raise _given_up()  # ignored, unless it is unfinished by then
            except Exception as error:
                await ready.put((choice, error))

        tasks = [asyncio.create_task(forward(choice)) for choice in self._choices]
        running, turn = len(tasks), Turn()
        try:
            while running:
                rests = ready.empty()
                choice, arrived = await ready.get()
                if rests:
                    turn.begin()
                if choice.finished:
                    continue
                if isinstance(arrived, Exception):
                    raise arrived
                for start in range(0, len(arrived) or 1, _DELTA_TOKENS):
                    yield choice.advance(arrived, start)
                    if turn.is_over:
                        await turn.next()
                    if choice.finished:
                        running -= 1
                        break
        finally:
            self.close()
            for task in tasks:
                task.cancel()


class Generator:
    def __init__(
        self, engine: Engine, text: Text, geometry: Geometry, weight_version: Callable[[], str] = lambda: FIRST_LABEL
    ) -> None:
        self.engine = engine
        self.weight_version = weight_version
        self.text = text
        self.vocab = geometry.vocab
        eos_ids = (*geometry.eos_ids, text.tokenizer.eos_id if text.tokenizer else None)
        self._eos_ids = {index for index in eos_ids if index is not None and 0 <= index < geometry.vocab}
        self._hidden: dict[tuple[str, ...], frozenset[int]] = {}
        self._compiler = Compiler()
        self._spelling: asyncio.Future[list[bytes]] | None = None
        self.vocabulary: Vocabulary | None = None  # from the first request with a grammar on

    async def start(
        self,
        prompts: Sequence[Prompt],
        params: Params | Sequence[Params],
        *,
        param: str = "prompt",
        kept: bool = False,
        images: tuple[Image, ...] = (),
    ) -> Generation:
        """Queues `n` choices for each prompt, or raises RequestError and queues none.

        `params` is for all prompts, or one for each. `param` is what errors call the prompts. An answer that will be
        `kept` is refused now, if it is sure to grow too large. `images` are in every prompt.
        """
        check_choices(len(prompts), param)
        if isinstance(prompts, str) or not all(isinstance(prompt, Sequence) for prompt in prompts):
            raise RequestError("prompts must be a list, and each a text or a list of token ids", param=param)
        each = [params] * len(prompts) if isinstance(params, Params) else params
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(each)} sets of parameters", param=param)
        for one in [params] if isinstance(params, Params) else params:
            self._check(one)
        check_choices(sum(one.n for one in each), param)
        check_kept(sum(one.sure_tokens * one.logprobs_a_token for one in each) if kept else 0)
        limit, key = self.engine.max_request_tokens, calling_key().name

        def encode() -> list[list[int]]:
            return [self._encode(prompt, one, limit, param, key) for prompt, one in zip(prompts, each, strict=True)]

        encoded = await aside(encode, unless=sum(map(len, prompts)) <= _INLINE_SIZE)
        scored = ((ids, one) for ids, one in zip(encoded, each, strict=True) if one.prompt_logprobs is not None)
        check_kept(
            sum(one.n * max(0, len(ids) - one.scored_after) * (1 + (one.prompt_logprobs or 0)) for ids, one in scored)
        )
        grammars: list[str | None] = []
        for index, one in enumerate(each):
            grammars.append(grammars[-1] if index and one is each[index - 1] else await self._grammar(one))
        prompt_of = [index for index, one in enumerate(each) for _ in range(one.n)]
        detokenizers = [Detokenizer(self.text.tokenizer, self._hidden_ids(each[index])) for index in prompt_of]
        streams = self.engine.open(
            [
                (ids, one.sampling(choice, limit - len(ids), self._eos_ids, self.vocab, grammar, images))
                for ids, one, grammar in zip(encoded, each, grammars, strict=True)
                for choice in range(one.n)
            ]
        )
        choices = [_Choice(i, stream, detokenizers[i], each[prompt_of[i]]) for i, stream in enumerate(streams)]
        return Generation(encoded, prompt_of, choices)

    @property
    def tokenizer(self) -> Tokenizer:
        if self.text.tokenizer is None:
            raise RequestError(f"this model {self.text.why_no_tokenizer}")
        return self.text.tokenizer

    def count_out(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """The ids of a text that need not fit the context."""
        if len(text) > MAX_CHARS:
            raise RequestError(f"a text to tokenize may have {MAX_CHARS} characters, not {len(text)}", param="prompt")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _check(self, params: Params) -> None:
        params.check(self.vocab)
        if params.stops and self.text.tokenizer is None:
            raise RequestError(f"this model {self.text.why_no_tokenizer}, so use stop_token_ids for stop", param="stop")

    def _hidden_ids(self, params: Params) -> Collection[int]:
        if self.text.tokenizer is None or not params.skip_special_tokens:
            return ()
        shown = self.text.markers if params.constraint else params.shown_markers
        if shown not in self._hidden:
            self._hidden[shown] = self.text.tokenizer.special_ids(but_for=shown)
        return self._hidden[shown]

    async def _grammar(self, params: Params) -> str | None:
        if (constraint := params.constraint) is None:
            return None
        if (tokenizer := self.text.tokenizer) is None or not self._eos_ids:
            lacks = "has no end-of-sequence token" if tokenizer else self.text.why_no_tokenizer
            raise RequestError(f"{constraint.param} cannot be enforced: this model {lacks}", param=constraint.param)
        grammar = await self._compiler.grammar(constraint)
        if self.vocabulary is None:
            self._spelling = self._spelling or asyncio.ensure_future(
                asyncio.to_thread(lambda: [tokenizer.bytes_of(index) for index in range(self.vocab)])
            )
            hidden = [index for index in tokenizer.special_ids(self.text.markers) | self._eos_ids if index < self.vocab]
            self.vocabulary = Vocabulary(await asyncio.shield(self._spelling), hidden, sorted(self._eos_ids))
        return grammar

    def _encode(self, prompt: Prompt, params: Params, limit: int, param: str, key: str) -> list[int]:
        ids = self._tokenize(prompt, params, limit, param, key) if prompt and isinstance(prompt, str) else prompt
        if not ids or isinstance(ids, str):
            raise RequestError(f"{param} is empty", param=param)
        if len(ids) + (params.max_tokens or 1) > limit:
            raise too_long(f"{len(ids)} tokens, and asks for {params.max_tokens or 'at least 1'} more", limit, param)
        check_ids(ids, self.vocab, param)
        return ids if isinstance(ids, list) else list(ids)

    def _tokenize(self, prompt: str, params: Params, limit: int, param: str, key: str) -> list[int]:
        tokenizer = self.text.tokenizer
        if tokenizer is None:
            message = f"this model {self.text.why_no_tokenizer}, so the prompt must be a list of token ids"
            raise RequestError(message, param=param)
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"{param} has a lone surrogate at character {error.start}", param=param) from None
        if tokenizer.surely_exceeds(prompt, limit):
            raise too_long(f"over {limit} tokens", limit, param)
        return tokenizer.encode(prompt, add_special_tokens=params.add_special_tokens, owner=(key, params.cache_salt))


class Served(NamedTuple):
    names: tuple[str, ...]  # the first is its own
    generator: Generator


def _given_up() -> RequestError:
    return RequestError("the request was given up before it finished", status=503)


def too_long(size: str, limit: int, param: str) -> RequestError:
    return RequestError(
        f"this deployment's maximum context length is {limit} tokens, but the prompt has {size}; "
        "shorten the prompt or lower max_tokens",
        param=param,
        code="context_length_exceeded",
    )
