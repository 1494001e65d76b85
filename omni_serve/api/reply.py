"""The response that carries audio. Streamed and buffered replies are the same stream."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from omni_serve.api.errors import error_response
from omni_serve.api.metrics import Metrics
from omni_serve.api.service import Service
from omni_serve.audio.encoders import OUTPUT_RATE, Encoder
from omni_serve.errors import GenerationError, UnavailableError
from omni_serve.pipeline.messages import Audio, Open
from omni_serve.pipeline.payload import Payload
from omni_serve.pipeline.pipeline import Generation

log = logging.getLogger(__name__)


class AudioReply(Response):
    """The status line waits for the first audio, so that an early failure gets a true status."""

    def __init__(self, service: Service, metrics: Metrics, request: Open, payload: Payload, encoder: Encoder) -> None:
        self._service, self._metrics, self._encoder = service, metrics, encoder
        self._request, self._payload = request, payload
        self._started = False
        self.background = None
        self.raw_headers = [
            (b"content-type", encoder.media_type.encode()),
            (b"x-request-id", request.request_id.encode()),
            (b"x-sample-rate", b"%d" % OUTPUT_RATE),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        speaking = asyncio.create_task(self._speak(send))
        hanging_up = asyncio.ensure_future(receive())  # The body has been read, so only a disconnect can follow.
        try:
            await asyncio.wait([speaking, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hanging_up.cancel()
            if speaking.cancel():
                self._metrics.requests.labels("cancelled").inc()
        if not speaking.done():
            return
        try:
            speaking.result()
        except (GenerationError, UnavailableError) as error:
            log.warning("Request %s failed: %s", self._request.request_id, error)
            self._metrics.requests.labels("failed").inc()
            # Once audio has left, returning without the last chunk breaks the connection: never a finished clip.
            if not self._started:
                response = error_response(error)
                response.headers["x-request-id"] = self._request.request_id
                await response(scope, receive, send)

    async def _speak(self, send: Send) -> None:
        with self._service.generate(self._request, self._payload) as generation:
            if self._request.live:
                async for piece in self._encode(generation):
                    await self._send(send, piece, more=True)
                body = b""
            else:
                body = self._encoder.whole(b"".join([piece async for piece in self._encode(generation)]))
        assert generation.end is not None
        if not self._request.live:
            self.headers["content-length"] = str(len(body))
            self.headers["x-input-tokens"] = str(generation.end.input_tokens)
            self.headers["x-output-tokens"] = str(generation.end.output_tokens)
            self.headers["x-audio-truncated"] = str(generation.end.truncated).lower()
        await self._send(send, body, more=False)
        self._metrics.requests.labels("truncated" if generation.end.truncated else "completed").inc()

    async def _encode(self, generation: Generation) -> AsyncIterator[bytes]:
        encoder = self._encoder
        async for payload in generation:
            samples = Audio.unpack(payload).samples
            self._metrics.audio_seconds.inc(len(samples) / self._service.adapter.sample_rate)
            if piece := await asyncio.to_thread(encoder.encode, samples) if encoder.heavy else encoder.encode(samples):
                yield piece
        if piece := await asyncio.to_thread(encoder.finish) if encoder.heavy else encoder.finish():
            yield piece

    async def _send(self, send: Send, body: bytes, more: bool) -> None:
        if not self._started:
            self._started = True
            if self._request.live:
                self._metrics.first_audio.observe(time.monotonic() - self._request.arrived_at)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": body, "more_body": more})
