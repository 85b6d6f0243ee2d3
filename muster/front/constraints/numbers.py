"""Large numbers in a JSON schema. llguidance rounds each to a double, and builds its ranges from 64-bit integers."""

import math
from typing import Any

_EXACT, _WIDEST = 2**53, 2**63
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}


def with_exact_numbers(schema: Any) -> Any:
    """Allows no more than `schema` does, however it is rounded. Raises ValueError where that cannot be had."""
    if isinstance(schema, list):
        return list(map(with_exact_numbers, schema))
    return {key: _exact(key, value) for key, value in schema.items()} if isinstance(schema, dict) else schema


def _exact(keyword: str, value: Any) -> Any:
    if keyword in ("const", "enum"):
        _refuse_large(keyword, value)
        return value
    if keyword in _BY_NAME and isinstance(value, dict):
        return {name: with_exact_numbers(schema) for name, schema in value.items()}
    if keyword in _INWARDS and isinstance(value, int | float) and abs(value) >= _EXACT:
        inwards = _INWARDS[keyword]
        if value * inwards >= 10**18:
            raise ValueError(f"{keyword} {value} cannot be enforced: it leaves only numbers beyond 10^18")
        return int(math.nextafter(max(-_WIDEST, min(value, _WIDEST)), inwards * math.inf))
    return with_exact_numbers(value)


def _refuse_large(keyword: str, value: Any) -> None:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            _refuse_large(keyword, part)
    elif isinstance(value, int | float) and abs(value) > _EXACT:
        raise ValueError(f"{value} in {keyword} is beyond 2^53, so it would be rounded; make it a string")
