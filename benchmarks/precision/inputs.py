"""One short request for a model, and stand-ins for what its thinker would pass on."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from omni_serve.errors import GenerationError
from omni_serve.models.minicpm_o import config as minicpm_config
from omni_serve.models.minicpm_o import fields as minicpm
from omni_serve.models.qwen.fields import MoreText
from omni_serve.models.qwen2_5_omni import config as qwen25_config
from omni_serve.models.qwen2_5_omni import fields as qwen25
from omni_serve.models.qwen3_omni import config as qwen3_config
from omni_serve.models.qwen3_omni import fields as qwen3
from omni_serve.models.step_audio2 import fields as step
from omni_serve.models.token2wav.config import FlowConfig
from omni_serve.pipeline.encoding.pool import EncoderPool
from omni_serve.pipeline.generation import Generation
from omni_serve.pipeline.messages import Chunk, Codes, Failed, Message
from omni_serve.pipeline.pacing import Playback
from omni_serve.pipeline.payload import Payload
from omni_serve.serving.deployment import Deployment
from omni_serve.serving.handlers import Handlers, create_handlers
from omni_serve.tasks.chat.request import ChatRequest
from omni_serve.tasks.context import RequestContext
from omni_serve.tasks.metrics import RequestMetrics
from omni_serve.tasks.recent_store import RecentStore
from omni_serve.tasks.settings import Settings
from omni_serve.tasks.speech.adapter import SpeechCapabilities
from omni_serve.tasks.speech.request import SpeechOptions
from omni_serve.tasks.speech.text.pronunciations import Lexicon
from omni_serve.tasks.speech.voice_store import VoiceStore
from omni_serve.tasks.uploads import Uploads
from tests.oracle.cases import Clip

NUM_FRAMES = 40
_TEXT = "The quick brown fox jumps over the lazy dog."
_REPLY_IDS = np.arange(40, 50)


def first_payloads(deployment: Deployment) -> list[Payload]:
    """What the model's own handler and adapter send to its first stage."""
    payloads: list[Payload] = []

    def generate(chain: str, request_id: str, playback: Playback) -> Generation:
        def send(message: Message) -> None:
            if isinstance(message, Chunk) and message.payload is not None:
                payloads.append(message.payload)
            if isinstance(message, Chunk) and message.end is not None:
                generation.receive(Failed(request_id, "the input has been recorded"))

        generation = Generation(request_id, chain, send, forget=lambda: None)
        return generation

    async def record() -> None:
        settings = Settings(voices_dir=Path(os.devnull))
        uploads = Uploads(settings)
        handlers = create_handlers(
            deployment,
            generate=generate,
            encoders=EncoderPool(settings.max_queue, settings.hang_seconds),
            voices=VoiceStore(settings.voices_dir),
            uploads=uploads,
            transcripts=RecentStore("replies", 1),
            pronunciations=Lexicon(settings.pronunciations),
        )
        with suppress(GenerationError):
            await _ask(handlers)
        uploads.processes.stop()

    asyncio.run(record())
    return payloads


def thinker_output(network: str, folder: Path, payload: Payload) -> list[Payload]:
    """A reply of ten tokens, with random hidden states."""
    random = np.random.default_rng(0)
    if network == "step_audio2.thinker":
        voice = step.SpokenChatInput.unpack(payload).flow_voice()
        codes = random.integers(FlowConfig.read(folder).vocab_size, size=(NUM_FRAMES, 1))
        return [voice.pack(), Codes(codes).pack()]
    if network == "minicpm_o.thinker":
        width = minicpm_config.ModelConfig.read(folder).tts_config.hidden_size
        rows = random.standard_normal((len(_REPLY_IDS), width), np.float32) * width**-0.5
        return [minicpm.Handover(**_talker_params(minicpm, payload), ids=_REPLY_IDS, rows=rows, is_last=True).pack()]
    text_only = {"mrope_positions": np.zeros((0, 3), np.int64)}
    if network == "qwen2_5_omni.thinker":
        width = qwen25_config.ModelConfig.read(folder).talker_config.hidden_size
        rows = random.standard_normal((len(_REPLY_IDS), width), np.float32)
        handover = qwen25.Handover(**_talker_params(qwen25, payload), **text_only, ids=_REPLY_IDS, rows=rows)
        return [handover.pack(), qwen25.TextEnd(NUM_FRAMES, NUM_FRAMES).pack()]
    if network == "qwen3_omni.thinker":
        config = qwen3_config.ModelConfig.read(folder)
        start = config.im_start_token_id
        ids = np.array([start, config.user_token_id, *_REPLY_IDS, start, config.assistant_token_id, *_REPLY_IDS[:2]])
        hidden = random.standard_normal((2, config.talker_config.thinker_hidden_size), np.float32)
        media = {"media_positions": np.array([3, 4]), "hidden": hidden}
        handover = qwen3.Handover(**_talker_params(qwen3, payload), **text_only, **media, ids=ids)
        return [handover.pack(), MoreText(_REPLY_IDS[2:], [NUM_FRAMES, NUM_FRAMES]).pack()]
    return []


async def _ask(handlers: Handlers) -> None:
    context = RequestContext("precision", RequestMetrics())
    if speech := handlers.speech:
        request = speech.adapter.warm_up_request().model_copy(update={"input": _TEXT})
        await _drain(speech.speak(context, _with_voice(request, speech.capabilities)))
    elif (chat := handlers.chat) and chat.voice:
        question = ChatRequest.model_validate({"messages": [{"role": "user", "content": _TEXT}]})
        await _drain(chat.reply(context, question, _with_voice(SpeechOptions(), chat.voice)))
    else:
        await handlers.warm_up()


def _talker_params(fields: Any, payload: Payload) -> dict[str, Any]:
    request = fields.SpokenChatInput.unpack(payload)
    params = {name: getattr(request, name) for name in fields.TalkerParams.__struct_fields__}
    return params | {"max_frames": NUM_FRAMES}


def _with_voice(options: Any, voice: SpeechCapabilities) -> Any:
    """Seeded, of a fixed length, and with a clip if the model clones. A warm-up request may need to be longer."""
    wanted: dict[str, Any] = {"seed": 0, "max_new_tokens": max(NUM_FRAMES, options.max_new_tokens or 0)}
    if voice.clips:
        wanted |= {"ref_audio": Clip(max(voice.clips.shortest, 2.0)).data_url(), "ref_text": "Here is my voice."}
    update = {name: value for name, value in wanted.items() if name in voice.fields}
    return options.model_copy(update=update).unencoded(voice.sample_rate)


async def _drain(events: Any) -> None:
    async for _ in events:
        pass
