"""The WAV header for mono 16-bit samples."""

import struct

HEADER_BYTES = 44
_UNKNOWN = 0xFFFFFFFF


def wav_header(sample_rate: int, data_bytes: int | None = None) -> bytes:
    """A stream's length is not known, so it gets the largest sizes, as OpenAI's does."""
    riff, data = (_UNKNOWN, _UNKNOWN) if data_bytes is None else (data_bytes + HEADER_BYTES - 8, data_bytes)
    layout = struct.pack("<IHHIIHH", 16, 1, 1, sample_rate, 2 * sample_rate, 2, 16)
    return b"RIFF" + struct.pack("<I", riff) + b"WAVEfmt " + layout + b"data" + struct.pack("<I", data)
