"""Form bodies."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from omni_serve.entrypoints.http.exchange import Exchange, is_form
from omni_serve.entrypoints.http.options import MOST_BODY_BYTES
from omni_serve.errors import InvalidRequestError
from omni_serve.media.audio.decoding import AudioFile
from omni_serve.media.audio.headerless import HEAD_BYTES, raw_format, with_header
from omni_serve.tasks.image.request import MAX_SOURCES, SOURCE_FIELDS
from omni_serve.tasks.temporary_files import reporting_a_full_disk, shared_path

MAX_FILES = 4
MAX_FIELDS = 64
MAX_FIELD_BYTES = 2**20
"""For every part but the audio, whether it is sent as text or as a file."""
_MAX_NESTING = 4
_PIECE_BYTES = 2**15
"""Parsed in one turn of the event loop. The parser goes byte by byte through data that resembles its boundary."""


async def read_form(exchange: Exchange, audio_field: str) -> dict[str, Any]:
    """Files are bytes, each with its `NAME.mime_type`. A name that ends in [] is a list. JSON is taken too."""
    async with open_form(exchange, audio_field, max_audio_in_memory=MOST_BODY_BYTES) as fields:
        return fields


@asynccontextmanager
async def open_form(
    exchange: Exchange, audio_field: str, list_fields: Collection[str] = (), max_audio_in_memory: int = MAX_FIELD_BYTES
) -> AsyncIterator[dict[str, Any]]:
    """Like `read_form`, but larger audio is an AudioFile, which lasts until the context is left.

    The names in `list_fields` are lists also without the [].
    """
    if _is_json(exchange):
        yield await exchange.read_json()
        return
    form = await _parse(exchange, MAX_FILES)
    fields: dict[str, Any] = {}
    try:
        for name, value in form.multi_items():
            if not isinstance(value, str):
                is_audio = name == audio_field
                fields[name] = await (_audio(name, value, max_audio_in_memory) if is_audio else _small(name, value))
                fields[f"{name}.mime_type"] = value.content_type
            elif name.endswith("[]") or (name in list_fields and value.strip()):
                fields[name.removesuffix("[]")] = form.getlist(name)
            elif value.strip():
                fields[name] = value
        if not isinstance(fields.get(audio_field), AudioFile):
            await form.close()
        yield fields
    finally:
        await form.close()


async def read_image_form(exchange: Exchange) -> dict[str, Any]:
    """The fields as JSON would give them, with files as bytes. A body that is not a form is read as JSON.

    `image`, `images` and `url` together are the list `image`, with or without the [].
    """
    if not is_form(exchange.headers):
        return await exchange.read_json()
    form = await _parse(exchange, MAX_SOURCES + 1)
    fields: dict[str, Any] = {}
    try:
        for name, part in form.multi_items():
            content = part if isinstance(part, str) else await part.read()
            field, is_item, value = _unflatten(name, content)
            if not content:  # A browser sends a file input that was left empty as a file without a name.
                if not isinstance(part, str) and part.filename:
                    raise InvalidRequestError(field, f"`{field}` is an empty file.")
            elif field in SOURCE_FIELDS:
                fields.setdefault("image", []).append(value)
            elif field not in fields:
                fields[field] = [value] if is_item else value
            elif is_item and isinstance(fields[field], list):
                fields[field].append(value)
            elif isinstance(value, dict) and isinstance(fields[field], dict):
                fields[field] |= value
            else:
                raise InvalidRequestError(field, f"The form has `{field}` more than once.")
    finally:
        await form.close()
    return fields


def _unflatten(name: str, value: Any) -> tuple[str, bool, Any]:
    """A part's field, whether it is an item of a list, and its value. OpenAI's SDK sends `{"a": {"b": 1}}` as a[b]."""
    field, *keys = name.replace("]", "").split("[", _MAX_NESTING)
    is_item = bool(keys) and (not keys[0] or keys[0].isdigit())
    for key in reversed(keys[1:] if is_item else keys):
        value = {key: value}
    return field, is_item, value


def _is_json(exchange: Exchange) -> bool:
    return exchange.headers.get("content-type", "").lower().startswith("application/json")


async def _parse(exchange: Exchange, max_files: int) -> FormData:
    """Starlette keeps each file of over 1 MiB on disk."""
    if not is_form(exchange.headers):
        raise InvalidRequestError(None, "The body must be multipart/form-data, as `curl -F` sends.")

    async def pieces() -> AsyncGenerator[bytes, None]:
        while piece := body.read(_PIECE_BYTES):
            yield piece
            await asyncio.sleep(0)

    parser = MultiPartParser(
        exchange.headers, pieces(), max_files=max_files, max_fields=MAX_FIELDS, max_part_size=MAX_FIELD_BYTES
    )
    with exchange.take_body() as body, reporting_a_full_disk():
        try:
            return await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise InvalidRequestError(None, f"The form cannot be read: {error}") from None


async def _audio(name: str, file: UploadFile, max_in_memory: int) -> bytes | AudioFile:
    if (file.size or 0) <= max_in_memory:
        return with_header(await file.read(), name, file.content_type, file.filename)
    raw = raw_format(await file.read(HEAD_BYTES), name, file.content_type, file.filename)
    return AudioFile(shared_path(file.file), raw)


async def _small(name: str, file: UploadFile) -> bytes:
    if (file.size or 0) > MAX_FIELD_BYTES:
        raise InvalidRequestError(name, f"`{name}` is over {MAX_FIELD_BYTES >> 20} MiB.", "body_too_large", 413)
    return await file.read()
