"""A request to go on with a conversation. It has the shape of OpenAI's chat, into which other routes translate."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Literal

import msgspec

from muster.errors import RequestError
from muster.front.constraints.constraint import Calls, Constraint, Offer
from muster.front.generation import Generation, Prompt, Served, too_long
from muster.front.http.exchange import Json
from muster.front.http.turns import aside
from muster.front.images.request_images import RequestImages
from muster.front.params import Params
from muster.front.replies.reader import ReplyReader
from muster.front.routes.bodies import (
    ANY_VALUE,
    Neutral,
    check_values,
    count_marks,
    read_fields,
    unsupported,
)
from muster.front.routes.openai import NEUTRAL_OPENAI, OpenAIBody, check_model
from muster.front.text.conversation import Conversation, Tool
from muster.front.text.history import CalledFunction, Message
from muster.protocol.requests import Image

_INLINE_BYTES = 4096  # a smaller conversation is rendered sooner than a thread would start on it
_NEUTRAL: Neutral = {
    **NEUTRAL_OPENAI,
    "echo": (False,),
    "modalities": (["text"],),
    "verbosity": ANY_VALUE,  # no template has a setting for it
    "prediction": ANY_VALUE,  # only makes a reply come sooner
    "functions": ([],),
    "function_call": ("none",),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
}


class NamedChoice(msgspec.Struct):
    type: Literal["function"]
    function: CalledFunction


class Thinking(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["enabled", "disabled"]


class ChatBody(OpenAIBody, kw_only=True):
    messages: list[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking: bool | Thinking | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def check(self) -> None:
        if not 0 <= self.top_logprobs <= 20 or (self.top_logprobs and not self.logprobs):
            raise RequestError("top_logprobs must be from 0 to 20, and needs logprobs: true", param="top_logprobs")
        if self.max_completion_tokens is not None and self.max_completion_tokens < 0:
            raise RequestError("max_completion_tokens must be at least 0", param="max_completion_tokens")
        called = (call.function.arguments for message in self.messages for call in message.tool_calls or ())
        check_values(
            sum(count_marks(text.encode()) for text in called if isinstance(text, str)), "the calls' arguments"
        )

    def template_variables(self) -> dict[str, Any]:
        thinks = self.thinking.type == "enabled" if isinstance(self.thinking, Thinking) else self.thinking
        switches = {"thinking": thinks, "enable_thinking": self.enable_thinking}
        return {name: switch for name, switch in switches.items() if switch is not None} | self.chat_template_kwargs


class Chat:
    """`unlisted` is as for Conversation. With `fit_reply`, a `max_tokens` that does not fit means all that fit."""

    def __init__(self, served: Served, given: Json, *, unlisted: Collection[str] = (), fit_reply: bool = False) -> None:
        self._fit_reply = fit_reply
        self._generator = generator = served.generator
        self.body = body = read_fields(given, ChatBody, _NEUTRAL, generator.text.defaults)
        check_model(body.model, served.names)
        body.check()
        self.conversation = Conversation(
            generator.text,
            body.messages,
            # As sent, since the order of their keys is part of the prompt.
            tools=given["tools"] if body.tools and body.tool_choice != "none" else [],
            unlisted=unlisted,
            variables=body.template_variables(),
            reasoning_effort=body.reasoning_effort,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )

    @asynccontextmanager
    async def start(self, size: int) -> AsyncIterator[tuple[Generation, list[ReplyReader]]]:
        """Its generation, and a reader for each choice. `size` is that of the request's body."""
        body, conversation, small = self.body, self.conversation, size <= _INLINE_BYTES
        if len(body.messages) > (limit := self._generator.engine.max_request_tokens):  # not worth rendering
            raise too_long(f"{len(body.messages)} messages", limit, "messages")
        prompt = await aside(conversation.render, unless=small)
        params = body.params(
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            add_special_tokens=body.add_special_tokens,
            shown_markers=conversation.markers,
            constraint=await aside(partial(self._constraint, prompt), unless=small),
        )
        async with self._with_images(prompt) as (given, images):
            with await self._generation(given, params, images) as generation:
                reader = await aside(partial(conversation.reader, prompt), unless=small)
                yield generation, [reader.copy() for _ in range(body.n)]

    async def ids(self) -> list[int]:
        """Of its prompt, which need not fit the context."""
        async with self._with_images(await aside(self.conversation.render, unless=False)) as (given, _):
            if not isinstance(given, str):
                return list(given)
        return await aside(partial(self._generator.count_out, given, self.body.add_special_tokens), unless=False)

    async def _generation(self, prompt: Prompt, params: Params, images: tuple[Image, ...]) -> Generation:
        start = partial(self._generator.start, [prompt], param="messages", kept=not self.body.stream, images=images)
        try:
            return await start(params)
        except RequestError as error:
            if not self._fit_reply or error.code != "context_length_exceeded":
                raise
        return await start(msgspec.structs.replace(params, max_tokens=None))

    @asynccontextmanager
    async def _with_images(self, prompt: str) -> AsyncIterator[tuple[Prompt, tuple[Image, ...]]]:
        if not isinstance(request_images := self.conversation.request_images, RequestImages) or not request_images:
            yield prompt, ()
            return
        try:
            yield await request_images.encode(prompt, self.body.n, self._generator.count_out)
        finally:
            request_images.release()

    def _constraint(self, prompt: str) -> Constraint | None:
        body, form, wanted, calls = self.body, self._generator.text.tool_form, self.body.format(), None
        named = body.tool_choice.function.name if isinstance(body.tool_choice, NamedChoice) else None
        functions = {tool.function.name: tool.function for tool in body.tools if named in (None, tool.function.name)}
        forced = bool(named) or body.tool_choice == "required"
        if forced and not functions:
            lack = "has no such tool" if named else "is empty"
            raise RequestError(f"tool_choice asks for a call, but tools {lack}", param="tool_choice")
        if self.conversation.tools and (forced or wanted or any(one.strict for one in functions.values())):
            if body.continue_final_message:
                raise unsupported("continue_final_message", "a call cannot be enforced in a message that has begun")
            calls = Calls(
                offers=[Offer(name, one.parameters or {}, bool(one.strict)) for name, one in functions.items()],
                forced=forced,
                several=body.parallel_tool_calls and not named,
                opener=form.opener,
                closer=form.closer,
                syntax=form.syntax,
            )
        return Constraint(wanted, calls, self.conversation.reasoning(prompt)) if wanted or calls else None
