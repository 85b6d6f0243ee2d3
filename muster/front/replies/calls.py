"""A tool call."""

import json
from typing import Any, NamedTuple, Self

Schemas = dict[str, dict[str, Any]]  # the tools on offer: a name, and the JSON schema of its parameters


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object

    @classmethod
    def of(cls, name: Any, arguments: Any) -> Self:
        """Raises ValueError for what a client could not be sent."""
        if not isinstance(name, str) or len(name.split()) != 1 or not isinstance(arguments, dict):
            raise ValueError("a call is a name and an object of arguments")
        call = cls(name.strip(), json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        "".join(call).encode()  # fails on a lone surrogate
        return call

    @property
    def values(self) -> dict[str, Any]:
        return json.loads(self.arguments)
