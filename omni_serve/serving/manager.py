"""The model manager: all the models of a server, what they share, and the way in for a request."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial

from omni_serve.errors import InvalidRequestError, StartupError, UnavailableError
from omni_serve.pipeline.encoding.pool import EncoderPool, default_size
from omni_serve.pipeline.placement import processes
from omni_serve.serving.deployment import Deployment
from omni_serve.serving.handlers import Handlers, Task
from omni_serve.serving.memory import Demand, DevicePlan, plan_device
from omni_serve.serving.metrics import ServerMetrics
from omni_serve.serving.model import ServedModel
from omni_serve.serving.other_models import ServersModels
from omni_serve.serving.residency import Residency
from omni_serve.serving.routing import Router
from omni_serve.tasks.chat.handler import ChatHandler
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.image.handler import ImageHandler
from omni_serve.tasks.image.request import ImageEditRequest, ImageRequest
from omni_serve.tasks.recent_store import RecentStore
from omni_serve.tasks.request_tracker import RequestTracker
from omni_serve.tasks.settings import Settings
from omni_serve.tasks.speech.handler import SpeechHandler
from omni_serve.tasks.speech.request import SpeechOptions
from omni_serve.tasks.speech.text.reader import preload
from omni_serve.tasks.speech.voice_store import VoiceStore, VoiceType
from omni_serve.tasks.transcription.handler import TranscriptionHandler
from omni_serve.tasks.uploads import Uploads
from omni_serve.tasks.video.handler import VideoHandler

log = logging.getLogger(__name__)


class ModelManager:
    def __init__(
        self,
        deployments: Sequence[Deployment],
        settings: Settings,
        create_store: Callable[[str, int], RecentStore] = RecentStore,
    ) -> None:
        self.created = int(time.time())
        self.encoders = EncoderPool(settings.max_queue, settings.hang_seconds)
        self.uploads = Uploads(settings)
        self.voices = VoiceStore(settings.voices_dir)
        self.requests = RequestTracker(create_store("requests", 4096), create_store("results", 256))
        self.client_secrets = create_store("client_secrets", 4096)
        self._settings = settings
        self._failure = asyncio.Event()
        transcripts = create_store("replies", 16_384)
        self.models = [
            ServedModel(
                deployment,
                settings=settings,
                encoders=self.encoders,
                uploads=self.uploads,
                transcripts=transcripts,
                make_room=self._make_room,
                on_failure=self._failure.set,
                names_itself_in_logs=len(deployments) > 1,
            )
            for deployment in deployments
        ]
        self.router = Router(self.models, self.voices, settings.voice_aliases)
        self.metrics = ServerMetrics(self.models, self.encoders)
        self._residency = Residency(self.models, [])
        other_models = ServersModels(self.models, self.router, lambda models: self._residency.fit_together(models))
        for model in self.models:
            if model.handlers.speech:
                model.handlers.speech.other_models = other_models

    def open_request(
        self, kind: str, task: Task, caller_id: str | None = None
    ) -> AbstractContextManager[RequestContext]:
        """The context of one request. Leaving it records the outcome."""
        return self.requests.track(kind, self.router.default(task).metrics, caller_id)

    def check_accepting(self, task: Task) -> None:
        """Raises if no model would admit a request for the task, so that it need not even be parsed."""
        models = self.router.candidates(task, None)
        if all(model.admission.refusal or model.admission.in_flight >= model.admission.limit for model in models):
            models[0].admission.check()

    async def speech_handler(self, context: RequestContext, options: SpeechOptions) -> SpeechHandler:
        handler = self._assign(context, await self.router.choose("speech", options.model, options)).speech
        assert handler is not None
        return handler

    def handler_for_new_voice(
        self, context: RequestContext, name: str | None, voice_type: VoiceType
    ) -> SpeechHandler | ChatHandler:
        handlers = self._assign(context, self.router.for_new_voice(name, voice_type))
        handler = handlers.speech or handlers.chat
        assert handler is not None
        return handler

    async def chat_handler(
        self, context: RequestContext, name: str | None, speech: SpeechOptions | None
    ) -> ChatHandler:
        handler = self._assign(context, await self.router.choose("chat", name, speech)).chat
        assert handler is not None
        return handler

    async def transcription_handler(self, context: RequestContext, name: str | None) -> TranscriptionHandler:
        handler = self._assign(context, await self.router.choose("transcription", name)).transcription
        assert handler is not None
        return handler

    def image_handler(self, context: RequestContext, request: ImageRequest) -> ImageHandler:
        task: Task = "image_edit" if isinstance(request, ImageEditRequest) else "image"
        models = self.router.candidates(task, request.model)
        model = max(models, key=partial(_fitness, request)) if isinstance(request, ImageEditRequest) else models[0]
        handler = self._assign(context, model).image
        assert handler is not None
        return handler

    def video_handler(self, context: RequestContext, name: str | None) -> VideoHandler:
        handler = self._assign(context, self.router.candidates("video", name)[0]).video
        assert handler is not None
        return handler

    async def start(self, expects_load: bool = True) -> None:
        """Plans the memory, and loads the models that fit together. Raises unless at least one is ready.

        Unless it `expects_load`, only one encoder starts now, and the others when they are needed.
        """
        encoders = asyncio.create_task(self._start_encoders(expects_load))
        reading = asyncio.create_task(asyncio.to_thread(preload, everything=expects_load))
        try:
            self._residency = Residency(self.models, await self._plan_memory())
            for model in self.models:
                self._residency.try_reserve(model)
            await asyncio.gather(*map(self._start_model, self.models))
            if not any(model.admission.loaded for model in self.models):
                raise StartupError(self._describe_faults())
            await asyncio.gather(encoders, reading)
        finally:
            encoders.cancel()

    async def supervise(self) -> None:
        """Unloads idle models. Runs for as long as any model can serve, then raises."""
        timeout = self._settings.idle_seconds
        timers = [
            asyncio.create_task(self._residency.unload_when_idle(model, timeout)) for model in self.models if timeout
        ]
        try:
            while not all(model.problem for model in self.models):
                await self._failure.wait()
                self._failure.clear()
            raise UnavailableError(self._describe_faults())
        finally:
            for timer in timers:
                timer.cancel()

    async def wake(self, models: Sequence[ServedModel]) -> None:
        if not self._residency.fit_together(models):
            raise InvalidRequestError("model", "These models do not fit in memory together. Name one as `model`.")
        outcomes = await asyncio.gather(*(model.wake() for model in models), return_exceptions=True)
        if failures := [str(outcome) for outcome in outcomes if outcome is not None]:
            raise UnavailableError(" ".join(failures))

    def check_health(self) -> None:
        """Raises only if every model has a fault: restarting the server for one would harm the others' callers."""
        if all(model.fault for model in self.models):
            raise UnavailableError(self._describe_faults())

    def check_ready(self) -> None:
        self.check_health()
        for model in self.models:
            if model.admission.refusal:
                raise UnavailableError(model.admission.refusal)

    async def drain(self) -> None:
        """Refuses new requests, and returns when the others have had their whole replies."""
        for model in self.models:
            model.admission.refuse("The server is shutting down.")
        await self.requests.wait_until_all_ended()

    def abort_requests(self) -> None:
        for model in self.models:
            model.admission.abort()

    async def stop(self) -> None:
        self.uploads.processes.stop()
        await asyncio.gather(self.encoders.stop(), *(model.stop() for model in self.models))

    def _assign(self, context: RequestContext, model: ServedModel) -> Handlers:
        """From here on, the request is admitted and counted as this model's."""
        context.model_name = model.name
        context.metrics = model.metrics
        context.admission = model.admission
        model.admission.check()
        return model.handlers

    async def _plan_memory(self) -> list[DevicePlan]:
        demands: defaultdict[str, dict[str, Demand]] = defaultdict(dict)
        measured = await asyncio.gather(*(model.measure() for model in self.models), return_exceptions=True)
        for model, measurements in zip(self.models, measured, strict=True):
            if isinstance(measurements, BaseException):
                raise measurements
            for measurement in measurements:
                demands[measurement.device.name][model.name] = Demand(measurement, model.config.memory_share)
        plans = [plan_device(demands[device]) for device in sorted(demands)]
        for plan in plans:
            log.info("%s", plan.describe())
        for model in self.models:
            ours = [plan.allocations[model.name] for plan in plans if model.name in plan.allocations]
            model.adopt_plan([stage for allocation in ours for stage in allocation.stages])
        return plans

    async def _start_model(self, model: ServedModel) -> None:
        refusal = model.admission.refusal
        with suppress(UnavailableError):  # Its state says so, and its requests are told why.
            await (model.load() if model.holds_memory else model.start_asleep())
        if model.admission.refusal == refusal:  # Unless the server has begun to shut down.
            model.admission.refusal = None

    async def _make_room(self, model: ServedModel) -> None:
        await self._residency.make_room(model)

    async def _start_encoders(self, expects_load: bool) -> None:
        if not any(model.handlers.voice for model in self.models):
            return
        others = 1 + sum(len(processes(model.config)) for model in self.models)
        size = self._settings.encoders or await asyncio.to_thread(default_size, others)
        # A model on the CPU rarely outruns one encoder.
        on_gpu = any(stage.device != "cpu" for model in self.models for stage in model.config.stages)
        await self.encoders.start(size, at_once=size if expects_load and on_gpu else 1)

    def _describe_faults(self) -> str:
        if len(self.models) == 1:
            return str(self.models[0].fault)
        return " ".join(f"{model.name}: {model.fault}" for model in self.models if model.fault)


def _fitness(edit: ImageEditRequest, model: ServedModel) -> tuple[bool, int]:
    """Whether the model can honour the edit's mask, and how many of its pictures it takes."""
    assert model.handlers.image is not None
    capabilities = model.handlers.image.capabilities
    return not edit.mask or "mask" in capabilities.fields, min(len(edit.image), capabilities.max_sources)
