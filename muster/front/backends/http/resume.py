"""Going on with a stream on another replica, from the token ids of its prompt and of what the client has had."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

import msgspec

from muster.configs.workload import EngineName
from muster.front.http.exchange import Json

Tokenize = Callable[[Json], Awaitable[Json]]  # the engine's /tokenize; its answer is empty if it has none

_EVENT = re.compile(rb"^data: ?(\{.*\})\r?\n\r?\n", re.MULTILINE)
# Any other field may have state in the engine, as a grammar, a penalty, a stop string or a tool parser has.
_STATELESS = frozenset(
    {"model", "prompt", "messages", "text", "input_ids", "sampling_params", "stream", "stream_options", "user"}
    | {"max_tokens", "max_completion_tokens", "max_new_tokens", "temperature", "top_p", "top_k", "min_p", "priority"}
    | {"ignore_eos", "stop_token_ids", "logit_bias", "skip_special_tokens", "return_token_ids", "chat_template_kwargs"}
    | {"cache_salt"}
)
_MOST_BYTES = 4 << 20  # of a request, which is read while other streams wait
_ONE_IS_NEUTRAL = ("n", "best_of", "repetition_penalty")
_SEEDS = ("seed", "sampling_seed")
_ZERO_COUNTS = (*_SEEDS, "logprobs", "prompt_logprobs")
_OF_A_COMPLETION = _STATELESS - {"messages", "chat_template_kwargs", "max_completion_tokens"}
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_WITH_IDS = {_COMPLETIONS: ("sglang", "vllm"), _CHAT: ("vllm",)}
_DEFAULT_LIMITS = {_COMPLETIONS: 16, "/generate": 128}


class Diverged(Exception):
    """The engine has not taken up the ids that it was given."""


class Resumable(ABC):
    def __init__(self, body: Json) -> None:
        self.body = body
        self.is_changed = False  # whether `body` is no longer the client's

    def follow(self, events: bytes) -> bytes:
        """Takes whole events from the engine, and gives them as the client is to see them."""
        return _EVENT.sub(self._follow_one, events)

    def _follow_one(self, found: re.Match[bytes]) -> bytes:
        try:
            event = msgspec.json.decode(found[1])
            if "error" in event or not self._take(event):
                return found[0]
        except (ValueError, LookupError, TypeError, AttributeError):
            self._lose()
            return found[0]
        return b"data: %b\n\n" % msgspec.json.encode(event) if event else b""

    @abstractmethod
    def _take(self, event: Json) -> bool:
        """Whether it has changed the event. One that it has emptied is dropped."""

    @abstractmethod
    def _lose(self) -> None:
        """The stream cannot be followed."""

    @property
    @abstractmethod
    def can_go_on(self) -> bool: ...

    @abstractmethod
    async def rest(self, tokenize: Tokenize) -> tuple[str, Json]:
        """The path and the body of the request for what is left. Raises Diverged."""


class _Choices(Resumable):
    """OpenAI's two routes, with SGLang's and vLLM's `return_token_ids`.

    A chat goes on as a completion, since vLLM takes a chat's prompt as ids only under a flag.
    """

    def __init__(self, body: Json, default_limit: int | None) -> None:
        super().__init__(body | {"return_token_ids": True})
        self.is_changed = not body.get("return_token_ids")
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        self._limit = default_limit if limit is None else limit
        self._head: Json | None = None
        self._prompt: list[int] | None = None
        self._output: list[int] = []
        self._shown = 0  # of the output; the text of later ids is still held back, as half a character is
        self._resumed_at: int | None = None
        self._awaits_echo = self._is_lost = self._as_completion = False

    def _take(self, event: Json) -> bool:
        resumed, changed = self._resumed_at is not None, False
        self._head = self._head or {name: event[name] for name in ("id", "object", "created") if name in event}
        for choice in event["choices"]:
            if self._as_completion:
                choice["delta"] = {"content": choice.pop("text")}
            delta = choice.get("delta") or {}
            text, ids = choice.get("text") or delta.get("content"), choice.get("token_ids")
            self._take_prompt(choice.get("prompt_token_ids") or event.get("prompt_token_ids"))
            self._is_lost |= bool(text and not ids) or any(delta[name] for name in delta.keys() - {"role", "content"})
            self._output += ids or ()
            if text or not self.is_changed:
                self._shown = len(self._output)
            for part in (event, choice):
                changed |= (resumed or self.is_changed) and part.pop("prompt_token_ids", None) is not None
            changed |= self.is_changed and choice.pop("token_ids", None) is not None
            if resumed and delta.pop("role", None) and not (text or ids or choice.get("finish_reason")):
                event.clear()
                return True
        if self._resumed_at is not None:
            event.update(self._head)
            _recount(event.get("usage"), self._resumed_at)
        return changed or resumed

    def _take_prompt(self, ids: list[int] | None) -> None:
        if self._awaits_echo and ids != [*(self._prompt or ()), *self._output]:
            raise Diverged
        self._prompt, self._awaits_echo = self._prompt or ids, False

    def _lose(self) -> None:
        self._is_lost = True

    @property
    def can_go_on(self) -> bool:
        return self._prompt is not None and not self._is_lost and (self._limit is None or self._shown < self._limit)

    async def rest(self, tokenize: Tokenize) -> tuple[str, Json]:
        del self._output[self._shown :]
        self._resumed_at, self._awaits_echo = self._shown, True
        ids = [*(self._prompt or ()), *self._output]
        is_chat = "messages" in self.body
        if is_chat and not self._output:  # the engine may yet find reasoning in it
            return _CHAT, self.body
        self._as_completion = is_chat
        body = {name: value for name, value in self.body.items() if name in _OF_A_COMPLETION}
        if self._limit is not None:
            return _COMPLETIONS, body | {"prompt": ids, "max_tokens": self._limit - self._shown}
        # A chat may fill the context, where a completion without a limit ends after 16 tokens.
        context = (await tokenize({"model": body.get("model"), "prompt": "a"})).get("max_model_len")
        if not isinstance(context, int):
            raise Diverged
        return _COMPLETIONS, body | {"prompt": ids, "max_tokens": context - len(ids)}


class _Generate(Resumable):
    """SGLang's /generate, whose events have all that has been generated so far, or with a flag only what is new."""

    def __init__(self, body: Json, default_limit: int) -> None:
        super().__init__(body)
        self._sampling = body.get("sampling_params") or {}
        self._limit = self._sampling.get("max_new_tokens", default_limit)
        self._id, self._prompt_tokens = "", 0
        self._text, self._output = "", list[int]()
        self._before: tuple[str, list[int]] | None = None  # the text and the ids when it was last resumed
        self._is_cumulative: bool | None = None  # the first event does not tell
        self._unread, self._is_lost = b"", False

    def follow(self, events: bytes) -> bytes:
        """Only the last event counts where each repeats all the others, and reading each would take ever longer."""
        if self._is_cumulative and self._before is None:
            self._unread = events
            return events
        return super().follow(events)

    def _take(self, event: Json) -> bool:
        meta, text, ids = event["meta_info"], event.get("text") or "", event["output_ids"]
        if self._is_cumulative is None and self._output:
            self._is_cumulative = len(ids) == meta["completion_tokens"]
        if self._is_cumulative:
            text_before, ids_before = self._before or ("", [])
            self._text, self._output = text_before + text, ids_before + ids
        else:
            self._text, self._output = self._text + text, self._output + ids
        if self._before is None:
            self._id, self._prompt_tokens = meta.get("id"), meta["prompt_tokens"]
            return False
        if self._is_cumulative:
            event.update({"output_ids": self._output} | ({"text": self._text} if "text" in event else {}))
        meta["id"] = self._id
        _recount(meta, len(self._before[1]))
        return True

    def _lose(self) -> None:
        self._is_lost = True

    @property
    def can_go_on(self) -> bool:
        unread, self._unread = self._unread, b""
        super().follow(unread)
        room = self._limit is None or len(self._output) < self._limit
        return self._is_cumulative is not None and not self._is_lost and room

    async def rest(self, tokenize: Tokenize) -> tuple[str, Json]:
        prompt = self.body.get("input_ids") or (await tokenize({"prompt": self.body.get("text")})).get("tokens")
        if prompt is None or len(prompt) != self._prompt_tokens:
            raise Diverged
        self._before = self._text, self._output
        limit = {"max_new_tokens": None if self._limit is None else self._limit - len(self._output)}
        body = {name: value for name, value in self.body.items() if name != "text"}
        return "/generate", body | {"input_ids": prompt + self._output, "sampling_params": self._sampling | limit}


