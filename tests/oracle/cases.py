"""The requests on which omni-serve must equal the official implementation."""

import base64
import io
import wave
from dataclasses import dataclass, field

import numpy as np

TEXT = "In the quiet morning the river and the voice."
LONG_STRIDE = 7
"""Of the long case's samples, every seventh is stored. Seven shares no factor with the decoder's strides."""


@dataclass(frozen=True)
class Clip:
    seconds: float
    rate: int = 24_000
    channels: int = 1

    def wav(self):
        random = np.random.RandomState(round(self.seconds * 1000))
        time = np.arange(round(self.seconds * self.rate))[:, None] / self.rate
        pitch = random.uniform(100, 300, self.channels)
        tone = np.sin(2 * np.pi * pitch * time * (1 + 0.1 * time)) * (1 + np.sin(9 * time))
        samples = 5000 * tone + 1500 * random.standard_normal(tone.shape)
        with io.BytesIO() as buffer:
            with wave.open(buffer, "wb") as file:
                file.setparams((self.channels, 2, self.rate, 0, "NONE", ""))
                file.writeframes(samples.round().astype("<i2").tobytes())
            return buffer.getvalue()

    def data_url(self):
        return "data:audio/wav;base64," + base64.b64encode(self.wav()).decode()


@dataclass(frozen=True)
class Case:
    name: str
    task: str
    fields: dict = field(default_factory=dict)
    clip: Clip | None = None
    frames: int = 18
    penalty: float = 1.05

    def body(self):
        controls = {"temperature": 0, "raw": True, "repetition_penalty": self.penalty}
        body = {"input": TEXT, "max_new_tokens": self.frames, "response_format": "pcm", "extra_params": controls}
        return body | self.fields | ({"ref_audio": self.clip.data_url()} if self.clip else {})


STREAMED_TEXT, WHOLE_TEXT = {"non_streaming_mode": False}, {"non_streaming_mode": True}
SHORT = {"input": "Hi, the river."}
CALM = {"instructions": "A quiet voice."}
SAID = {"ref_text": "So the morning."}

CASES = [
    Case("preset", "custom_voice", {"voice": "Ryan", "language": "English"}),
    Case("preset_streamed_text", "custom_voice", {"voice": "ryan", **SHORT, **STREAMED_TEXT}),
    Case("preset_instructed", "custom_voice", {"voice": "vivian", "input": "Grüße, 世界!", **CALM}),
    Case("dialect", "custom_voice", {"voice": "eric", "language": "Chinese", **CALM, **STREAMED_TEXT}),
    Case("dialect_by_default", "custom_voice", {"voice": "eric", **SHORT}, frames=6),
    Case("dialect_overruled", "custom_voice", {"voice": "eric", "language": "German", **SHORT}, frames=6),
    Case("strong_penalty", "custom_voice", {"voice": "ryan", **SHORT}, frames=30, penalty=0.5),
    Case("design", "voice_design", CALM),
    Case("design_streamed_text", "voice_design", {"language": "English", **CALM, **STREAMED_TEXT}),
    Case("design_undescribed", "voice_design", SHORT),
    Case("design_in_german", "voice_design", {"language": "German", **SHORT, **CALM}),
    Case("x_vector", "base", {"x_vector_only_mode": True}, Clip(1.3)),
    Case("x_vector_whole_text", "base", {"x_vector_only_mode": True, **WHOLE_TEXT}, Clip(1.1, 44_100, 2)),
    Case("in_context", "base", {"language": "English", **SAID}, Clip(1.3)),
    Case("in_context_short_text", "base", {**SAID, **SHORT}, Clip(2.01, 16_000)),
    Case("in_context_whole_text", "base", {**SAID, **WHOLE_TEXT}, Clip(1.3)),
]
# Past the ten seconds at which the encoder's config would have it forget.
LONG_CLIP = Case("in_context_long_clip", "base", SAID, Clip(11.5), frames=4)
# Past the 300 frames at which the official decode restarts.
LONG = Case("long", "custom_voice", {"voice": "ryan", **SHORT}, frames=320)
