"""From OpenAI's messages and tools to a prompt."""

import json
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from muster.errors import RequestError
from muster.front.images.request_images import RequestImages
from muster.front.replies.calls import Call
from muster.front.replies.reader import THINK_TAGS, ReplyReader, open_reasoning
from muster.front.text import typescript
from muster.front.text.chat_template import ChatTemplate
from muster.front.text.history import Message, plain_messages
from muster.front.text.language import Text
from muster.front.text.roles import Plain, ready_for_a_reply
from muster.front.text.thinking import with_thinking

_RESERVED = ("messages", "tools", "add_generation_prompt")


class Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=r"^[\w.:-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct):
    type: Literal["function"]
    function: Function


@dataclass(frozen=True)
class Conversation:
    text: Text
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()  # in OpenAI's shape
    unlisted: Collection[str] = ()  # the tools that a message describes when they are needed, or none does
    variables: dict[str, Any] = field(default_factory=dict)  # more of them for the template
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @cached_property
    def request_images(self) -> RequestImages | str:
        """The images that `render` has met, or why there can be none."""
        return viewing if isinstance(viewing := self.text.viewing, str) else RequestImages(viewing)

    @property
    def markers(self) -> tuple[str, ...]:
        """What `reader` has to see in the reply, even if it is spelled with special tokens."""
        return (*(THINK_TAGS if self.text.reasons else ()), *(self.text.tool_form.markers if self.tools else ()))

    def reader(self, prompt: str) -> ReplyReader:
        """For replies to what `render` returned. It may render again, and so take as long."""
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in self.tools}
        return ReplyReader(self.text.tool_form, schemas, reasons=self.text.reasons, begun=self._begun(prompt))

    def reasoning(self, prompt: str) -> Literal["none", "allowed", "begun"]:
        """How a reply to what `render` returned may begin. It may render again."""
        if not self.text.reasons:
            return "none"
        if open_reasoning(self._begun(prompt)):
            return "begun"
        return "none" if self.continue_final_message or prompt.rstrip().endswith(THINK_TAGS[1]) else "allowed"

    def render(self) -> str:
        """The prompt, with its special tokens written out."""
        if self.tools and self.text.why_no_tools:
            raise RequestError(self.text.why_no_tools, param="tools", code="unsupported_parameter")
        return self._render(self._plain())

    def _begun(self, prompt: str) -> str:
        """The start of the reply, where the template or a continued message has written one."""
        reasoning = open_reasoning(prompt) if self.text.reasons else ""
        if reasoning and (reasoning.rstrip() == THINK_TAGS[0] or open_reasoning(self._final_turn())):
            return reasoning
        return (self._plain()[-1]["content"] or "") if self.continue_final_message else ""

    def _final_turn(self) -> str:
        """The prompt after the last finished message. A tag before that is someone's text, and opens nothing."""
        messages, mark = self._plain(), uuid.uuid4().hex
        finished = messages[:-1] if self.continue_final_message else messages
        for message in finished:
            message["content"] = message["content"] and message["content"] + mark
        return self._render(messages).rpartition(mark)[2]

    @property
    def _listed_tools(self) -> list[dict[str, Any]]:
        return [tool for tool in self.tools if tool["function"]["name"] not in self.unlisted]

    @property
    def _opens_reply(self) -> bool:
        return self.add_generation_prompt and not self.continue_final_message

    @property
    def _template(self) -> ChatTemplate:
        template = self.text.tool_template if self.tools else self.text.template
        if template is None:
            lacks = "has no chat template (see --chat-template)" if self.text.tokenizer else self.text.why_no_tokenizer
            raise RequestError(f"this model {lacks}, so it cannot chat; use /v1/completions", param="messages")
        return template

    def _plain(self) -> list[Plain]:
        messages = plain_messages(self.messages, self._template, self.text.tool_form, self.request_images)
        if not messages:
            raise RequestError("messages is empty", param="messages")
        if self.tools and "tools" not in self._template.variables:
            self._describe_tools(messages)
        return ready_for_a_reply(messages, self._template) if self._opens_reply else messages

    def _render(self, messages: list[Plain]) -> str:
        if reserved := [name for name in _RESERVED if name in self.variables]:
            raise RequestError(f"chat_template_kwargs may not set {reserved[0]}", param="chat_template_kwargs")
        end = uuid.uuid4().hex if self.continue_final_message else ""
        if end:
            messages[-1]["content"] = (messages[-1]["content"] or "") + end
        variables = with_thinking(self.variables, self.reasoning_effort, self._template, self.text.reasons) | {
            "messages": messages,
            "tools": self._listed_tools or None,
            "add_generation_prompt": self._opens_reply,
        }
        if variables["tools"] and typescript.VARIABLE in self._template.variables:
            variables |= typescript.tool_variables(self._listed_tools)
        try:
            prompt = self._template.render(variables)
        except Exception as error:  # a template is a program, and may fail in any way on messages it does not expect
            raise RequestError(f"the chat template refused these messages: {error}", param="messages") from error
        if end and end not in prompt:
            raise RequestError("the chat template leaves the final message out", param="continue_final_message")
        return prompt.partition(end)[0] if end else prompt

    def _describe_tools(self, messages: list[Plain]) -> None:
        """For a template that would leave the tools out, the system message names them and the form of a call."""
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self._listed_tools)
        example = self.text.tool_form.write([Call.of("tool_name", {"parameter_name": "value"})])
        description = f"## Tools\nYou can call these tools:\n{listing}\n\nTo call one, reply in this form:\n{example}"
        if messages[0]["role"] == "system":
            messages[0]["content"] += f"\n\n{description}"
        else:
            messages.insert(0, {"role": "system", "content": description})