def resumable(engine: EngineName, path: str, raw: bytes) -> Resumable | None:
    """Of an unknown server only what the client asks is asked: some refuse a field that they do not know."""
    if path not in (*_WITH_IDS, "/generate") or len(raw) > _MOST_BYTES or b'"stream"' not in raw:
        return None
    try:
        body = msgspec.json.decode(raw, type=Json)
    except (ValueError, RecursionError):
        return None
    prompt = body.get("prompt") or body.get("text") or body.get("input_ids") or ""
    sampling = body.get("sampling_params") or {}
    is_batch = isinstance(prompt, list) and not isinstance(prompt[0], int)
    if body.get("stream") is not True or is_batch or not isinstance(sampling, dict) or _has_state(body | sampling):
        return None
    if path == "/generate":
        return _Generate(body, _DEFAULT_LIMITS[path]) if engine != "vllm" else None
    if engine in _WITH_IDS[path] or body.get("return_token_ids"):
        return _Choices(body, _DEFAULT_LIMITS.get(path))
    return None


def _has_state(fields: Json) -> bool:
    def is_neutral(name: str, value: object) -> bool:
        if name in _ONE_IS_NEUTRAL:
            return value in (None, 1)
        return value is None or value is False if name in _ZERO_COUNTS else not value

    limits = (value for name, value in fields.items() if name.startswith("max_"))
    harmless = {*_STATELESS, *(_SEEDS if fields.get("temperature") == 0 else ())}
    return not all(isinstance(limit, int | None) for limit in limits) or not all(
        name in harmless or is_neutral(name, value) for name, value in fields.items()
    )


def _recount(usage: Json | None, resumed_at: int) -> None:
    """The engine takes the tokens from before for a part of the prompt."""
    if usage:
        usage["prompt_tokens"] -= resumed_at
        usage["completion_tokens"] = (usage.get("completion_tokens") or 0) + resumed_at
