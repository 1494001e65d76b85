"""The default voice, on real weights, as real clients ask for it."""

import base64
import socket
import struct
from collections import Counter

import httpx
import numpy as np
import pytest

from omni_serve.bench.intelligibility import word_error_rate
from omni_serve.bench.target import SENTENCES
from tests.support.audio import decode, silent_flac
from tests.support.server import eventually
from tests.support.wire import refusal, sse

HELLO = {"model": "tts-1", "voice": "alloy", "input": "Good morning, and welcome."}


def is_speech(wave, rate):
    return 1 < len(wave) / rate < 4 and wave.std() > 0.03


def test_without_a_gpu_the_default_is_piper(default_server):
    assert "no CUDA GPU, so serving Piper" in default_server.log


def test_whisper_understands_what_the_sdk_gets(steady_server, listener):
    text = " ".join(SENTENCES[:5])
    wave, rate = decode(steady_server.sdk.audio.speech.create(**HELLO | {"input": text}).content)
    assert word_error_rate([text], [listener.transcribe((wave * 32767).astype(np.int16), rate)]) <= 0.1


def test_open_webui(default_server):
    http = default_server.http
    voices, models = http.get("/v1/audio/voices").json()["voices"], http.get("/v1/audio/models").json()["models"]
    assert voices == [{"id": "default", "name": "default"}, {"id": "ljspeech", "name": "ljspeech"}]
    body = HELLO | {"model": models[0]["id"], "voice": voices[1]["id"]}
    reply = http.post("/v1/audio/speech", json=body, headers={"authorization": "Bearer anything"})
    assert reply.headers["content-type"] == "audio/mpeg"
    assert is_speech(*decode(reply.content))


def test_pipecat(default_server):
    reply = default_server.post(HELLO | {"model": "gpt-4o-mini-tts", "response_format": "pcm"})
    assert is_speech(*decode(reply.content, "pcm", 24_000))


def test_livekit(default_server):
    assert default_server.http.get("/").status_code == 200
    fields = {
        "model": "gpt-4o-mini-tts",
        "voice": "ash",
        "response_format": "mp3",
        "speed": 1.0,
        "stream_format": "sse",
    }
    reply = default_server.post(HELLO | fields)
    assert reply.headers["content-type"] == "text/event-stream"
    assert is_speech(*decode(b"".join(base64.b64decode(event.get("audio", "")) for event in sse(reply.text))))


def test_sillytavern_and_litellm(default_server):
    body = HELLO | {"response_format": "mp3", "speed": 1.25}
    assert is_speech(
        *decode(default_server.http.post("/v1/audio/speech", json=body, headers={"authorization": "Bearer"}).content)
    )


def test_openais_commonest_call(default_server):
    body = HELLO | {"model": "gpt-4o-mini-tts", "instructions": "Speak in a cheerful tone."}
    reply = default_server.sdk.audio.speech.with_raw_response.create(**body)
    assert (reply.headers["x-ignored-fields"], is_speech(*decode(reply.content))) == ("instructions", True)


@pytest.mark.parametrize("model", ["gpt-4.1", "gpt-4o-2024-11-20"])
def test_pipecats_and_livekits_chat(voice_chat, model):
    messages = [{"role": "user", "content": "Hi"}]
    *chunks, last = voice_chat.sdk.chat.completions.create(
        model=model, messages=messages, stream=True, stream_options={"include_usage": True}, max_tokens=3
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert last.usage.completion_tokens == 3


@pytest.mark.parametrize(
    ("name", "label", "fields"),
    [
        ("wav", ("audio.wav", "audio/wav"), {"model": "gpt-transcribe", "language": "en"}),
        ("wav", ("file.wav", "audio/wav"), {"model": "gpt-4o-mini-transcribe", "languages": ["en-US"]}),
        ("mulaw", ("call.mulaw", None), {"model": "whisper-1", "language": "english"}),
        ("alaw", ("call", "audio/pcma"), {"model": "whisper-1", "language": "en_US"}),
        ("pcm", ("call.pcm", "audio/pcm;rate=24000"), {"model": "whisper-1", "language": "auto"}),
    ],
)
def test_what_the_server_speaks_it_can_transcribe_under_any_spelling(voice_chat, name, label, fields):
    spoken = voice_chat.post(HELLO | {"response_format": name, "language": fields.get("language"), "stream": False})
    heard = voice_chat.sdk.audio.transcriptions.create(file=(label[0], spoken.content, label[1]), **fields)
    assert word_error_rate([HELLO["input"]], [heard.text]) == 0


def test_a_caller_who_leaves_ends_the_decoding_of_its_recording(voice_chat):
    form = httpx.Request("POST", "/", files={"file": silent_flac(4 * 3600, 48_000, 2)})
    head = f"POST /v1/audio/transcriptions HTTP/1.1\r\ncontent-type: {form.headers['content-type']}\r\n"

    written = Counter({one.pid: one.io_counters().write_chars for one in voice_chat.decoders})

    def busy_decoder():
        return next(
            (one for one in voice_chat.decoders if one.io_counters().write_chars > written[one.pid] + 2**22), None
        )

    with socket.create_connection(("127.0.0.1", voice_chat.port)) as caller:
        caller.sendall(f"{head}content-length: {len(form.read())}\r\n\r\n".encode() + form.content)
        decoder = eventually(busy_decoder, "the recording to be decoded in part", 60)
    eventually(lambda: not decoder.is_running(), "its process to end", 10)
    voice_chat.wait_until_idle()


def test_home_assistants_key_check(default_server):
    assert len(decode(default_server.post(HELLO | {"input": "."}).content)[0]) > 0


def test_home_assistants_wyoming_bridge(default_server):
    with default_server.stream(HELLO | {"response_format": "wav"}) as reply:
        first, *rest = reply.iter_raw()
    assert struct.unpack_from("<HI", first, 22) == (1, 24_000)
    assert b"RIFF" not in b"".join(rest)
    assert is_speech(*decode(b"".join([first[44:], *rest]), "pcm", 24_000))


def test_piper_reads_double_brackets_as_text(voice_chat, listener):
    wave = voice_chat.speak({"input": "Please open the [[Morning Garden]] page."})
    assert "morning garden" in listener.transcribe(wave, 24_000).lower()


def test_naris_load_generator(servers):
    server = servers("custom_voice")
    fields = {"voice": "Ryan", "language": "English", "response_format": "pcm", "stream": True, "max_new_tokens": 4}
    model = server.sdk.models.list().data[0].id
    reply = server.post(
        {"model": model, "input": "Hi", "non_streaming_mode": False, "stream_format": "audio", "seed": 1, **fields}
    )
    assert (reply.headers["x-sample-rate"], len(reply.content), server.status("/health")) == ("24000", 4 * 3840, 200)


@pytest.mark.parametrize("fields", [{"voice": "nobody"}, {"language": "German"}, {"ref_audio": "data:"}])
def test_what_piper_cannot_do_is_named(default_server, fields):
    assert refusal(default_server.post(HELLO | fields))["param"] == next(iter(fields))
