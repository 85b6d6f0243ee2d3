"""Seeded JSON schemas, and a vocabulary of single bytes to write their instances with."""

import random

from muster.front.constraints.build import build
from muster.front.constraints.constraint import Constraint, Format
from muster.protocol.requests import Vocabulary

END = 0
WORDS = ["Köln", "東京", "🎉", "a b", 'say "hi"', "back\\slash", "x/y~z", "name", "10115", "null", "Ünï"]
PATTERNS = [r"^[A-Z]{2}\d{3}$", r"^(ab|cd)+$", r"\d\d", r"^[а-я]{1,4}$", r"^\w+@\w+\.org$", r"^é", r"[/]x$"]
# Without it, a model that writes at random would seldom end anything.
TO_THE_END = ((END, 6.0), *((byte, 3.5) for byte in b'"]}'), (ord(","), 2.0))


def byte_vocabulary(size):
    return Vocabulary([bytes([index]) if index < 255 else b"" for index in range(size)], [END], [END])


def spelled(tokens):
    return bytes(token.id for token in tokens if token.id != END)


def grammar_of(kind, value):
    return build(Constraint(Format(kind, value, "test")))


def random_schema(seed, keys=WORDS):
    """An object with nesting, references, enums, unions, patterns and Unicode."""
    rng, definitions = random.Random(seed), {}

    def scalar():
        low = rng.randint(-50, 50)
        return rng.choice(
            [
                {"type": "string"},
                {"type": "string", "minLength": (least := rng.randint(0, 3)), "maxLength": least + rng.randint(0, 5)},
                {"type": "string", "pattern": rng.choice(PATTERNS)},
                {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(1, 500)},
                {"type": "integer", "multipleOf": rng.randint(2, 7), "minimum": 0, "maximum": 999},
                {"type": "number", "minimum": low / 4, "maximum": low / 4 + 1},
                {"type": rng.sample(["boolean", "null", "integer", "string"], 2)},
                {"enum": rng.sample([*WORDS, 1, 2.5, None, True, [1], {"a": "é"}], 3)},
                {"type": "string", "const": rng.choice(WORDS)},
            ]
        )

    def an_object(depth, keys=WORDS):
        properties = {key: value(depth - 1) for key in rng.sample(keys, rng.randint(1, 3))}
        required = [key for key in properties if rng.random() < 0.7]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    def value(depth):
        match rng.randrange(8) if depth else None:
            case 0:
                return an_object(depth)
            case 1:
                return {"type": "array", "items": value(depth - 1), "minItems": rng.randint(0, 2), "maxItems": 3}
            case 2:
                return {"anyOf": [value(depth - 1), value(depth - 1)]}
            case 3:
                definition = value(depth - 1)
                definitions[name := f"d{len(definitions)}"] = definition
                return {"$ref": f"#/$defs/{name}"}
            case 4:
                return {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}
        return scalar()

    return an_object(4, keys) | {"$defs": definitions}
