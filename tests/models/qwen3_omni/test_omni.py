"""A tiny Qwen3-Omni through HTTP and the real vLLM, against transformers."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from transformers import Qwen3OmniMoeProcessor

from omni_serve.media.video_clips import reduce_video
from omni_serve.media.videos import Sound, encode_video
from omni_serve.models.qwen.videos import video_limits
from omni_serve.tasks.chat.adapter import SPOKEN_STYLE
from tests.oracle.cases import Clip
from tests.support import omni, realtime
from tests.support.audio import decode
from tests.support.diffusion import frames_of, photo
from tests.support.server import Server
from tests.support.wire import refusal

TOKENS, FRAMES = 6, 9
CLIP = Clip(2.3, 16_000).wav()
PICTURE = Image.fromarray(np.random.RandomState(0).randint(0, 256, (96, 160, 3), np.uint8))


def png(picture=PICTURE):
    picture.save(buffer := io.BytesIO(), "png")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def video_part(mp4):
    return {"type": "video_url", "video_url": {"url": "data:video/mp4;base64," + base64.b64encode(mp4).decode()}}


VIDEO = encode_video(
    [np.asarray(photo(96, 64, n)) for n in range(10)], 5, Sound(decode(CLIP)[0][None, :32_000], 16_000)
)
PARTS = {
    "video": video_part(VIDEO),
    "audio": {"type": "input_audio", "input_audio": {"data": base64.b64encode(CLIP).decode(), "format": "wav"}},
    "image": {"type": "image_url", "image_url": {"url": png()}},
}
CONVERSATIONS = {
    "text": [("user", ["Say the river."])],
    "audio": [("system", ["Be quiet."]), ("user", ["audio", "What is this?"])],
    "image": [("user", ["And this?", "image", "Well?"])],
    "video": [("system", ["Hm."]), ("user", ["video", "What now?"]), ("assistant", ["A fox."]), ("user", ["Why?"])],
    "video and audio": [("user", ["video"]), ("assistant", ["A fox."]), ("user", ["audio"])],
    "everything": [("system", ["Hm."]), ("user", ["image"]), ("assistant", ["A voice."]), ("user", ["audio", "So?"])],
}


def messages(name, media):
    return [
        {"role": role, "content": [media.get(p) or {"type": "text", "text": p} for p in parts]}
        for role, parts in CONVERSATIONS[name]
    ]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return omni.write_tiny(tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module")
def expected(checkpoint):
    oracle, replies = omni.Oracle(checkpoint), {}
    for name, turns in CONVERSATIONS.items():
        used = {part for _, parts in turns for part in parts}
        media = {
            "audio": [decode(CLIP)[0]] if "audio" in used else None,
            "images": [PICTURE] if "image" in used else None,
        }
        shown = messages(name, {kind: {"type": kind} for kind in PARTS})
        if "video" in used:
            watched = reduce_video(VIDEO, video_limits(1792 - 384, 13, 32))
            media |= {"videos": [frames_of(watched.data)], "interleaves": "audio" not in used}
            if "audio" in used:  # The video's sound then follows it as a clip, in 16 bits.
                shown[0]["content"].append({"type": "audio"})
            sound = (watched.sound * 32768).round() / 32768 if "audio" in used else watched.sound
            sound = np.pad(sound, (0, -len(sound) % 160))  # vLLM fills the last hop, and transformers drops it.
            media["audio"] = [sound, *(media["audio"] or [])]
        replies[name] = oracle.reply(shown, TOKENS, FRAMES, "chelsie", **media)
        replies[name, "logprobs"] = oracle.first_logprobs(shown, **media)
    return replies


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    # Prompts, and the media in them, take several steps.
    limits = (
        "*.max_context=1792",
        "*.max_step_tokens=24",
        "*.max_concurrency=4",
        "*.dtype=float32",
    )
    with Server.tapped(tmp_path_factory.mktemp("server"), checkpoint, "qwen3-omni", *limits) as server:
        server.wait_until_ready().drain_tap()
        yield server


def ask(server, name):
    official = {"temperature": 0, "raw": True}
    audio = {"voice": "Chelsie", "format": "pcm16", "max_new_tokens": FRAMES, "extra_params": official}
    fields = {"modalities": ["text", "audio"], "audio": audio, "temperature": 0, "max_tokens": TOKENS, "stream": True}
    chunks = server.sdk.chat.completions.create(model="gpt-audio", messages=messages(name, PARTS), **fields)
    updates = [chunk.choices[0].delta.model_dump().get("audio") or {} for chunk in chunks]
    pieces = [base64.b64decode(update["data"]) for update in updates if update.get("data")]
    assert len(pieces) > 1
    return "".join(update.get("transcript") or "" for update in updates), np.frombuffer(b"".join(pieces), "<i2") / 32767


def assert_official(server, names, expected):
    server.drain_tap()
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda name: ask(server, name), names))
    assert [text for text, _ in replies] == [expected[name][0] for name in names]
    tapped = [np.concatenate([tensors["codes"] for tensors, _ in payloads]).tolist() for payloads in server.drain_tap()]
    assert sorted(tapped) == sorted(expected[name][1] for name in names)
    for name, (_, wave) in zip(names, replies, strict=True):
        assert (len(wave), wave.std() > 0.01) == (FRAMES * 1920 - 555, True)
        np.testing.assert_allclose(wave, expected[name][2], rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_greedy_text_codes_and_audio_equal_those_of_transformers(server, expected, name):
    assert_official(server, [name], expected)


def test_steps_that_cut_through_a_video_and_its_sound_keep_each_token_in_place(server, expected):
    body = {"messages": messages("video", PARTS), "max_tokens": 1, "logprobs": True, "top_logprobs": 5}
    (token,) = server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["logprobs"]["content"]
    logprobs = [one["logprob"] for one in token["top_logprobs"]]
    np.testing.assert_allclose(logprobs, expected["video", "logprobs"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("count", [1, 5])
def test_top_logprobs_are_the_likeliest_tokens_in_order_whichever_is_drawn(server, expected, count, stream):
    fields = {"max_tokens": 1, "logit_bias": {"40": 100}, "logprobs": True, "top_logprobs": count, "stream": stream}
    reply = server.sdk.chat.completions.create(model="gpt-audio", messages=messages("text", PARTS), **fields)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    (drawn,) = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    likeliest = expected["text", "logprobs"]
    assert drawn.logprob < likeliest[-1] - 0.1
    np.testing.assert_allclose([one.logprob for one in drawn.top_logprobs], likeliest[:count], rtol=0, atol=1e-4)


def test_they_still_do_together_and_from_the_prefix_cache(server, expected):
    assert_official(server, ["everything"], expected)
    before = server.wait_until_idle()["cached_tokens_total", "thinker"]
    assert_official(server, list(CONVERSATIONS), expected)
    assert server.wait_until_idle()["cached_tokens_total", "thinker"] - before >= 64


def test_a_later_turn_reuses_the_cache_of_the_earlier_ones(server):
    def answer(turns):
        audio = {"format": "pcm16", "max_new_tokens": 2}
        body = {"messages": turns, "modalities": ["text", "audio"], "audio": audio, "max_tokens": TOKENS}
        return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()

    turns = [{"role": "user", "content": [{"type": "text", "text": "Listen."}, PARTS["audio"], PARTS["image"]]}]
    first = answer(turns)
    turns += [{"role": "assistant", "audio": {"id": first["choices"][0]["message"]["audio"]["id"]}}]
    before = server.wait_until_idle()["cached_tokens_total", "talker"]
    usage = answer([*turns, {"role": "user", "content": "And then?"}])["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"] // 16 * 16
    # The talker reads only the user's turns. The clip alone is 30 positions.
    assert server.wait_until_idle()["cached_tokens_total", "talker"] - before >= 32


def test_text_alone_leaves_the_talker_idle_and_can_call_a_tool(server, expected):
    server.drain_tap()
    create, fields = server.sdk.chat.completions.create, {"model": "gpt-audio", "temperature": 0}
    assert (
        create(messages=messages("audio", PARTS), max_tokens=TOKENS, **fields).choices[0].message.content
        == expected["audio"][0]
    )
    server.wait_until_idle()
    assert server.drain_tap() == []

    # Random weights must be made to write a call. vLLM's parser then has to find it.
    written = '<tool_call>{"name":"lamp","arguments":{"on":true}}</tool_call>'
    fields |= {"tools": [{"type": "function", "function": {"name": "lamp", "parameters": {"type": "object"}}}]}
    fields |= {"messages": messages("text", PARTS), "extra_body": {"structured_outputs": {"choice": [written]}}}
    for spoken in ({}, {"modalities": ["text", "audio"], "audio": {"max_new_tokens": 2}}):
        (call,) = create(**fields, **spoken).choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("lamp", {"on": True})


def test_the_prompt_is_that_of_transformers_with_tools_and_their_results(server, checkpoint):
    tools = [{"type": "function", "function": {"name": "lamp", "description": "Light.", "parameters": {}}}]
    turns = [{"role": "user", "content": "Light?"}, {"role": "tool", "tool_call_id": "a", "content": "On."}]
    body = {"messages": turns, "tools": tools, "max_tokens": 1, "return_token_ids": True}
    prompt = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["prompt_token_ids"]
    processor = Qwen3OmniMoeProcessor.from_pretrained(checkpoint)
    text = processor.apply_chat_template(turns, tools=tools, add_generation_prompt=True, tokenize=False)
    assert processor.decode(prompt) == text


def test_a_tools_costly_schema_is_told_the_limit(server):
    schema = {"type": "object", "properties": {f"p{number}": {"type": "string"} for number in range(10_000)}}
    tools = [{"type": "function", "function": {"name": "lamp", "parameters": schema, "strict": True}}]
    body = {"messages": messages("text", PARTS), "tools": tools, "tool_choice": "required"}
    assert "`tools` takes over" in refusal(server.http.post("/v1/chat/completions", json=body))["message"]


def speak(server, turns, **fields):
    """The length of the thinker's prompt, and the talker's codes, for a reply that is always the same word."""
    audio = {"max_new_tokens": FRAMES, "extra_params": {"temperature": 0}}
    body = {"messages": turns, "modalities": ["text", "audio"], "audio": audio, "max_tokens": 3}
    body |= {"logit_bias": {omni.IDS["a"]: 100}}
    server.drain_tap()
    reply = server.http.post("/v1/chat/completions", json=body | fields).raise_for_status().json()
    assert reply["choices"][0]["message"]["audio"]["transcript"] == "aaa"
    (payloads,) = server.drain_tap()
    return reply["usage"]["prompt_tokens"], np.concatenate([tensors["codes"] for tensors, _ in payloads]).tolist()


def test_the_talker_does_not_read_the_templates_empty_thought(server):
    turns = [{"role": "system", "content": "Hm."}, *messages("text", PARTS)]
    tokens, codes = speak(server, turns)
    more_tokens, same_codes = speak(server, turns, chat_template_kwargs={"enable_thinking": False})
    assert (more_tokens > tokens, same_codes) == (True, codes)


def test_a_spoken_reply_without_a_system_prompt_gets_ours(server):
    turns = messages("text", PARTS)
    assert speak(server, turns) == speak(server, [{"role": "system", "content": SPOKEN_STYLE}, *turns])


def test_the_thinker_samples_as_qwen_does(server):
    def write(**sampling):
        body = {"messages": messages("text", PARTS), "max_tokens": 12, "seed": 1} | sampling
        return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]

    assert write() == write(temperature=0.6, top_p=0.95, top_k=20) != write(temperature=1, top_p=1, top_k=0)


def test_a_clip_may_fill_the_context_and_a_longer_one_is_told_the_limit(server):
    def hear(seconds):
        clip = {"data": base64.b64encode(Clip(seconds, 16_000).wav()).decode(), "format": "wav"}
        turns = [{"role": "user", "content": [{"type": "input_audio", "input_audio": clip}]}]
        return server.http.post("/v1/chat/completions", json={"messages": turns, "max_tokens": 1}, timeout=300)

    # That is more tokens than a step or the largest image has, from which vLLM would size its encoder's budget.
    short, long = (hear(seconds).raise_for_status().json()["usage"]["prompt_tokens"] for seconds in (1, 108))
    assert long - short == 107 * 13
    assert "over 108 s of audio" in refusal(hear(109))["message"]


def test_videos_are_held_to_a_length_alone_and_together(server):
    def watch(*lengths):
        videos = [video_part(encode_video([np.zeros((64, 64, 3), np.uint8)] * seconds, 1)) for seconds in lengths]
        body = {"messages": [{"role": "user", "content": videos}], "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=body, timeout=300)

    short, long = (watch(seconds).raise_for_status().json()["usage"]["prompt_tokens"] for seconds in (1, 2))
    assert long - short == 12 * 12
    assert "is longer than 8 seconds" in refusal(watch(9))["message"]
    assert "over 8 s of video" in refusal(watch(5, 4))["message"]


def count_tokens(server, *parts, **fields):
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1} | fields
    return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]["prompt_tokens"]


def test_a_caller_cannot_set_how_media_is_processed(server):
    parts = PARTS["image"], PARTS["audio"]
    fields = {
        "mm_processor_kwargs": {"min_pixels": 400 * 32 * 32},
        "media_io_kwargs": {"audio": {"audio_backend": "one that vLLM would refuse"}},
    }
    assert count_tokens(server, *parts, **fields) == count_tokens(server, *parts)


def test_a_large_image_is_scaled_to_at_most_1280_positions(server):
    large = {"type": "image_url", "image_url": {"url": png(PICTURE.resize((64 * 32, 32 * 32)))}}
    assert count_tokens(server, large) - count_tokens(server, PARTS["image"]) == 50 * 25 - 5 * 3


def test_an_image_may_be_200_times_as_long_as_it_is_wide(server):
    def strip(width):
        return {"type": "image_url", "image_url": {"url": png(PICTURE.resize((width, 2)))}}

    assert count_tokens(server, strip(400))
    body = {"messages": [{"role": "user", "content": [strip(401)]}]}
    message = refusal(server.http.post("/v1/chat/completions", json=body))["message"]
    assert message == "`messages[0].content[0]` has one side over 200 times the other. Crop it."


def test_a_videos_sound_is_heard_beside_a_silent_video(server):
    frames = [np.asarray(photo(96, 64, n)) for n in range(10)]
    silent = video_part(encode_video(frames, 5))
    seconds = len(reduce_video(VIDEO, video_limits(1792 - 384, 13, 32)).sound) / 16_000
    clip = {"type": "audio_url", "audio_url": {"url": Clip(seconds, 16_000).data_url()}}
    assert count_tokens(server, PARTS["video"], silent) == count_tokens(server, silent, clip, silent)


def test_a_live_call_hears_and_speaks(server):
    with realtime.call(server, session=realtime.audio_input(turn_detection=None)) as client:
        events = client.speak_and_hear_the_start((decode(Clip(1, 24_000).wav())[0] * 32767).astype(np.int16))
    assert np.frombuffer(realtime.audio_in(events), "<i2").std() > 100
    assert realtime.of_type(events, "response.output_audio_transcript.delta")
    server.wait_until_idle()


def test_the_text_is_whole_when_the_audio_is_cut_short(server):
    fields = {"model": "gpt-audio", "messages": messages("audio", PARTS), "temperature": 0, "max_tokens": 40}
    written = server.sdk.chat.completions.create(**fields).choices[0].message.content
    spoken = server.sdk.chat.completions.create(**fields, modalities=["text", "audio"], audio={"max_new_tokens": 2})
    assert (spoken.choices[0].message.audio.transcript, spoken.choices[0].finish_reason) == (written, "length")
    assert spoken.usage.completion_tokens_details.audio_tokens == 2


def test_hanging_up_stops_every_stage(server):
    fields = {"modalities": ["text", "audio"], "max_tokens": 400, "stream": True, "extra_body": {"ignore_eos": True}}
    before = server.wait_until_idle()
    with server.sdk.chat.completions.create(model="gpt-audio", messages=messages("text", PARTS), **fields) as stream:
        next(chunk for chunk in stream if (chunk.choices[0].delta.model_dump().get("audio") or {}).get("data"))
    after = server.wait_until_idle()
    assert all(after["steps_total", stage] - before["steps_total", stage] < 100 for stage in ("thinker", "talker"))
    assert after["kv_cache_usage_ratio", "talker"] == 0
    server.drain_tap()


def test_what_it_cannot_do_is_named(server):
    assert "cannot speak a given text" in refusal(server.post({"input": "Hi"}))["message"]
    broken = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}]
    assert "image" in refusal(server.http.post("/v1/chat/completions", json={"messages": broken}))["message"]
    assert [voice["id"] for voice in server.http.get("/v1/audio/voices").json()["voices"]] == [
        "default",
        "chelsie",
        "ethan",
    ]
