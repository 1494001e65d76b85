"""A deployment that is running: its pipeline, its queue and its records."""

import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from omni_serve.deployment import Deployment
from omni_serve.errors import GenerationError, InvalidRequestError, StartupError, UnavailableError
from omni_serve.pipeline.pipeline import Pipeline
from omni_serve.service.admission import Admission
from omni_serve.service.jobs import Job, Ledger
from omni_serve.service.metrics import Metrics
from omni_serve.service.narration import Studio
from omni_serve.service.settings import Settings
from omni_serve.service.speaker import Speaker

OPENAI_MODELS = ("tts-1", "tts-1-hd", "gpt-4o-mini-tts", "gpt-4o-mini-tts-2025-12-15")


class Service:
    def __init__(self, deployment: Deployment, settings: Settings) -> None:
        self.name, self.settings = settings.name or deployment.name, settings
        self.created = int(time.time())
        self.pipeline = Pipeline(deployment.config, deployment.networks, settings.hang_seconds)
        self.admission = Admission()
        self.metrics = Metrics(self.pipeline, self.admission, ["speech", "live", "batch", "voice"])
        self.ledger = Ledger(self.metrics)
        generate = partial(self.pipeline.generate, deployment.config.stages[0].name)
        self._studio = Studio(deployment.adapter.abilities, generate, self.metrics)
        self.speaker = Speaker(deployment.adapter, self._studio, settings)

    async def start(self) -> None:
        await self.pipeline.start()
        try:
            await self._warm_up()
        except (GenerationError, InvalidRequestError, UnavailableError) as error:
            raise StartupError(f"The warm-up request failed. {error}") from None
        slots = min(stage.max_concurrency or 1 for stage in self.pipeline.config.stages)
        self.admission.limit = slots + (max(slots, 64) if self.settings.max_queue is None else self.settings.max_queue)
        self.admission.refusal = None

    def check_health(self) -> None:
        for reason in self.pipeline.down.values():
            raise UnavailableError(f"{reason} It is being restarted.")

    def check_ready(self) -> None:
        self.check_health()
        if self.admission.refusal:
            raise UnavailableError(self.admission.refusal)

    def check_model(self, name: str | None) -> None:
        if name is not None and name != self.name and name not in OPENAI_MODELS:
            message = f"The `model` '{name}' is not served here. Use '{self.name}' or an alias such as tts-1."
            raise InvalidRequestError("model", message, "model_not_found", status=404)

    async def _warm_up(self) -> None:
        unrecorded = replace(self._studio, metrics=Metrics(self.pipeline, self.admission, []))
        speaker = Speaker(self.speaker.adapter, unrecorded, self.settings)
        narration = await speaker.narrate(Job("speech"), speaker.adapter.warm_up_request())
        async with narration.run(nullcontext()) as events:
            async for _ in events:
                pass
