"""Checks the items that a client writes, and reads their media."""

from collections.abc import Sequence

import pybase64

from omni_serve.entrypoints.realtime.call import Call
from omni_serve.entrypoints.realtime.client_events import NewItem, NewPart
from omni_serve.entrypoints.realtime.conversation import MAX_CHARACTERS, MAX_CLIPS, MAX_IMAGES
from omni_serve.entrypoints.realtime.input_audio import MAX_BUFFER_SECONDS, decode_base64, decode_whole
from omni_serve.entrypoints.realtime.items import Item, Part
from omni_serve.entrypoints.realtime.listener import MIN_COMMIT_MS
from omni_serve.entrypoints.realtime.outbox import new_id
from omni_serve.entrypoints.realtime.transcriber import Transcriber
from omni_serve.errors import InvalidRequestError

MAX_IMAGE_BYTES = 10 * 2**20
_REQUIRED = {"message": "role", "function_call": "name", "function_call_output": "call_id", "item_reference": "id"}


async def read_item(call: Call, transcriber: Transcriber, new: NewItem, param: str) -> Item:
    """Transcription of its audio begins now. A reference gives the conversation's own item."""
    required = _REQUIRED[new.type]
    if getattr(new, required) is None:
        message = f"`{param}.{required}` is required."
        raise InvalidRequestError(f"{param}.{required}", message, "missing_required_parameter")
    if new.type == "item_reference":
        return call.conversation.find(str(new.id), f"{param}.id", "item_not_found")
    item = Item(type=new.type, id=new.id or new_id("item"))
    if new.type == "message":
        item.role = new.role
        for index, part in enumerate(new.content):
            item.content.append(await _read_part(call, transcriber, new, part, f"{param}.content[{index}]"))
    elif new.type == "function_call":
        item.call_id = new.call_id or new_id("call")
        item.name = str(new.name)
        item.arguments = new.arguments
    else:
        item.call_id = str(new.call_id)
        item.output = new.output
    return item


def check_size(items: Sequence[Item], param: str) -> None:
    """References can name one large item many times."""
    images = sum(part.image_url is not None for item in items for part in item.content)
    clips = sum(part.samples is not None for item in items for part in item.content)
    if sum(item.text_size for item in items) > MAX_CHARACTERS // 2 or images > MAX_IMAGES or clips > MAX_CLIPS:
        limits = f"{MAX_CHARACTERS // 2:,} characters, {MAX_IMAGES} images and {MAX_CLIPS} clips"
        raise InvalidRequestError(param, f"`{param}` may hold {limits}.", "body_too_large", 413)


async def _read_part(call: Call, transcriber: Transcriber, item: NewItem, part: NewPart, param: str) -> Part:
    if part.type.endswith("text"):  # Clients mix up the kinds of text, and the role says which one is meant.
        if part.text is None:
            raise InvalidRequestError(param, f"`{param}.text` is required.", "missing_required_parameter")
        return Part("output_text" if item.role == "assistant" else "input_text", part.text)
    if item.role != ("assistant" if part.type == "output_audio" else "user"):
        raise InvalidRequestError(param, f"`{param}` is {part.type}, which a message from the {item.role} cannot hold.")
    if part.type == "input_image":
        return Part("input_image", image_url=await _read_image(call, part.image_url or "", f"{param}.image_url"))
    if part.type == "input_audio" and part.audio:
        return await _read_audio(call, transcriber, part.audio, f"{param}.audio")
    if part.transcript is None:
        raise InvalidRequestError(param, f"`{param}.transcript` is required.", "missing_required_parameter")
    return Part("input_audio" if item.role == "user" else "output_audio", part.transcript)


async def _read_image(call: Call, url: str, param: str) -> str:
    if not (call.chat and call.chat.adapter.sees):
        raise InvalidRequestError(param, f"`{param}` is an image, and this model cannot see.", "unsupported_parameter")
    data, _ = await call.manager.uploads.read_image(url, param, call.chat.adapter.max_aspect_ratio)
    if len(data) > MAX_IMAGE_BYTES:
        raise InvalidRequestError(param, f"`{param}` is over {MAX_IMAGE_BYTES >> 20} MiB.", "body_too_large", 413)
    return "data:image/png;base64," + pybase64.b64encode_as_string(data)


async def _read_audio(call: Call, transcriber: Transcriber, audio: str, param: str) -> Part:
    transcriber.check_can_hear(param)
    audio_format = call.config.audio.input.format
    data = decode_base64(audio, param)
    if not MIN_COMMIT_MS / 1000 <= len(data) / audio_format.bytes_per_second <= MAX_BUFFER_SECONDS:
        raise InvalidRequestError(param, f"`{param}` must last from {MIN_COMMIT_MS} ms to {MAX_BUFFER_SECONDS} s.")
    await transcriber.wait_for_room()
    return transcriber.start(await decode_whole(data, audio_format), is_speech=False)
