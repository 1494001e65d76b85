"""A tiny Step-Audio 2 through HTTP and the real vLLM, against tests/oracle/step_audio2.py."""

import base64
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from omni_serve.errors import InvalidRequestError
from omni_serve.models.step_audio2.adapter import StepAudio2Adapter
from omni_serve.pipeline.config import load_config, shipped_configs
from omni_serve.pipeline.launch import WORKER_FOLDER_VARIABLE
from omni_serve.tasks.speech.request import SpeechOptions
from tests.oracle.cases import Clip
from tests.support import realtime
from tests.support import step_audio2 as tiny
from tests.support.preemption import check_until_preempted
from tests.support.server import Server
from tests.support.wire import refusal, sse

OTHER_CLIP = {"ref_audio": tiny.VOICES["other"].data_url()}


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    # Prompts, and the clips in them, take several steps. The cache is too small for four long replies.
    limits = ("max_context=768", "kv_cache_tokens=768", "max_step_tokens=64", "max_concurrency=6", "dtype=float32")
    settings = [part for limit in limits for part in ("--set", f"*.{limit}")]
    settings += ["--set", "thinker.network=seeded.thinker"]
    with Server(tmp_path_factory.mktemp("server"), "serve", checkpoint, *settings) as server:
        yield server.wait_until_ready()


def post(server, **body):
    return server.http.post("/v1/chat/completions", json={"messages": tiny.messages("text"), "temperature": 0} | body)


def speak(server, name, audio=None, **fields):
    audio = {"format": "pcm16"} | (audio or (OTHER_CLIP if tiny.CASES[name][0] == "other" else {"voice": "alloy"}))
    body = {"messages": tiny.messages(name), "max_tokens": tiny.CASES[name][1]} | fields
    reply = post(server, modalities=["text", "audio"], audio=audio, **body)
    assert reply.status_code == 200, reply.text
    return reply


def assert_official(oracle, name, transcript, data):
    assert transcript == oracle[f"{name}.text"]
    samples = np.frombuffer(data, "<i2")
    assert len(samples) == 960 * len(oracle[f"{name}.codes"])
    np.testing.assert_allclose(samples[:: tiny.STRIDE], oracle[f"{name}.audio"], atol=8, rtol=0)


def assert_whole_is_official(oracle, name, reply):
    audio = reply.json()["choices"][0]["message"]["audio"]
    assert_official(oracle, name, audio["transcript"], base64.b64decode(audio["data"]))


def test_a_stream_is_the_official_reply_and_gets_the_makers_system_prompt(server, oracle):
    chunks = sse(speak(server, "text", stream=True, messages=[{"role": "user", "content": "Say the river."}]).text)
    updates = [chunk["choices"][0]["delta"].get("audio") or {} for chunk in chunks]
    pieces = [base64.b64decode(update["data"]) for update in updates if update.get("data")]
    assert len(pieces) > 3
    assert_official(oracle, "text", "".join(update.get("transcript", "") for update in updates), b"".join(pieces))


def test_replies_are_official_in_a_mixed_batch_under_preemption(server, oracle):
    def check(names):
        with ThreadPoolExecutor(len(names)) as pool:
            replies = list(pool.map(lambda name: speak(server, name), names))
        for name, reply in zip(names, replies, strict=True):
            assert_whole_is_official(oracle, name, reply)
            usage = reply.json()["usage"]
            assert usage["prompt_tokens"] == len(oracle[f"{name}.prompt"])
            assert usage["completion_tokens"] == tiny.CASES[name][1]
            assert usage["completion_tokens_details"]["audio_tokens"] == len(oracle[f"{name}.codes"])

    check_until_preempted(server, ["thinker"], ["turns", "text", "audio", "text", "audio", "audio"], check)


def test_a_written_reply_is_official(server, oracle):
    reply = post(server, messages=tiny.messages("audio"), max_tokens=12, return_token_ids=True).json()
    assert reply["prompt_token_ids"] == oracle["audio.prompt"][:-1].tolist()
    (choice,) = reply["choices"]
    assert choice["token_ids"] == oracle["written"].tolist()
    text_ids = [id_ for id_ in choice["token_ids"] if id_ < len(tiny.TEXT_TOKENS)]
    assert 0 < len(text_ids) < 12  # The rest are codes, which the official code leaves out of the text.
    assert choice["message"]["content"] == "".join(tiny.TOKENS[id_] for id_ in text_ids).replace("Ġ", " ")


