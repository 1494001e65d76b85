"""What we add to the model: checks, seeds, budgets, live text and anchors."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from omni_serve.tasks.speech.voice_store import VoiceStore
from tests.oracle.cases import TEXT, Clip
from tests.support.server import eventually
from tests.support.wire import receive, refusal, samples_in, sse, tell, until

GREEDY = {"extra_params": {"temperature": 0}}
CLIP = Clip(1.3).data_url()
CLONES = {
    "x_vector": {"ref_audio": CLIP, "x_vector_only_mode": True},
    "in_context": {"ref_audio": CLIP, "ref_text": "So."},
}


def codes(server):
    return [np.concatenate([tensors["codes"] for tensors, _ in payloads]).tolist() for payloads in server.drain_tap()]


@pytest.mark.parametrize(
    ("name", "fields", "param"),
    [
        ("base", {}, "ref_audio"),
        ("base", {"ref_audio": CLIP}, "ref_text"),
        ("base", {"ref_audio": "data:audio/wav;base64,@@", "ref_text": "So."}, "ref_audio"),
        ("base", {"ref_audio": CLIP, "speaker_embedding": [1.0]}, "speaker_embedding"),
        ("base", {"instructions": "calm"}, "instructions"),
        ("custom_voice", CLONES["in_context"], "ref_audio"),
        ("custom_voice", {"task_type": "Base"}, "task_type"),
        ("custom_voice", {"voice": "nobody"}, "voice"),
        ("custom_voice", {"language": "Sichuan_dialect"}, "language"),
        ("custom_voice", {"extra_params": {"top_q": 1}}, "extra_params.top_q"),
        ("custom_voice", {"extra_params": {"temperature": -1}}, "extra_params.temperature"),
        ("custom_voice", {"max_new_tokens": 500}, "max_new_tokens"),
        ("custom_voice", {"instructions": "x" * 400}, "instructions"),
        ("custom_voice", {"input": "x" * 400, "extra_params": {"raw": True}}, "input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_checkpoint_cannot_do_is_refused_before_any_work(servers, name, fields, param):
    server = servers(name)
    error = refusal(server.post({"input": "Hi"} | fields))
    assert (error["param"], param in error["message"]) == (param, True)
    assert server.drain_tap() == []


def test_a_language_is_the_same_in_any_spelling(servers):
    server = servers("custom_voice")
    # Not streamed, because timing decides a stream's chunks, and they how a sample rounds.
    spoken = [
        server.speak({"input": "Hi", "seed": 1, "max_new_tokens": 4, "stream": False, "language": language}).tobytes()
        for language in ("German", "de", "de_AT", "Deutsch", "en")
    ]
    assert [audio == spoken[0] for audio in spoken] == [True, True, True, True, False]


def test_a_seed_drives_all_16_codes_alone_batched_streamed_and_buffered(servers):
    # The talker reads a token for each frame and cannot end before the text does, so every seed gives six frames.
    server, body = servers("custom_voice"), {"input": "Hi, river.", "non_streaming_mode": False, "max_new_tokens": 6}
    drawn = server.post(body | {"response_format": "pcm"})
    seed, (alone,) = int(drawn.headers["x-seed"]), codes(server)
    with ThreadPoolExecutor() as pool:
        bodies = [body | {"seed": seed}, body | {"seed": seed, "stream": False}, body | {"seed": seed + 1}, body]
        waves = list(pool.map(server.speak, bodies))
    same, others = [], []
    for stream in codes(server):
        (same if stream == alone else others).append(np.array(stream))
    assert (len(same), len(others)) == (2, 2)
    assert all((other != alone).any(0).all() for other in others)
    for wave in waves[:2]:
        np.testing.assert_allclose(wave, np.frombuffer(drawn.content, "<i2"), atol=1)


def test_every_kind_of_reply_tells_that_it_was_cut(servers):
    server, body = servers("custom_voice"), {"input": "Hi", "max_new_tokens": 3, **GREEDY}
    assert server.post(body | {"stream": False}).headers["x-audio-truncated"] == "true"
    assert sse(server.post(body | {"stream_format": "sse"}).text)[-1]["truncated"] is True
    status = server.http.get(f"/v1/audio/speech/{server.post(body).headers['x-request-id']}").json()
    assert (status["status"], status["audio_seconds"]) == ("truncated", 0.24)


def test_runaway_speech_stops_at_a_budget_tied_to_its_text(servers):
    # This prompt runs past 320 frames in the official implementation.
    body = {"input": "Hi, the river.", "voice": "ryan", "stream": False, **GREEDY}
    headers = servers("custom_voice").post(body).headers
    assert (headers["x-output-tokens"], headers["x-audio-truncated"]) == ("126", "true")


def test_speech_is_never_empty_and_never_ends_before_its_text_is_read(servers):
    # This checkpoint often draws the end code early.
    server, body = servers("voice_design"), {"input": "x" * 9, "stream": False, "max_new_tokens": 11}

    def frames(**fields):
        bodies = [body | fields | {"instructions": f"{n}"} for n in range(12)]
        with ThreadPoolExecutor(12) as pool:
            return [int(reply.headers["x-output-tokens"]) for reply in pool.map(server.post, bodies)]

    assert 2 <= min(frames(non_streaming_mode=False, extra_params={"temperature": 0, "raw": True})) < 9
    assert min(frames(non_streaming_mode=False, **GREEDY)) >= 9


def test_usage_counts_the_text_and_the_padded_reference_apart(servers):
    server, body = servers("base"), {"max_new_tokens": 2, "stream_format": "sse", **CLONES["in_context"]}
    short, long = (sse(server.post(body | {"input": text}).text)[-1]["usage"] for text in ("Hi", "Hi, you"))
    # 1.3 seconds and half a second of silence are 23 frames. A byte is a token here.
    assert short["input_token_details"] == {"text_tokens": 5, "audio_tokens": 23}
    assert (short["input_tokens"], long["input_tokens"], long["total_tokens"]) == (28, 33, 35)
    assert [payloads[0][1]["reference_frames"] for payloads in server.drain_tap()] == [23, 23]


def test_usage_counts_live_text_that_was_cut_short(servers):
    with servers("custom_voice").socket() as socket:
        tell(socket, "session.config", split_granularity="token", max_new_tokens=2, **GREEDY)
        tell(socket, "input.text", text="Hi you my")
        assert until(socket, "session.done")[-1]["usage"]["input_tokens"] == len("Hi you")


def test_the_first_chunk_has_the_frames_asked_for(servers):
    body = {"input": "Hi", "max_new_tokens": 7, "initial_codec_chunk_frames": 5, **GREEDY}
    (server := servers("custom_voice")).speak(body)
    assert len(server.drain_tap()[0][0][0]["codes"]) == 5


@pytest.mark.parametrize(
    ("name", "fields"),
    [("custom_voice", {"voice": "ryan"}), ("base", CLONES["x_vector"]), ("base_apart", CLONES["in_context"])],
    ids=["preset", "x_vector", "in_context"],
)
def test_text_fed_token_by_token_gives_the_audio_of_the_whole_text(servers, name, fields):
    server, text = servers(name), "It's 12 o'clock,  Joe; we'll go by the river."
    fields = fields | GREEDY | {"max_new_tokens": 42}
    whole = server.speak({"input": text, "non_streaming_mode": False, **fields})
    with server.socket() as socket:
        tell(socket, "session.config", split_granularity="token", **fields)
        for start in range(0, 33, 3):
            tell(socket, "input.text", text=text[start : start + 3])
        heard = [receive(socket), receive(socket)]  # Sound, while the sentence is unfinished.
        steps = lambda: server.metrics()["steps_total", "talker"]  # noqa: E731
        eventually(lambda: steps() == (time.sleep(0.7) or steps()), "the talker to run out of text")
        tell(socket, "input.text", text=text[33:])
        tell(socket, "input.done")
        heard += until(socket, "session.done")
    assert heard[-1]["total_sentences"] == 1
    first, second = codes(server)
    assert first == second
    np.testing.assert_allclose(samples_in(heard), whole, atol=1)


def test_a_stream_that_is_preempted_while_it_waits_for_text_resumes_exactly(servers):
    server, fields = servers("custom_voice"), {"instructions": "y" * 100, "max_new_tokens": 12, **GREEDY}
    whole = server.speak({"input": "Hi you there", "non_streaming_mode": False, **fields})
    with server.socket() as socket:
        tell(socket, "session.config", split_granularity="token", **fields | {"initial_codec_chunk_frames": 1})
        tell(socket, "input.text", text="Hi you ")
        heard = [receive(socket), receive(socket)]
        # Between them they need more cache than there is. The waiting stream must make way, or nobody could go on.
        rival = {"input": "z" * 270, "max_new_tokens": 4, "seed": 1, "extra_params": {"raw": True}}
        before = server.metrics()["preemptions_total", "talker"]
        assert len(server.speak(rival)) == 4 * 1920
        eventually(lambda: server.metrics()["preemptions_total", "talker"] > before, "the preemption", 10)
        tell(socket, "input.text", text="there")
        tell(socket, "input.done")
        heard += until(socket, "session.done")
    np.testing.assert_allclose(samples_in(heard), whole, atol=1)


def test_later_segments_continue_from_the_first_and_a_designed_voice_from_its_sample(servers):
    server, fields = servers("voice_design"), {"instructions": "A quiet voice.", "stream": False, **GREEDY}
    second = "Hi, the river."

    def after(first):
        server.speak({"input": f"{first}<break/>{second}", **fields})
        return codes(server)

    (_, anchored), (_, otherwise) = after(TEXT[:20]), after(TEXT[:12])
    server.speak({"input": second, **fields})
    assert len({str(anchored), str(otherwise), str(*codes(server))}) == 3

    request_id = server.post({"input": TEXT[:12], "keep_voice": True, **fields}).headers["x-request-id"]
    voice_state = server.http.get(f"/v1/audio/speech/{request_id}").json()["voice_state"]
    server.speak({"input": second, "voice_state": voice_state, **fields})
    assert codes(server)[-1] == otherwise
    voice_state["codes"][0][0] = 10**6
    assert refusal(server.post({"input": second, "voice_state": voice_state, **fields}))["param"] == "voice_state"

    voice = server.sdk.post(
        "/audio/voices", cast_to=httpx.Response, body={"name": "calm", "prompt": "A quiet voice.", "script_hint": "Hi."}
    )
    (sample,) = codes(server)
    assert (voice.json()["type"], VoiceStore(server.voices_dir).read("calm")[0].voice_state) == (
        "prompt",
        {"text": "Hi.", "codes": sample},
    )
    prompts = []
    for extra in ({"instructions": "A quiet voice."}, {"voice": "calm"}):
        before = server.wait_until_idle()["prompt_tokens_total", "talker"]
        server.speak({"input": second, "max_new_tokens": 2, **extra})
        prompts.append(server.wait_until_idle()["prompt_tokens_total", "talker"] - before)
    assert prompts[1] - prompts[0] == len("Hi. ") + len(sample)
    assert server.http.delete("/v1/audio/voices/calm").json()["deleted"]


def test_token_counters_stay_true_under_cache_hits_preemption_and_abort(servers):
    server = servers("custom_voice")
    body = {"input": "Hi", "instructions": "w" * 40, "max_new_tokens": 40, **GREEDY}
    history = [server.metrics()]

    def grew(name):
        return history[-1][name, "talker"] - history[-2][name, "talker"]

    for _ in range(2):
        server.speak(body | {"max_new_tokens": 2})
        history.append(server.wait_until_idle())
    # 45 positions of instruction, 3 of role, 5 of tags, 3 of text and 1 to begin: three whole blocks.
    assert (grew("prompt_tokens_total"), grew("cached_tokens_total"), grew("generated_tokens_total")) == (57, 48, 2)

    with ExitStack() as stack:
        for n in range(5):
            stack.enter_context(server.hanging_request(body | {"instructions": f"{n}" * 45, "stream": False}))
        preempted = history[-1]["preemptions_total", "talker"]
        eventually(
            lambda: history.append(server.metrics()) or history[-1]["preemptions_total", "talker"] > preempted,
            "preemption",
        )
    history.append(server.wait_until_idle())
    for name in ("prompt_tokens_total", "cached_tokens_total", "generated_tokens_total"):
        values = [metrics[name, "talker"] for metrics in history]
        assert values == sorted(values)
    assert history[-1]["prompt_tokens_total", "talker"] - history[2]["prompt_tokens_total", "talker"] == 5 * 62
    assert history[-1]["kv_cache_usage_ratio", "talker"] == 0
