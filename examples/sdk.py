"""Streams speech into hello.opus with the OpenAI SDK."""

import os

from openai import OpenAI

client = OpenAI(
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), api_key=os.getenv("OPENAI_API_KEY", "none")
)
with client.audio.speech.with_streaming_response.create(
    model="tts-1", voice="alloy", input='Hello. <break time="500ms"/> This is omni-serve.', response_format="opus"
) as reply:
    reply.stream_to_file("hello.opus")
