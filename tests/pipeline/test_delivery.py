"""How a stage's output reaches the task that waits for it."""

import asyncio
from unittest.mock import Mock

import numpy as np
import pytest

from omni_serve.errors import GenerationError
from omni_serve.media.audio.formats import AudioFormat, Conversion
from omni_serve.pipeline.channel import Channel
from omni_serve.pipeline.encoding.costs import Cost
from omni_serve.pipeline.encoding.messages import Encode, MessageReader, OpenStream, Request
from omni_serve.pipeline.encoding.process import EncoderProcess
from omni_serve.pipeline.generation import Generation
from omni_serve.pipeline.messages import Audio, Cancel, Chunk, End
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.transport import Mailbox, decode


def numbered(number, end=None):
    return Chunk("request", Payload(info={"number": number}), end)


def test_a_channel_loses_nothing_when_its_reader_is_cancelled():
    async def scenario():
        channel = Channel()
        reader = asyncio.create_task(channel.get())
        await asyncio.sleep(0)
        reader.cancel()
        channel.put(1)
        channel.put(2)
        await asyncio.wait([reader])
        asyncio.get_running_loop().call_soon(channel.put, 3)
        return [await channel.get() for _ in range(3)], channel.is_empty

    assert asyncio.run(scenario()) == ([1, 2, 3], True)


async def read(generation):
    return [payload.info["number"] async for payload in generation]


def test_only_the_last_chunk_waits_for_the_task():
    generation = Generation("request", "talker", lambda message: None, lambda: None)
    at_once = []
    generation.on_output = lambda payload: at_once.append(payload.info["number"])
    for chunk in (numbered(1), Chunk("request", None), numbered(2), numbered(3, End())):
        generation.receive(chunk)
    assert at_once == [1, 2]
    assert asyncio.run(read(generation)) == [3]


def test_output_that_cannot_be_read_fails_and_cancels_its_own_request():
    sent = []
    generation = Generation("request", "talker", sent.append, lambda: None)
    generation.on_output = Audio.unpack
    generation.receive(numbered(1))
    assert sent == [Cancel("request")]
    with pytest.raises(GenerationError, match="could not be read"):
        asyncio.run(read(generation))


def test_a_large_batch_leaves_in_parts_and_in_order(tmp_path_factory):
    mailbox = Mailbox(tmp_path_factory.mktemp("s"), "api")
    try:
        for number in range(7):
            mailbox.post("api", "api", Chunk(f"{number}", Audio(np.full(50_000, number, np.int16)).pack()))
        mailbox.flush()
        batches = []
        while sum(map(len, batches)) < 7 and mailbox.inbox.poll(10_000):
            batches.append([Audio.unpack(chunk.payload).samples[-1] for _, chunk in decode(mailbox.inbox.recv())])
    finally:
        mailbox.close()
    assert batches == [[0, 1, 2], [3, 4, 5], [6]]


def test_a_busy_encoder_hears_of_a_stream_with_its_next_write():
    written = []
    reader = MessageReader(Request)
    encoder = EncoderProcess(1.0, lambda: None)
    encoder.connection_made(Mock(write=lambda data: written.append(reader.feed(data)), is_closing=lambda: False))
    conversion = Conversion(24_000, AudioFormat("mp3", 24_000))
    streams = [encoder.open_stream(conversion, Playback(0.0), Cost(1), lambda: None) for _ in range(10)]
    streams[9].send(memoryview(b"ab"), last=False)
    opened = [OpenStream(stream.id, conversion, Playback(0.0)) for stream in streams]
    assert written == [*([message] for message in opened[:8]), [*opened[8:], Encode(streams[9].id, b"ab", False)]]