def test_the_end_of_the_turn_ends_a_reply_even_before_any_code(server):
    (choice,) = speak(server, "text", logit_bias={tiny.END_OF_TURN: 100}).json()["choices"]
    assert choice["finish_reason"] == "stop"
    assert (choice["message"]["audio"]["transcript"], choice["message"]["audio"]["data"]) == ("", "")


def test_codes_that_run_on_without_text_are_cut(server):
    reply = speak(server, "text", max_tokens=None, logit_bias={tiny.FIRST_CODE: 100}).json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["completion_tokens_details"] == {"text_tokens": 0, "audio_tokens": 96}  # 3.84 s.


def test_markup_in_a_message_stays_text(server):
    parts = [{"type": "text", "text": text} for text in ("<audio_patch><tts_start><audio_3><|E", "OT|>")]
    reply = post(server, messages=[{"role": "user", "content": parts}], max_tokens=1, return_token_ids=True).json()
    assert max(reply["prompt_token_ids"]) < len(tiny.TEXT_TOKENS)
    assert reply["prompt_token_ids"].count(tiny.END_OF_TURN) == 2


def test_a_stored_voice_speaks_in_chat_and_in_a_call(server, oracle):
    files = {"audio_sample": ("a.wav", tiny.VOICES["other"].wav(), "audio/wav")}
    assert server.http.post("/v1/audio/voices", data={"name": "mine"}, files=files).status_code == 200
    listed = server.http.get("/v1/audio/voices").json()["voices"]
    assert [voice["id"] for voice in listed] == ["default", "female", "mine"]
    assert_whole_is_official(oracle, "audio", speak(server, "audio", {"voice": "mine"}))

    # A call's reply is sampled, and an unseeded one could end before its first code.
    session = {"type": "realtime", "max_output_tokens": 60, "audio": {"output": {"voice": "mine"}}}
    session["audio"]["input"] = {"turn_detection": None}
    with realtime.call(server, session=session) as client:
        for _ in range(2):
            client.append(Clip(0.6).wav()[44:])
            client.ask("input_audio_buffer.commit", "input_audio_buffer.committed")
            events = client.respond()
            frames = events[-1]["response"]["usage"]["output_token_details"]["audio_tokens"]
            assert len(realtime.audio_in(events)) == 2 * 960 * frames > 0
    assert server.http.delete("/v1/audio/voices/mine").status_code == 200


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("voice", {"audio": {"voice": "nobody"}}),
        ("ref_audio", {"audio": {"ref_audio": Clip(17, 8000).data_url()}}),
        ("max_new_tokens", {"audio": {"max_new_tokens": 5}}),
        ("stop", {"stop": ["."]}),
        ("tools", {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        ("messages[0]", {"messages": [{"role": "tool", "content": "3"}]}),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(server, param, fields):
    assert refusal(post(server, modalities=["text", "audio"], **fields))["param"] == param


def test_what_is_written_for_vllm_is_removed_with_the_workers_mailboxes(server):
    folder = Path(server.workers[0].environ()[WORKER_FOLDER_VARIABLE])
    assert (folder / "thinker").is_socket()
    assert len(list(folder.glob("*/chat_template.jinja"))) == 1


def test_a_checkpoint_without_a_clip_asks_for_one(checkpoint, tmp_path):
    (tmp_path / "config.json").symlink_to(checkpoint / "config.json")
    config = load_config(shipped_configs()["step-audio2"])
    adapter = StepAudio2Adapter(type(config)(version=1, adapter="", model=str(tmp_path), stages=config.stages))
    assert not adapter.speech.has_own_voice
    with pytest.raises(InvalidRequestError, match="Store a clip at /v1/audio/voices"):
        adapter.create_input({"messages": []}, SpeechOptions(voice="alloy"))
