"""The libraries that cut text into tokens, behind one interface: `tokenizers`, and tiktoken for Kimi."""

import base64
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Kimi's files leave these to code, which is never run. They are as its published tokenizer has them.
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PIECES = "|".join(
    [
        r"\p{Han}+",
        _WORD % f"{_UPPER}*{_LOWER}+",
        _WORD % f"{_UPPER}+{_LOWER}*",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
_RESERVED_TOKENS = 256
_PART_CHARS, _RUN_CHARS = 400_000, 25_000  # longer ones overflow tiktoken's regex
_LONG_RUN = re.compile(rf"(?<!\S)\S{{{_RUN_CHARS},}}|(?<!\s)\s{{{_RUN_CHARS},}}")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable Latin-1 bytes as themselves, and the others, in order, from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + i): byte for i, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Added(NamedTuple):
    text: str
    special: bool


class Encoder(Protocol):
    """Safe to use from several threads."""

    added: Mapping[int, Added]  # the tokens that are matched whole
    cuts: re.Pattern[str] | None  # where one begins, the text before and the rest may be encoded apart

    def id_of(self, token: str) -> int | None: ...

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    def spell(self, index: int) -> bytes:
        """Of a token that is not added. Empty if there is no such token."""


class Tokenizers:
    """`config` is tokenizer_config.json."""

    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        backend.no_truncation()
        backend.no_padding()
        _add_missing_tokens(backend, config)
        self._backend, added = backend, backend.get_added_tokens_decoder()
        self.added: Mapping[int, Added] = {index: Added(each.content, each.special) for index, each in added.items()}
        self.cuts = _cuts(list(added.values()))
        self._byte_level = backend.decoder is not None and b"ByteLevel" in backend.decoder.__getstate__()
        self._anchor = backend.encode("a", add_special_tokens=False).ids

    def id_of(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch call lets go of the interpreter lock.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def spell(self, index: int) -> bytes:
        piece = self._backend.id_to_token(index)
        if piece is None:
            return b""
        if self._byte_level:
            return bytes(_ALPHABET[char] for char in piece) if set(piece) <= _ALPHABET.keys() else piece.encode()
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        # Decoders drop the space before a text's first word, so the token is decoded behind another.
        before = self._backend.decode(self._anchor, skip_special_tokens=False)
        return self._backend.decode([*self._anchor, index], skip_special_tokens=False)[len(before) :].encode()


class KimiTiktoken:
    """`file` has a line for each token: its bytes in base64, and its id. `config` names the reserved ones."""

    cuts: re.Pattern[str] | None = None  # its own cuts go by the place in the whole text

    def __init__(self, file: Path, config: dict[str, Any]) -> None:
        import tiktoken  # whose own reader would keep a copy of the file, and go on using that

        words = file.read_text(encoding="utf-8-sig").split()
        ranks = {
            base64.b64decode(word, validate=True): int(rank) for word, rank in zip(words[::2], words[1::2], strict=True)
        }
        if set(ranks.values()) != set(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError(f"{file.name} lacks some tokens")
        named = {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
        if misplaced := named.keys() - (reserved := range(len(ranks), len(ranks) + _RESERVED_TOKENS)):
            raise ValueError(f"the added token {min(misplaced)} does not follow the {len(ranks)} of {file.name}")
        self.added: Mapping[int, Added] = {index: Added(f"<|reserved_token_{index}|>", True) for index in reserved} | {
            index: Added(token["content"], token.get("special", False)) for index, token in named.items()
        }
        self._ids = {token.text: index for index, token in self.added.items()}
        self._spellings = {rank: word for word, rank in ranks.items()}
        self._encoding = tiktoken.Encoding("kimi", pat_str=KIMI_PIECES, mergeable_ranks=ranks, special_tokens=self._ids)

    def id_of(self, token: str) -> int | None:
        return self._ids.get(token)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return [index for part in _parts(text) for index in self._encoding.encode(part, allowed_special="all")]

    def spell(self, index: int) -> bytes:
        return self._spellings.get(index, b"")


def _parts(text: str) -> Iterator[str]:
    for start in range(0, len(text), _PART_CHARS):
        part = text[start : start + _PART_CHARS]
        cuts = (at for run in _LONG_RUN.finditer(part) for at in range(run.start() + _RUN_CHARS, run.end(), _RUN_CHARS))
        yield from (part[first:last] for first, last in itertools.pairwise([0, *cuts, len(part)]))


def _cuts(added: list[tokenizers.AddedToken]) -> re.Pattern[str] | None:
    """The library first splits a text at the tokens that it does not normalize, and encodes each piece for itself.

    Of those, these begin with a bracket that no other can cover from the left, and none of them looks behind it.
    """
    raw = [each for each in added if not each.normalized]
    unsure = {char for each in raw for char in (each.content if each.lstrip or each.single_word else each.content[1:])}
    sure = [each.content for each in raw if each.content[0] in {"<", "["} - unsure]
    return re.compile("|".join(map(re.escape, sure))) if sure else None


def _add_missing_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """Some checkpoints list their newest tokens in tokenizer_config.json alone."""
    known = backend.get_added_tokens_decoder()
    for index, token in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        if int(index) not in known:
            flags = {name: token[name] for name in ("lstrip", "rstrip", "normalized", "special") if name in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
