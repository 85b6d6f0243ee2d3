"""The requests to send: random prompts of the right length, in a form that a few small probes show to be accepted."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from muster.bench.serve.client import Client
from muster.bench.serve.stream import Reply, RequestFailed
from muster.errors import ConfigError, DeploymentError, MusterError

# Common enough to be one token each in most vocabularies, so that prompts come out equally long.
WORDS = """
    the of and to in is that for it as was with be by on not he this are or his from at which but have an had they you
    were their one all we can her has there been if more when will would who so no time people year way day man thing
    world life hand part child eye place work week case point number group problem fact water room area money story
    book word side kind head house service friend power hour game line end member law car city name team idea body
    back face level office door health person art war history party result change reason research air force good new
    first last long great little own other old right big high small large next early young few public same able make
    know take see come think look want give use find tell ask feel try leave call keep let begin help talk turn start
    show hear play run move live hold bring write sit stand pay meet set learn lead watch follow stop read spend grow
    open walk win offer love buy wait serve send build stay fall cut reach light night home school state family field
""".split()  # noqa: SIM905
_IDS = range(10, 200)  # in any vocabulary: an id past its end can crash a server
_PROBE_TOKENS = 2
_REFUSALS = (200, 400, 422, 500)  # 200: the stream showed it
# The first form of each that the server accepts is used.
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "stream_options": ({"include_usage": True, "continuous_usage_stats": True}, {"include_usage": True}),
    "ignore_eos": (True,),
    "temperature": (0,),
}

Text = str | list[int]


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Of a conversation, in tokens. Most have one turn."""

    prompt_tokens: int  # that each turn adds
    new_tokens: int
    shared_tokens: int = 0  # before its first prompt
    prefixes: int = 1  # that the conversations share among them
    turns: int = 1
    as_ids: bool = False  # also for a server that takes text
    if_too_long: str = ""  # the advice to add when the server refuses that size

    @property
    def longest_prompt(self) -> int:
        return self.shared_tokens + self.turns * (self.prompt_tokens + self.new_tokens) - self.new_tokens


@dataclass(frozen=True, kw_only=True)
class Form:
    model: str
    chat: bool
    as_ids: bool = False
    limit_field: str = "max_tokens"
    options: dict[str, Any] = field(default_factory=dict)
    length: int = 1  # of a prompt, in words or ids
    words_a_token: float = 1
    new_tokens: int = _PROBE_TOKENS

    def draw(self, dice: random.Random, length: int) -> Text:
        """Random from its first token on, so that no two share a cached prefix."""
        return dice.choices(_IDS, k=length) if self.as_ids else " " + " ".join(dice.choices(WORDS, k=length))

    def body(self, messages: Sequence[Text]) -> bytes:
        """The user's and the model's, by turns."""
        content: dict[str, object]
        if self.chat:
            roles = itertools.cycle(("user", "assistant"))
            content = {"messages": [{"role": next(roles), "content": text} for text in messages]}
        else:
            content = {"prompt": self.joined(messages)}
        return msgspec.json.encode(
            {"model": self.model, **content, self.limit_field: self.new_tokens, "stream": True, **self.options}
        )

    def joined(self, texts: Sequence[Any]) -> Text:
        return list(itertools.chain(*texts)) if self.as_ids else "".join(texts)

    @property
    def refused(self) -> list[str]:
        return [name for name in _OPTIONS if name not in self.options]


@dataclass
class Conversation:
    prompts: list[Text]  # that are still to be sent, the next one first
    messages: list[Text] = field(default_factory=list)  # of the turns that were answered


def conversations(form: Form, shape: Shape, requests: int, dice: random.Random) -> list[Conversation]:
    drawn = [form.draw(dice, form.length) for _ in range(requests)]
    made = [Conversation(drawn[start : start + shape.turns]) for start in range(0, requests, shape.turns)]
    if shape.shared_tokens:
        length = max(1, round(shape.shared_tokens * form.words_a_token))
        prefixes = [form.draw(dice, length) for _ in range(min(shape.prefixes, len(made)))]
        for conversation, prefix in zip(made, itertools.cycle(prefixes)):
            conversation.prompts[0] = form.joined([prefix, conversation.prompts[0]])
        dice.shuffle(made)
    return made


async def agree_on_form(client: Client, model: str | None, shape: Shape, seed: int) -> Form:
    """Ends with one request of the full size, which warms the server up and shows that the size is allowed."""
    dice, url = random.Random(f"{seed} probes"), client.target.base_url + client.target.route

    async def send(form: Form) -> Reply:
        return await client.stream(form.body([form.draw(dice, form.length)]), form.new_tokens)

    async def first_accepted(*forms: Form) -> Form | RequestFailed:
        refusals = []
        for form in forms:
            try:
                await send(form)
            except RequestFailed as failure:
                if failure.status not in _REFUSALS:
                    raise
                refusals.append(failure)
            else:
                return form
        return refusals[0]

    plain = Form(model=model or await _only_model(client), chat=client.target.chat, as_ids=shape.as_ids)
    other = replace(plain, limit_field="max_completion_tokens") if plain.chat else replace(plain, as_ids=True)
    try:
        form = await first_accepted(plain, other)
        if isinstance(form, RequestFailed):
            raise form
        for name, values in _OPTIONS.items():
            richer = await first_accepted(*(replace(form, options=form.options | {name: value}) for value in values))
            form = richer if isinstance(richer, Form) else form
        length, words_a_token = shape.prompt_tokens, 1.0
        if not form.as_ids:
            # Two lengths tell what a word costs, and what a template adds.
            more = min(256, max(8, length // 8))
            short, long = [(await send(replace(form, length=words))).prompt_tokens for words in (1, 1 + more)]
            if short and long and long > short:
                words_a_token = more / (long - short)
                length = max(1, 1 + round((length - short) * words_a_token))
        form = replace(form, length=length, words_a_token=words_a_token, new_tokens=shape.new_tokens)
    except RequestFailed as failure:
        hint = "" if failure.status not in (404, 405) or plain.chat else " (for a server with only chat, add --chat)"
        raise _fatal(url, failure, hint) from None
    try:
        await send(replace(form, length=length + round((shape.longest_prompt - shape.prompt_tokens) * words_a_token)))
    except RequestFailed as failure:
        raise _fatal(url, failure, shape.if_too_long if failure.status in (400, 413, 422) else "") from None
    return form


async def _only_model(client: Client) -> str:
    url = f"{client.target.base_url}/models"
    try:
        names = await client.models()
    except RequestFailed as failure:
        hint = " (check the URL, or name the model with --model)" if failure.status in (200, 404, 405) else ""
        raise _fatal(url, failure, hint) from None
    if len(names) != 1:
        listed = ", ".join(name[:100] for name in names[:10]) + (", ..." if names[10:] else "")
        raise ConfigError(f"{url} lists {len(names)} models{': ' if names else ''}{listed}; name one with --model")
    return names[0]


def _fatal(url: str, failure: RequestFailed, hint: str) -> MusterError:
    if failure.status in (401, 403):
        hint = " (give the key with --api-key or OPENAI_API_KEY)"
    ours = failure.status is not None and 300 <= failure.status < 500 and failure.status not in (408, 429)
    return (ConfigError if ours else DeploymentError)(f"{url}: {failure}{hint}")
