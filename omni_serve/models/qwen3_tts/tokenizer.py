"""Qwen's byte-level BPE tokenizer, and the chat turns that Qwen3-TTS puts text in."""

from itertools import takewhile
from pathlib import Path

from omni_serve.models.qwen.pretokenizer import CachingEncoder, load_bpe
from omni_serve.models.qwen3_tts.config import ModelConfig


class TextTokenizer:
    """The vocabulary is loaded without its special tokens, so a caller's text can never be encoded as one."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._im_start = config.im_start_token_id
        self._im_end = config.im_end_token_id
        self._bpe = load_bpe(folder)
        self._encode = CachingEncoder(self._bpe).encode
        self._newline = self._encode("\n")

    def encode_text(self, text: str) -> tuple[list[int], list[int]]:
        """The three ids that open the assistant's turn, and the ids of the text that follows them."""
        ids = self._encode(f"assistant\n{text}")
        return [self._im_start, *ids[:2]], ids[2:]

    def encode_stable_prefix(self, text: str) -> tuple[list[int], list[int]]:
        """As `encode_text`, for a text that is still being written. Returns only the ids that are sure not to change.

        That leaves out the last word, which may grow, and any ids that would differ if trailing space were stripped.
        """
        encoding = self._bpe.encode(f"assistant\n{text}", add_special_tokens=False)
        last_word_start = encoding.word_ids.index(encoding.word_ids[-1])
        _, ids_if_text_ends_here = self.encode_text(text.rstrip())
        pairs = zip(encoding.ids[2:last_word_start], ids_if_text_ends_here, strict=False)
        stable_ids = [id_ for id_, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        return [self._im_start, *encoding.ids[:2]], stable_ids

    def encode_instruction(self, text: str | None) -> list[int]:
        """The ids of a whole user turn that holds the instruction, or none if there is no instruction."""
        return [self._im_start, *self._encode(f"user\n{text}"), self._im_end, *self._newline] if text else []
