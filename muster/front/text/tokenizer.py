"""A checkpoint's tokenizer, read without transformers: its own classes would import torch."""

import codecs
import json
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path
from typing import Any

import tokenizers

from muster.errors import ModelError
from muster.front.text.encoders import Encoder, KimiTiktoken, Tokenizers
from muster.front.text.token_cache import TokenCache

_UNSUPPORTED_FORMS = ("tiktoken.model", "*.tiktoken", "tekken.json", "tokenizer.model*", "vocab.json")
_KIMI_CLASS = "TikTokenTokenizer"
_SLICE_CHARS = 1 << 15
_TOKENS_ADDED_BY_A_CUT = 64  # far more than cutting a text in the middle of a word really adds


class Tokenizer:
    """`config` is tokenizer_config.json. Safe to use from several threads."""

    def __init__(self, encoder: Encoder, config: dict[str, Any]) -> None:
        self._encoder, added = encoder, encoder.added
        self._cache = TokenCache(encoder)
        self.config = config
        self.named_tokens = _named_tokens(config)  # such as {"eos_token": "<|im_end|>"}
        self._special = {index: token.text for index, token in added.items() if token.special}
        self._special |= {index: each.text for index, each in added.items() if each.text in self.named_tokens.values()}
        self._bytes = {index: token.text.encode() for index, token in added.items()}
        self._bos = self.id_of(self.named_tokens.get("bos_token", "")) if config.get("add_bos_token") else None
        self.eos_id = self.id_of(self.named_tokens.get("eos_token", ""))

    def id_of(self, token: str) -> int | None:
        return self._encoder.id_of(token) if token else None

    def encode(self, text: str, *, add_special_tokens: bool = True, owner: Hashable = None) -> list[int]:
        """With an `owner`, what that one has lately sent is not tokenized again."""
        if owner is not None and not add_special_tokens:
            return self._cache.encode(text, owner)
        ids = self._encoder.encode(text, add_special_tokens)
        if add_special_tokens and self._bos is not None and ids[:1] != [self._bos]:
            return [self._bos, *ids]
        return ids

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Spots a text far over `limit` tokens at a cost that grows with the limit, not with the text."""
        if len(text) <= max(_SLICE_CHARS, 6 * limit):
            return False
        count = 0
        for start in range(0, len(text), _SLICE_CHARS):
            count += len(self.encode(text[start : start + _SLICE_CHARS])) - _TOKENS_ADDED_BY_A_CUT
            if count > limit:
                return True
        return False

    def bytes_of(self, index: int) -> bytes:
        """What a token adds to a text, which may be part of a character. Empty for the padding of a vocabulary."""
        if index not in self._bytes:
            self._bytes[index] = self._encoder.spell(index)
        return self._bytes[index]

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.bytes_of, ids)).decode(errors="replace")

    def special_ids(self, but_for: Collection[str] = ()) -> frozenset[int]:
        """The special tokens, less those that are part of a string in `but_for`."""
        return frozenset(i for i, text in self._special.items() if not any(text in marker for marker in but_for))


class Detokenizer:
    """Turns one output into text, a token at a time. The first bytes of a character wait for the rest."""

    def __init__(self, tokenizer: Tokenizer | None, hidden: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._undecided = b""

    def add(self, index: int) -> str:
        if self._tokenizer is None or index in self._hidden:
            return ""
        text, used = codecs.utf_8_decode(spelled := self._undecided + self._tokenizer.bytes_of(index), "replace")
        self._undecided = spelled[used:]
        return text

    def flush(self) -> str:
        rest, self._undecided = self._undecided, b""
        return rest.decode(errors="replace")


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder has no tokenizer. Code in the folder is never run."""
    file, ranks = folder / "tokenizer.json", folder / "tiktoken.model"
    is_kimi = ranks.exists() and read_object(folder / "tokenizer_config.json").get("tokenizer_class") == _KIMI_CLASS
    if not (file.exists() or is_kimi):
        return None
    config = read_object(folder / "special_tokens_map.json") | read_object(folder / "tokenizer_config.json")
    try:
        if not file.exists():
            return Tokenizer(KimiTiktoken(ranks, config), config)
        return Tokenizer(
            Tokenizers(tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig")), config), config
        )
    except Exception as error:  # tokenizers raises nothing narrower
        raise ModelError(f"the tokenizer in {folder} cannot be loaded ({error}); download it again") from error


def unsupported_tokenizer(folder: Path) -> str | None:
    """Where `load_tokenizer` finds none: the file or class of the one that the checkpoint has, if it has one."""
    files = (file.name for pattern in _UNSUPPORTED_FORMS for file in folder.glob(pattern))
    config = read_object(folder / "tokenizer_config.json")  # of a hub model, only this is fetched
    return next(files, config.get("tokenizer_class") if "auto_map" in config else None)


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in tokens.items() if key.endswith("_token") and isinstance(value, str)}


def read_object(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"{file} cannot be read ({error}); download it again") from error
    if not isinstance(value, dict):
        raise ModelError(f"{file} does not hold a JSON object; download it again")
    return value
