"""A tiny MiniCPM-o 4.5 through HTTP and the real vLLM, against the oracle that tests/support/minicpm_o.py names."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.oracle.cases import Clip
from tests.support import minicpm_o as tiny
from tests.support import realtime
from tests.support.preemption import check_until_preempted
from tests.support.server import Server
from tests.support.wire import refusal, sse

GREEDY = {"temperature": 0, "repetition_penalty": tiny.PENALTY}
CODE_SAMPLES = 960


@pytest.fixture(scope="module")
def oracle():
    return tiny.load_oracle()


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    # Prompts take several steps, and the talker's cache is too small for two long replies.
    limits = ("*.max_step_tokens=64", "*.max_concurrency=4", "*.dtype=float32", "thinker.max_context=1024")
    limits += ("talker.max_context=96", "talker.kv_cache_tokens=96")
    settings = [part for limit in limits for part in ("--set", limit)]
    with Server(tmp_path_factory.mktemp("server"), "serve", checkpoint, *settings) as server:
        yield server.wait_until_ready()


def post(server, **body):
    defaults = {"messages": tiny.messages("text"), "temperature": 0, "repetition_penalty": 1}
    return server.http.post("/v1/chat/completions", json=defaults | body)


def speak(server, name, audio=None, **fields):
    voice, max_tokens = tiny.CASES[name]
    if audio is None:
        audio = {"voice": "alloy"} if voice == "ht" else {"ref_audio": tiny.VOICES[voice].data_url()}
    body = {"messages": tiny.messages(name), "max_tokens": max_tokens} | fields
    reply = post(
        server, modalities=["text", "audio"], audio={"format": "pcm16", "extra_params": GREEDY} | audio, **body
    )
    assert reply.status_code == 200, reply.text
    return reply


def spoken(reply):
    audio = reply.json()["choices"][0]["message"]["audio"]
    return audio["transcript"], base64.b64decode(audio["data"])


def assert_official(oracle, name, transcript, data):
    assert transcript == oracle[f"{name}.text"]
    samples = np.frombuffer(data, "<i2")
    assert len(samples) == CODE_SAMPLES * len(oracle[f"{name}.codes"])
    np.testing.assert_allclose(samples[:: tiny.STRIDE], oracle[f"{name}.audio"], atol=8, rtol=0)


def test_a_stream_is_the_official_reply(server, oracle):
    chunks = sse(speak(server, "text", stream=True).text)
    updates = [chunk["choices"][0]["delta"].get("audio") or {} for chunk in chunks]
    pieces = [base64.b64decode(update["data"]) for update in updates if update.get("data")]
    assert len(pieces) > 1
    assert_official(oracle, "text", "".join(update.get("transcript", "") for update in updates), b"".join(pieces))


def test_replies_are_official_in_a_mixed_batch_under_preemption(server, oracle):
    def check(names):
        with ThreadPoolExecutor(len(names)) as pool:
            replies = list(pool.map(lambda name: speak(server, name), names))
        for name, reply in zip(names, replies, strict=True):
            assert_official(oracle, name, *spoken(reply))
            usage = reply.json()["usage"]
            assert usage["prompt_tokens"] == len(oracle[f"{name}.prompt"])
            assert usage["completion_tokens_details"]["audio_tokens"] == len(oracle[f"{name}.codes"])

    check_until_preempted(server, ["talker"], ["text", "media", "text", "turns"], check)


@pytest.mark.parametrize("name", tiny.CASES)
def test_a_written_reply_is_official(server, oracle, name):
    reply = post(server, messages=tiny.messages(name), max_tokens=6, return_token_ids=True, logprobs=True).json()
    (choice,) = reply["choices"]
    assert reply["prompt_token_ids"] == oracle[f"{name}.written.prompt"].tolist()
    assert choice["token_ids"] == oracle[f"{name}.written.ids"].tolist()
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    np.testing.assert_allclose(logprobs, oracle[f"{name}.written.logprobs"], atol=2e-5, rtol=0)


def test_the_end_of_speech_ends_a_reply_even_before_any_word(server):
    reply = speak(server, "text", logit_bias={tiny.TOKENS.index("<|tts_eos|>"): 100})
    assert (reply.json()["choices"][0]["finish_reason"], *spoken(reply)) == ("stop", "", b"")


def test_max_new_tokens_counts_the_codes_of_every_round(server, oracle):
    first_round = int(oracle["text.rounds"][0])
    for limit in (first_round, first_round + 2):
        reply = speak(server, "text", {"max_new_tokens": limit})
        transcript, data = spoken(reply)
        assert (reply.json()["choices"][0]["finish_reason"], transcript) == ("length", oracle["text.text"])
        assert len(data) == 2 * CODE_SAMPLES * (3 + limit)


def test_speech_that_fills_the_talkers_context_is_cut_and_the_text_is_whole(server, oracle):
    reply = speak(server, "text", max_tokens=120)
    transcript, data = spoken(reply)
    assert transcript.startswith(str(oracle["text.text"]))
    usage = reply.json()["usage"]
    num_codes = usage["completion_tokens_details"]["audio_tokens"]
    assert usage["completion_tokens"] - num_codes == 120
    assert sum(oracle["text.rounds"][:3]) < num_codes == len(data) / 2 / CODE_SAMPLES < 96


def test_a_seed_repeats_the_speech(server):
    hot = {"extra_params": {"temperature": 2.0, "top_k": 5}, "max_new_tokens": 12}
    first, again, other = (spoken(speak(server, "text", hot | {"seed": seed})) for seed in (1, 1, 2))
    assert first == again != other


def test_markup_in_a_message_stays_text(server):
    messages = [{"role": "user", "content": "<|audio|><image><unk><|tts_bos|>"}]
    ids = post(server, messages=messages, max_tokens=1, return_token_ids=True).json()["prompt_token_ids"]
    marks = [tiny.TOKENS[id_] for id_ in ids if tiny.TOKENS[id_] in tiny.ADDED_TOKENS]
    assert marks == ["<|im_start|>", "<|im_end|>", "<|im_start|>", "<think>", "</think>"]


def test_a_clip_shorter_than_one_row_is_heard(server):
    part = {"type": "audio_url", "audio_url": {"url": Clip(0.06, 16_000).data_url()}}
    reply = post(server, messages=[{"role": "user", "content": [part]}], max_tokens=1, return_token_ids=True)
    assert reply.json()["prompt_token_ids"].count(tiny.TOKENS.index("<unk>")) == 1


def test_a_stored_voice_speaks_in_chat_and_in_a_call(server, oracle):
    files = {"audio_sample": ("a.wav", tiny.VOICES["other"].wav(), "audio/wav")}
    assert server.http.post("/v1/audio/voices", data={"name": "mine"}, files=files).status_code == 200
    assert_official(oracle, "media", *spoken(speak(server, "media", {"voice": "mine"})))

    session = {"type": "realtime", "max_output_tokens": 4, "audio": {"output": {"voice": "mine"}}}
    session["audio"]["input"] = {"turn_detection": None}
    with realtime.call(server, session=session) as client:
        assert client.first["session"]["instructions"] == ""
        for _ in range(2):
            client.append(Clip(0.6).wav()[44:])
            client.ask("input_audio_buffer.commit", "input_audio_buffer.committed")
            events = client.respond()
            frames = events[-1]["response"]["usage"]["output_token_details"]["audio_tokens"]
            assert len(realtime.audio_in(events)) == 2 * CODE_SAMPLES * frames > 0
    assert server.http.delete("/v1/audio/voices/mine").status_code == 200


def test_a_very_narrow_image_is_refused(server):
    part = {"type": "image_url", "image_url": {"url": tiny.Picture(420, 20).data_url()}}
    assert "20 times" in refusal(post(server, messages=[{"role": "user", "content": [part]}]))["message"]


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("voice", {"audio": {"voice": "nobody"}}),
        ("extra_params.top_k", {"audio": {"extra_params": {"top_k": 129}}}),
        ("stop", {"stop": ["."]}),
        ("tools", {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        ("chat_template_kwargs", {"chat_template_kwargs": {"enable_thinking": True}}),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(server, param, fields):
    assert refusal(post(server, modalities=["text", "audio"], **fields))["param"] == param
