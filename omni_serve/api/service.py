"""A served model: its adapter and its pipeline, and the way of one request through both."""

import asyncio
import time
import uuid
from contextlib import AbstractContextManager

from omni_serve.deployment import Deployment
from omni_serve.errors import GenerationError, InvalidRequestError, StartupError, UnavailableError
from omni_serve.pipeline.messages import Open
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.pipeline import Generation, Pipeline
from omni_serve.speech import SpeechRequest

OPENAI_MODELS = ("tts-1", "tts-1-hd", "gpt-4o-mini-tts", "gpt-4o-mini-tts-2025-12-15")


def new_request_id() -> str:
    return f"req_{uuid.uuid4().hex}"


class Service:
    def __init__(self, deployment: Deployment, name: str | None = None) -> None:
        self.name = name or deployment.name
        self.adapter = deployment.adapter
        self.pipeline = Pipeline(deployment.config, deployment.networks)
        self.created = int(time.time())
        self._warm = False

    async def start(self) -> None:
        await self.pipeline.start()
        try:
            payload = self.adapter.prepare(self.adapter.warm_up_request())
            with self.pipeline.generate(Open(new_request_id(), time.monotonic(), live=True), payload) as generation:
                async for _ in generation:
                    pass
        except (GenerationError, InvalidRequestError, UnavailableError) as error:
            raise StartupError(f"The warm-up request failed. {error}") from None
        self._warm = True

    def check_ready(self) -> None:
        if self.pipeline.failure or not self._warm:
            raise UnavailableError(self.pipeline.failure or "The model is still loading.")

    def check_model(self, name: str) -> None:
        if name != self.name and name not in OPENAI_MODELS:
            message = f"The `model` '{name}' is not served here. Use '{self.name}' or an alias such as tts-1."
            raise InvalidRequestError("model", message, "model_not_found", status=404)

    async def prepare(self, request: SpeechRequest) -> Payload:
        if request.model is not None:
            self.check_model(request.model)
        if request.ref_audio:  # Decoding a clip would hold up the other streams.
            return await asyncio.to_thread(self.adapter.prepare, request)
        return self.adapter.prepare(request)

    def generate(self, request: Open, payload: Payload) -> AbstractContextManager[Generation]:
        self.check_ready()
        return self.pipeline.generate(request, payload)
