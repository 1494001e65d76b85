"""Stores the voice in a recording, and speaks in it into clone.wav. The server needs a Qwen3-TTS Base model.

python clone.py RECORDING "The words in the recording." "What to say."
"""

import os
import sys
from pathlib import Path

from openai import OpenAI

recording, transcript, text = sys.argv[1:]
client = OpenAI(
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"), api_key=os.getenv("OPENAI_API_KEY", "none")
)
voice = client.audio.voices.create(
    name="mine", consent="given", audio_sample=Path(recording), extra_body={"ref_text": transcript}
)
reply = client.audio.speech.create(
    model="tts-1", voice={"id": voice.id}, input=text, response_format="wav", extra_body={"stream": False}
)
reply.write_to_file("clone.wav")
