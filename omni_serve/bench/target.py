"""The server under test."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import aiohttp
import httpx

from omni_serve.errors import StartupError
from omni_serve.media.audio.formats import AudioFormat, FormatName
from omni_serve.tasks.speech.request import SpeechOptions
from omni_serve.validation import validate

PCM_RATE = 24_000
PCM = AudioFormat("pcm", PCM_RATE)
SENTENCES = (
    "The morning train was late again, so we walked along the river instead.",
    "Please leave the keys on the kitchen table before you go to work.",
    "A gentle rain fell on the garden while the children were sleeping.",
    "She opened the window and listened to the music from across the street.",
    "Nobody expected the little shop to become so popular in a single summer.",
    "If you follow this road to the end, you will find a quiet place to rest.",
    "We should talk about the plan tomorrow, when everyone has had time to read it.",
    "The doctor told him to drink more water and to take a short walk every day.",
)


def format_to_measure(name: FormatName | None, fields: dict[str, Any]) -> AudioFormat:
    """The audio format that replies will have, given --format and the request's other fields."""
    chosen = {"response_format": name or fields.get("response_format", "pcm"), "sample_rate": fields.get("sample_rate")}
    options = validate(SpeechOptions, chosen)
    return options.audio_format(PCM_RATE)


@dataclass(frozen=True, slots=True)
class Target:
    """A server's address, and the fields to send in every request."""

    url: str
    api_key: str | None
    fields: dict[str, Any]
    format: AudioFormat = PCM

    def __post_init__(self) -> None:
        if not self.url.lower().startswith(("http://", "https://")):
            raise StartupError(f"--url must begin with http:// or https://, as in http://{self.url}")
        self._check_fields()

    def _check_fields(self) -> None:
        """Refuses those that would change how replies must be read."""
        required_fields = {
            "response_format": self.format.name,
            "stream_format": "audio",
            "sample_rate": self.format.rate,
        }
        for name, required in required_fields.items():
            if self.fields.get(name, required) != required:
                how = f"{self.format.name} bytes at {self.format.rate} Hz"
                raise StartupError(f"--extra cannot change `{name}`: replies are read as {how}.")

    def url_of(self, route: str) -> str:
        return self.url.rstrip("/").removesuffix("/v1") + route

    @property
    def speech_url(self) -> str:
        return self.url_of("/v1/audio/speech")

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def open_session(self, timeout: aiohttp.ClientTimeout) -> aiohttp.ClientSession:
        """With no limit on its connections."""
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout, headers=self.headers)

    def body(self, text: str) -> dict[str, Any]:
        body = {"input": text, "response_format": self.format.name, "stream_format": "audio", "stream": True}
        return body | self.fields

    def format_of_reply(self, headers: Mapping[str, str]) -> AudioFormat:
        """A song is stereo and at its model's rate. A server that does not say is taken to send what was asked for."""
        rate = int(headers.get("x-sample-rate", self.format.rate))
        return replace(self.format, rate=rate, channels=int(headers.get("x-channels", self.format.channels)))

    def speak(self, text: str, **extra_fields: Any) -> bytes:
        """Sends one request, and returns the whole reply."""
        return self.post(self.speech_url, self.body(text) | extra_fields)

    def post(self, url: str, body: dict[str, Any]) -> bytes:
        try:
            reply = httpx.post(url, json=body, headers=self.headers, timeout=600)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise StartupError(f"No reply from {url} ({error}). Is the server running?") from None
        if reply.status_code != 200:
            raise StartupError(f"The server answered {reply.status_code}: {reply.text[:500]}")
        return reply.content
