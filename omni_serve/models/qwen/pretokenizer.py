"""How Qwen's tokenizers split text into words, before BPE merges within each word."""

import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from tokenizers.models import BPE

from omni_serve.errors import StartupError

PRETOKENIZE_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ASCII_WORD = re.compile(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\nA-Za-z0-9]?[A-Za-z]+|[0-9]| ?[^\sA-Za-z0-9]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    re.ASCII,
)
"""What that means for ASCII text."""
_CACHED_WORDS = 2**15
_LONGEST_CACHED_WORD = 32


def load_bpe(folder: Path) -> Tokenizer:
    """The tokenizer of a folder's vocab.json and merges.txt, which hold no special tokens."""
    try:
        bpe = Tokenizer(BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    except Exception as error:  # The library raises no narrower class.
        raise StartupError(f"Cannot read vocab.json and merges.txt in {folder}: {error}") from None
    bpe.normalizer = normalizers.NFC()
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return bpe


class CachingEncoder:
    """Gives a `load_bpe` tokenizer's ids. It remembers those of ASCII words, which is several times as fast."""

    def __init__(self, bpe: Tokenizer) -> None:
        self._encode: Callable[[str], list[int]] = lambda text: bpe.encode(text, add_special_tokens=False).ids
        self._encode_word = lru_cache(_CACHED_WORDS)(self._encode)

    def encode(self, text: str) -> list[int]:
        if not text.isascii():
            return self._encode(text)
        ids = []
        for word in _ASCII_WORD.findall(text):
            ids += self._encode_word(word) if len(word) <= _LONGEST_CACHED_WORD else self._encode(word)
        return ids
