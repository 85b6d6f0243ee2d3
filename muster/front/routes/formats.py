"""The ways in which requests ask for a format: OpenAI's, SGLang's and vLLM's."""

from typing import Annotated, Any, Literal

import msgspec

from muster.errors import RequestError
from muster.front.constraints.constraint import Format

Schema = dict[str, Any] | str
Choices = Annotated[list[str], msgspec.Meta(min_length=1)]

_ANY_OBJECT = {"type": "object"}


class NamedSchema(msgspec.Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is enforced either way


class ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = "a response_format has a json_schema if, and only if, that is its type"
            raise RequestError(message, param="response_format")
        return self.json_schema.schema if self.json_schema else _ANY_OBJECT if self.type == "json_object" else None


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class FormatFields(msgspec.Struct, kw_only=True):
    response_format: ResponseFormat | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def format(self) -> Format | None:
        nested = self.structured_outputs or StructuredOutputs()
        spellings = [
            Format("json", self.response_format and self.response_format.schema(), "response_format"),
            Format("json", self.json_schema, "json_schema"),
            Format("regex", self.regex, "regex"),
            Format("grammar", self.ebnf, "ebnf"),
            Format("json", nested.json, "structured_outputs"),
            Format("json", _ANY_OBJECT if nested.json_object else None, "structured_outputs"),
            Format("regex", nested.regex, "structured_outputs"),
            Format("choice", nested.choice, "structured_outputs"),
            Format("grammar", nested.grammar, "structured_outputs"),
            Format("json", self.guided_json, "guided_json"),
            Format("regex", self.guided_regex, "guided_regex"),
            Format("choice", self.guided_choice, "guided_choice"),
            Format("grammar", self.guided_grammar, "guided_grammar"),
        ]
        asked = [one for one in spellings if one.value is not None]
        if len(asked) > 1:
            message = f"a request may ask for one format, and this has {asked[0].param} and {asked[1].param}"
            raise RequestError(message, param=asked[1].param)
        return asked[0] if asked else None
