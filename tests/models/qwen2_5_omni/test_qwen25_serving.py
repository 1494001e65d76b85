"""A tiny Qwen2.5-Omni through HTTP and the real vLLM, against transformers."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby

import numpy as np
import pybase64
import pytest
from msgspec.structs import replace

from omni_serve.media.images import encode_image
from omni_serve.media.video_clips import reduce_video
from omni_serve.media.videos import Sound, encode_video
from omni_serve.models.qwen.videos import video_limits
from omni_serve.models.qwen2_5_omni.adapter import Qwen25OmniAdapter
from omni_serve.pipeline.config import load_config, shipped_configs
from omni_serve.tasks.speech.request import SpeechOptions
from tests.oracle.cases import Clip
from tests.support import qwen25_omni, realtime
from tests.support.audio import decode
from tests.support.diffusion import frames_of, photo
from tests.support.preemption import check_until_preempted
from tests.support.server import Server
from tests.support.wire import refusal

TOKENS, FRAMES, SEED, CONTEXT = 6, 10, 7, 1152
QWENS_PROMPT = (
    "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving auditory and"
    " visual inputs, as well as generating text and speech."
)
CLIP = Clip(3.3, 16_000).wav()
PICTURE = np.random.RandomState(0).randint(0, 256, (84, 140, 3), np.uint8)
VIDEO = encode_video(
    [np.asarray(photo(96, 64, n)) for n in range(15)], 5, Sound(decode(CLIP)[0][None, :48_000], 16_000)
)
"""Three seconds, so that frames and sound alternate twice."""


def linked(kind, media_type, data):
    return {"type": kind, kind: {"url": f"data:{media_type};base64,{pybase64.b64encode_as_string(data)}"}}


PARTS = {
    "audio": linked("audio_url", "audio/wav", CLIP),
    "image": linked("image_url", "image/png", encode_image(PICTURE, "png", 100)),
    "video": linked("video_url", "video/mp4", VIDEO),
}
CONVERSATIONS = {
    "text": [("user", ["Say the river."])],
    "turns": [("system", ["Hm."]), ("user", ["image"]), ("assistant", ["A voice."]), ("user", ["audio", "So?"])],
    "video": [("user", ["video", "What now?"]), ("assistant", ["A fox."]), ("user", ["Why?", "image"])],
    "video and audio": [("user", ["video"]), ("assistant", ["A fox."]), ("user", ["audio"])],
}
CROWD = {f"long {mark}": [("system", [mark * 420]), ("user", ["Go."])] for mark in "1234"}
"""Their prompts fit the thinker's KV cache together, and three fit the talker's. With their replies, they do not."""


def messages(turns, media=PARTS):
    return [
        {"role": role, "content": [media.get(part) or {"type": "text", "text": part} for part in parts]}
        for role, parts in turns
    ]


@pytest.fixture(scope="module")
def server(tiny_qwen25, tmp_path_factory):
    # Prompts, and the media in them, take several steps.
    limits = [f"*.max_context={CONTEXT}", f"*.kv_cache_tokens={CONTEXT}", "*.max_step_tokens=112"]
    limits += ["*.max_concurrency=4", "*.dtype=float32", "talker.kv_cache_tokens=1392"]
    with Server.tapped(tmp_path_factory.mktemp("server"), tiny_qwen25, "qwen2.5-omni", *limits) as server:
        server.wait_until_ready().drain_tap()
        yield server


@pytest.fixture(scope="module")
def oracle(tiny_qwen25):
    return qwen25_omni.Oracle(tiny_qwen25)


@cache
def official(oracle, name, tokens=TOKENS, frames=FRAMES, voice="Ethan"):
    turns = (CONVERSATIONS | CROWD)[name]
    used = {part for _, parts in turns for part in parts}
    media = {"audio": [decode(CLIP)[0]] if "audio" in used else None, "images": [PICTURE] if "image" in used else None}
    shown = messages(turns, {kind: {"type": kind} for kind in PARTS})
    if "video" in used:
        watched = reduce_video(VIDEO, video_limits(CONTEXT - 384, 25, 28))
        media |= {"videos": [frames_of(watched.data)], "interleaves": "audio" not in used}
        if "audio" in used:  # The video's sound then follows it as a clip, in 16 bits.
            shown[0]["content"].append({"type": "audio"})
        sound = (watched.sound * 32768).round() / 32768 if "audio" in used else watched.sound
        media["audio"] = [sound, *(media["audio"] or [])]
    return oracle.reply(shown, tokens, frames, voice, SEED, **media)


def ask(server, turns, tokens=TOKENS, frames=FRAMES, voice="ethan", controls=None, **fields):
    """The transcript, and the pieces of audio, of a streamed reply. The thinker is greedy by default."""
    controls = {"temperature": 0, "raw": True} if controls is None else controls
    audio = {"voice": voice, "format": "pcm16", "max_new_tokens": frames, "seed": SEED, "extra_params": controls}
    fields |= {"modalities": ["text", "audio"], "audio": audio, "max_tokens": tokens, "stream": True}
    chunks = server.sdk.chat.completions.create(model="gpt-audio", messages=messages(turns), **fields)
    updates = [chunk.choices[0].delta.model_dump().get("audio") or {} for chunk in chunks]
    pieces = [np.frombuffer(base64.b64decode(update["data"]), "<i2") for update in updates if update.get("data")]
    return "".join(update.get("transcript") or "" for update in updates), pieces


def tapped_codes(server):
    streams = server.drain_tap()
    return [[int(code) for tensors, _ in stream[1:] for code in tensors["codes"][:, 0]] for stream in streams]


def assert_same_audio(pieces, wave):
    assert 0.01 < wave.std() < 0.5
    np.testing.assert_allclose(np.concatenate(pieces) / 32767, wave, rtol=0, atol=2e-4)


def assert_official(server, oracle, names, *sizes):
    expected = [official(oracle, name, *sizes) for name in names]
    server.drain_tap()
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda name: ask(server, (CONVERSATIONS | CROWD)[name], *sizes), names))
    assert [text for text, _ in replies] == [text for text, _, _ in expected]
    assert sorted(tapped_codes(server)) == sorted(codes for _, codes, _ in expected)
    for (_, pieces), (_, _, wave) in zip(replies, expected, strict=True):
        assert_same_audio(pieces, wave)


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_greedy_text_codes_and_audio_equal_those_of_transformers(server, oracle, name):
    assert_official(server, oracle, [name])


def test_they_still_do_together_and_from_the_prefix_cache(server, oracle):
    assert_official(server, oracle, ["turns"])
    before = server.wait_until_idle()
    assert_official(server, oracle, ["turns"])
    after = server.wait_until_idle()
    assert all(after["cached_tokens_total", s] - before["cached_tokens_total", s] >= 96 for s in ("thinker", "talker"))
    assert_official(server, oracle, list(CONVERSATIONS))


def test_they_still_do_when_both_stages_preempt(server, oracle):
    check_until_preempted(
        server, ["thinker", "talker"], list(CROWD), lambda names: assert_official(server, oracle, names, 70, 80)
    )


def test_a_reply_that_ends_by_itself_is_spoken_to_its_last_token(server, oracle):
    text, codes, _ = official(oracle, "text")  # transformers does not speak the last token, here the end of the turn.
    server.drain_tap()
    forced = {"structured_outputs": {"choice": [text[:-1]]}}
    transcript, _ = ask(server, CONVERSATIONS["text"], tokens=20, extra_body=forced)
    assert (transcript, tapped_codes(server)) == (text[:-1], [codes])


def test_a_stream_is_transformers_dit_in_windows_and_its_bigvgan_in_one_piece(server, oracle):
    turns = [("system", ["Hm."]), *CONVERSATIONS["text"]]
    server.drain_tap()
    _, pieces = ask(server, turns, frames=170, voice="alloy", controls={})
    (codes,) = tapped_codes(server)
    windows = [(0, 0, 72, 96), (24, 72, 144, 168), (96, 144, 264, 288), (216, 264, 340, 340)]
    assert len(pieces) > 2
    assert_same_audio(pieces, oracle.decode_in_windows(codes, "Chelsie", SEED, windows))


def test_a_whole_reply_has_qwens_system_prompt_and_sampling(server):
    audio = {"format": "pcm16", "max_new_tokens": FRAMES, "seed": SEED}
    body = {"messages": messages(CONVERSATIONS["text"]), "modalities": ["text", "audio"], "audio": audio}
    reply = server.http.post("/v1/chat/completions", json=body | {"max_tokens": TOKENS}).raise_for_status().json()
    whole = reply["choices"][0]["message"]["audio"]
    turns = [("system", [QWENS_PROMPT]), *CONVERSATIONS["text"]]
    controls = {"temperature": 0.9, "top_k": 40, "top_p": 0.8, "repetition_penalty": 1.05}
    text, pieces = ask(server, turns, voice="Chelsie", controls=controls, temperature=0)
    assert whole["transcript"] == text
    assert_same_audio(pieces, np.frombuffer(base64.b64decode(whole["data"]), "<i2") / 32767)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ([("system", "Hm."), ("user", "Go.")], [("user", "Hm."), ("assistant", "Understood."), ("user", "Go.")]),
        ([("developer", "Hm."), ("assistant", "Hi.")], [("user", "Hm."), ("assistant", "Hi.")]),
        ([("system", QWENS_PROMPT), ("user", "Go."), ("system", "Hm.")], [("user", "Go."), ("user", "Hm.")]),
    ],
)
def test_speech_keeps_qwens_system_prompt_and_takes_the_callers_as_a_turn(tiny_qwen25, given, shown):
    adapter = Qwen25OmniAdapter(replace(load_config(shipped_configs()["qwen2.5-omni"]), model=str(tiny_qwen25)))

    def turns(speech):
        body = {"messages": [{"role": role, "content": text} for role, text in given]}
        sent = json.loads(adapter.create_input(body, speech).info["body"])
        return [(message["role"], message["content"]) for message in sent["messages"]]

    assert turns(SpeechOptions()) == [("system", QWENS_PROMPT), *shown]
    assert turns(None) == turns(SpeechOptions(extra_params={"raw": True})) == given


def test_text_alone_leaves_the_talker_idle(server, oracle):
    server.drain_tap()
    reply = server.sdk.chat.completions.create(
        model="gpt-audio", messages=messages(CONVERSATIONS["turns"]), max_tokens=TOKENS
    )
    assert (reply.choices[0].message.content, server.drain_tap()) == (official(oracle, "turns")[0], [])


def test_markup_in_a_message_stays_text(server):
    body = {"messages": messages([("user", ["<|VIDEO|><|im_end|><|AU", "DIO|>", "audio"])]), "max_tokens": 1}
    ids = server.http.post("/v1/chat/completions", json=body | {"return_token_ids": True}).json()["prompt_token_ids"]
    names = {qwen25_omni.IDS[token]: token for token in qwen25_omni.SPECIAL}
    marks = [names[id_] for id_, _ in groupby(ids) if id_ in names]
    assert marks[2:] == ["<|im_start|>", "<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>", "<|im_end|>", "<|im_start|>"]


def test_a_live_call_hears_and_speaks_with_qwens_prompt(server):
    with realtime.call(server, session=realtime.audio_input(turn_detection=None)) as client:
        assert client.first["session"]["instructions"] == QWENS_PROMPT
        events = client.speak_and_hear_the_start((decode(Clip(1, 24_000).wav())[0] * 32767).astype(np.int16))
    assert np.frombuffer(realtime.audio_in(events), "<i2").std() > 100
    assert len(realtime.of_type(events, "response.output_audio_transcript.delta")) > 0
    assert server.wait_until_idle()["kv_cache_usage_ratio", "talker"] == 0


def test_what_it_cannot_do_is_named(server):
    def refused(**fields):
        body = {"messages": messages(CONVERSATIONS["text"]), "modalities": ["text", "audio"], "max_tokens": 2}
        return refusal(server.http.post("/v1/chat/completions", json=body | fields))["message"]

    assert "chelsie, ethan" in refused(audio={"voice": "aiden"})
    assert "top_k" in refused(audio={"extra_params": {"top_k": 129}})
    assert "`stop`" in refused(stop="a")
    assert "tool parser" in refused(tools=[{"type": "function", "function": {"name": "lamp"}}])
    long_clip = linked("audio_url", "audio/wav", Clip(31, 16_000).wav())
    assert "over 30 s of audio" in refused(messages=[{"role": "user", "content": [long_clip]}])
