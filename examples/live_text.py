"""Sends text a word at a time, as a language model would, and writes the speech to live.wav as it comes."""

import asyncio
import json
import os
import wave

from websockets.asyncio.client import ClientConnection, connect

TEXT = "Speech can begin while the text is still being written. This is the second sentence."
URL = os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1").replace("http", "ws", 1) + "/audio/speech/stream"


async def write(socket: ClientConnection) -> None:
    await socket.send(json.dumps({"type": "session.config", "split_granularity": "token"}))
    for word in TEXT.split():
        await socket.send(json.dumps({"type": "input.text", "text": f"{word} "}))
        await asyncio.sleep(0.05)
    await socket.send(json.dumps({"type": "input.done"}))
    await socket.send(json.dumps({"type": "session.close"}))


async def main() -> None:
    key = {"Authorization": f"Bearer {os.getenv('OPENAI_API_KEY', 'none')}"}
    async with connect(URL, additional_headers=key) as socket, asyncio.TaskGroup() as tasks:
        tasks.create_task(write(socket))
        with wave.open("live.wav", "wb") as file:
            file.setparams((1, 2, 24_000, 0, "NONE", ""))
            async for message in socket:
                if isinstance(message, bytes):
                    file.writeframes(message)
                else:
                    print(message)


asyncio.run(main())
