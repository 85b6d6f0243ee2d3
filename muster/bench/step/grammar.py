"""A grammar to time steps with, and a vocabulary for it: the model's own, or a made-up one of the same size."""

import random
import string

from muster.bench.shapes import RECORDS
from muster.configs.source import ModelSource
from muster.downloads import text_folder
from muster.front.constraints.build import build
from muster.front.constraints.constraint import Constraint, Format
from muster.front.text.tokenizer import load_tokenizer
from muster.protocol.requests import Vocabulary


def records_grammar() -> str:
    return build(Constraint(Format("json", RECORDS, "schema")))


def vocabulary_of(source: ModelSource) -> Vocabulary:
    size, folder = source.geometry.vocab, text_folder(source)
    if folder and (tokenizer := load_tokenizer(folder)) and (end := tokenizer.eos_id) is not None:
        return Vocabulary(list(map(tokenizer.bytes_of, range(size))), [*tokenizer.special_ids()], [end])
    rng = random.Random(0)
    words = (
        rng.choice(("", " ")) + "".join(rng.choices(string.ascii_letters, k=rng.randint(2, 9))) for _ in range(size)
    )
    return Vocabulary([bytes([index]) if index < 255 else word.encode() for index, word in enumerate(words)], [0], [0])
