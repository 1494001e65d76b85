"""How the thinker is shown videos."""

from typing import Any

from omni_serve.media.video_clips import VideoLimits
from omni_serve.tasks.transcription.adapter import TRANSCRIPTION_RATE

_FPS = 2
_PATCHES_PER_FRAME = (128, 768)
"""As in Qwen's own processor. A patch is two frames deep, so these are also the tokens of a second."""


def video_limits(context_tokens: int, audio_tokens_per_second: int, patch_side: int) -> VideoLimits:
    """A short video takes at most half of the context, and a long one at the smallest size all of it."""
    rounded_up = 160  # What the fewest patches come to in whole rows and columns.
    return VideoLimits(
        longest=context_tokens // (rounded_up + audio_tokens_per_second),
        fps=_FPS,
        sample_rate=TRANSCRIPTION_RATE,
        patch_side=patch_side,
        frames_per_patch=2,
        patches_per_frame=_PATCHES_PER_FRAME,
        patches_per_video=context_tokens // 2,
    )


def with_videos_arranged(body: dict[str, Any]) -> dict[str, Any]:
    """The model prefers a video's sound interleaved with its frames.

    vLLM can do that only if every video has sound and there is no other clip. Otherwise each sound follows its video.
    """
    contents = [message["content"] for message in body["messages"] if isinstance(message.get("content"), list)]
    parts = [part for content in contents for part in content]
    sounds = [part["sound"] for part in parts if part["type"] == "video_url"]
    if not sounds:
        return body
    interleaves = all(sounds) and not any(part["type"] == "input_audio" for part in parts)

    def arrange(part: dict[str, Any]) -> list[dict[str, Any]]:
        video = {key: value for key, value in part.items() if key != "sound"}
        return [video, part["sound"]] if part.get("sound") and not interleaves else [video]

    messages = [
        message | {"content": [new for part in message["content"] for new in arrange(part)]}
        if isinstance(message.get("content"), list)
        else message
        for message in body["messages"]
    ]
    fields = {"messages": messages, "mm_processor_kwargs": {"fps": _FPS, "use_audio_in_video": interleaves}}
    if interleaves:  # vLLM then takes the sound from the video's own file, which soundfile cannot open.
        fields["media_io_kwargs"] = {"audio": {"audio_backend": "pyav"}}
    return body | fields
