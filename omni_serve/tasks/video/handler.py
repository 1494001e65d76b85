"""Serves video requests on one model: settles their size and length, and has them made."""

import time
from contextlib import closing
from math import ceil

from omni_serve.errors import InvalidRequestError
from omni_serve.media.images import Pixels
from omni_serve.pipeline.generation import Generate
from omni_serve.pipeline.messages import Progress
from omni_serve.pipeline.pacing import Playback
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.image.request import MAX_ASPECT_RATIO
from omni_serve.tasks.speech.request import draw_seed
from omni_serve.tasks.uploads import Uploads
from omni_serve.tasks.video.adapter import VideoAdapter, VideoFiles, VideoInput
from omni_serve.tasks.video.request import VideoRequest

_WARM_UP_SIDE = 256


class VideoHandler:
    def __init__(self, adapter: VideoAdapter, generate: Generate, uploads: Uploads) -> None:
        self.capabilities = adapter.capabilities
        self._generate = generate
        self._uploads = uploads

    async def prepare(self, request: VideoRequest) -> VideoInput:
        """Refuses what it can before the work, which takes minutes and whose caller may not be waiting."""
        capabilities = self.capabilities
        if request.fps == capabilities.fps:  # Even a model with a fixed rate honours this.
            request = request.model_copy(update={"fps": None})
        capabilities.check(request)
        if request.generate_sound and not capabilities.has_sound:
            raise _unsupported("generate_sound", "this model's videos are silent.")
        if request.input_reference and not capabilities.max_sources:
            raise _unsupported("input_reference", "this model starts from a prompt alone.")
        fps = request.fps or capabilities.fps
        num_frames = self._count_frames(request, fps)
        first_frame = None
        if request.input_reference:
            first_frame = await self._uploads.decode_image(request.input_reference, "input_reference")
        width, height = request.dimensions or self._choose_size(first_frame)
        video_input = VideoInput(
            prompt=request.prompt,
            seed=draw_seed() if request.seed is None else request.seed % 2**64,
            width=width,
            height=height,
            negative_prompt=request.negative_prompt,
            num_inference_steps=request.num_inference_steps,
            guidance_scale=request.guidance_scale,
            true_cfg_scale=request.true_cfg_scale,
            raw=request.raw,
            num_frames=num_frames,
            fps=fps,
            with_sound=capabilities.has_sound and request.generate_sound is not False,
        )
        return video_input if first_frame is None else video_input.with_sources([_crop(first_frame, width / height)])

    async def make(self, context: RequestContext, video_input: VideoInput) -> VideoFiles:
        context.seed = video_input.seed
        playback = Playback(time.monotonic(), live=False)
        async with context.slot():
            with closing(self._generate(context.next_generation_id(), playback)) as generation:
                generation.on_aside = lambda aside: setattr(context, "progress", Progress.unpack(aside))
                generation.feed(video_input.pack(), last=True)
                (payload,) = [payload async for payload in generation]
        return VideoFiles.unpack(payload)

    async def warm_up(self, context: RequestContext) -> None:
        request = VideoRequest(
            prompt="A red circle.",
            size=f"{_WARM_UP_SIDE}x{_WARM_UP_SIDE}",
            num_frames=self.capabilities.frame_counts[0],
            num_inference_steps=2,
        )
        await self.make(context, await self.prepare(request))

    def _count_frames(self, request: VideoRequest, fps: int) -> int:
        """For `seconds`, the fewest that last as long."""
        counts = self.capabilities.frame_counts
        if request.num_frames is not None:
            if request.seconds is not None:
                raise InvalidRequestError("num_frames", "Give either `seconds` or `num_frames`.")
            if request.num_frames not in counts:
                choices = f"{counts[0]}, {counts[1]} and so on, up to {counts[-1]}"
                raise InvalidRequestError("num_frames", f"With this model, `num_frames` is one of {choices}.")
            return request.num_frames
        if request.seconds is None:
            return self.capabilities.default_frames
        wanted = ceil(request.seconds * fps)
        if not counts[0] - counts.step < wanted <= counts[-1]:
            limits = f"from {counts[0] / fps:.1f} to {int(10 * counts[-1] / fps) / 10}"
            raise InvalidRequestError("seconds", f"With this model, at {fps} frames a second, `seconds` is {limits}.")
        return next(count for count in counts if count >= wanted)

    def _choose_size(self, first_frame: Pixels | None) -> tuple[int, int]:
        """The model's own or, with a first frame, that frame's shape."""
        if first_frame is None:
            return self.capabilities.default_size
        ratio = first_frame.shape[1] / first_frame.shape[0]
        if not 1 / MAX_ASPECT_RATIO <= ratio <= MAX_ASPECT_RATIO:
            message = f"One side of `input_reference` is over {MAX_ASPECT_RATIO} times the other. Crop it."
            raise InvalidRequestError("input_reference", message)
        return self.capabilities.size_for(ratio)


def _crop(pixels: Pixels, ratio: float) -> Pixels:
    """The middle of a picture, as wide over high as `ratio`. A pipeline would stretch it."""
    height, width, _ = pixels.shape
    kept_height = min(height, ceil(width / ratio))
    kept_width = min(width, ceil(height * ratio))
    top = (height - kept_height) // 2
    left = (width - kept_width) // 2
    return pixels[top : top + kept_height, left : left + kept_width]


def _unsupported(param: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(param, f"`{param}` is not supported: {reason}", "unsupported_parameter")
