"""Asks the question in a WAV or MP3 file, prints the answer and writes it to answer.wav. Serve `voice-chat` first.

python voice_chat.py QUESTION.wav
"""

import base64
import os
import sys
from pathlib import Path

from openai import OpenAI

question = Path(sys.argv[1])
clip = {"data": base64.b64encode(question.read_bytes()).decode(), "format": question.suffix[1:]}
client = OpenAI(
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), api_key=os.getenv("OPENAI_API_KEY", "none")
)
reply = client.chat.completions.create(
    model="gpt-audio",
    messages=[{"role": "user", "content": [{"type": "input_audio", "input_audio": clip}]}],
    modalities=["text", "audio"],
    audio={"voice": "alloy", "format": "wav"},
    max_completion_tokens=40,
)
audio = reply.choices[0].message.audio
print(audio.transcript)
Path("answer.wav").write_bytes(base64.b64decode(audio.data))
