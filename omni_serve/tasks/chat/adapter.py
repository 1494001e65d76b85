"""What the chat handler expects of a model. An adapter is built from its stage config."""

from abc import ABC, abstractmethod
from typing import Any

from omni_serve.media.audio.clips import Clip
from omni_serve.media.video_clips import VideoLimits
from omni_serve.pipeline.payload import Payload, PayloadSchema
from omni_serve.tasks.speech.adapter import SpeechCapabilities
from omni_serve.tasks.speech.request import SpeechOptions

SPOKEN_STYLE = (
    "You are a voice assistant, and your reply is spoken aloud. Answer the user directly, in their language, in a few"
    " short and natural sentences. Write only words to be said: no lists, markup, emoji or stage directions."
)
"""A system prompt for a spoken reply that has none."""


class ChatOutput(PayloadSchema, frozen=True):
    """What a chat stage sends the caller: a chunk of a completion or a whole one, as vLLM serialised it."""

    json: bytes


class ChatAdapter(ABC):
    hears = False
    """Whether it takes audio itself. If not, clips are transcribed for it."""
    sees = False
    max_aspect_ratio = 200
    """How many times as long as the other one side of an image may be. Qwen's processors refuse more than this."""
    video: VideoLimits | None = None
    """Set if it watches videos. A `video_url` part then also has its `sound`: an `input_audio` part, or None."""
    max_context = 8192
    """In tokens, of the prompt and the reply together."""
    max_audio_seconds = 1800.0
    """Of all the clips in one request."""
    speech: SpeechCapabilities | None = None
    """Set if the model's own chain speaks its reply."""
    spoken_style = SPOKEN_STYLE
    """The system prompt that suits its spoken replies."""

    def defaults(self, spoken: bool) -> dict[str, Any]:
        """Fields of the request for vLLM, which apply where the caller gives none."""
        return {"chat_template_kwargs": {"enable_thinking": False}} if spoken else {}  # Thinking delays the sound.

    def warm_up_contents(self) -> list[str | list[dict[str, Any]]]:
        """For each request of the warm-up, the user's message."""
        return ["Hi"]

    @abstractmethod
    def create_input(self, body: dict[str, Any], speech: SpeechOptions | None) -> Payload:
        """The first stage's input. `body` is a chat request for vLLM, with its media inside it."""

    def create_cloning_input(self, body: dict[str, Any], speech: SpeechOptions, clip: Clip) -> Payload:
        """The same, for a reply in the voice of `ref_audio` or of a stored clip. Needed if `speech.clips` is set."""
        raise NotImplementedError

    def note(self, sent: Payload, aside: Payload) -> None:  # noqa: B027
        """Receives the `aside` of a stage's Output, with the input of its request."""
