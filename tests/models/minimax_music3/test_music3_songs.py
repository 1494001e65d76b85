"""Through HTTP and the real engines, against diffusers' pipeline on the same tiny checkpoint."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from omni_serve.bench import load
from omni_serve.bench.target import Target, format_to_measure
from tests.oracle import minimax_music3_cases as cases
from tests.support.audio import decode
from tests.support.server import eventually
from tests.support.wire import receive, refusal, tell

EXPECTED = np.load(cases.EXPECTED)
SHORT = {"input": "La", "instructions": "Folk", "max_new_tokens": 5, "seed": 3}


@pytest.fixture
def server(music3):
    music3.wait_until_idle()
    music3.drain_tap()
    return music3


def request_for(name):
    song = cases.SONGS[name]
    return {
        "input": cases.LYRICS,
        "instructions": cases.CAPTION,
        "seed": song["seed"],
        "max_new_tokens": song["max_frames"],
        "extra_params": {"guidance_scale": song.get("guidance_scale")},
        "response_format": "pcm",
    }


def stereo(data):
    return np.frombuffer(data, "<i2").reshape(-1, 2)


def composed(server):
    """The composer's chunks of each song since the last call, by its seed."""
    return {header["seed"]: [tensors["frames"] for tensors, _ in rest] for (_, header), *rest in server.drain_tap()}


def assert_song(name, chunks_by_seed, reply):
    frames = np.concatenate(chunks_by_seed[cases.SONGS[name]["seed"]])
    codes = frames[:, :8] + [151_674, *[0] * 7]
    np.testing.assert_array_equal(codes, EXPECTED[f"{name}.codes"][1:])  # The first frame is only fed back.
    np.testing.assert_allclose(frames[:: cases.STATE_STRIDE, 8:], EXPECTED[f"{name}.states"], atol=2e-5, rtol=0)
    cases.assert_samples(stereo(reply.content), EXPECTED, name)
    assert reply.headers["x-audio-truncated"] == str(name != "ends_itself").lower()
    assert int(reply.headers["x-output-tokens"]) == len(frames)
    assert int(reply.headers["x-input-tokens"]) == EXPECTED[f"{name}.prompts"].shape[1]


def test_a_long_song_streams_window_by_window_the_samples_of_its_whole_file(server):
    request = request_for("three_windows")
    # A prompt that is found in the prefix cache rounds differently, so both songs must find it there.
    server.post(request | {"max_new_tokens": 1, "seed": 0})
    whole = server.post(request)
    assert_song("three_windows", composed(server), whole)

    with server.stream(request | {"stream_format": "sse"}) as reply:
        *deltas, done = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
    pieces = [base64.b64decode(delta["audio"]) for delta in deltas]
    assert b"".join(pieces) == whole.content
    assert (done["type"], done["truncated"], done["usage"]["output_tokens"]) == ("speech.audio.done", True, 305)
    assert [len(stereo(piece)) // 512 for piece in pieces] == [689 - 258, 689 - 344, 361 - 86]
    # Each window leaves the composer with the first frame that shows it is not the last.
    assert [len(chunk) for chunk in composed(server)[request["seed"]]] == [201, 100, 4]


def test_short_songs_alone_in_a_mixed_batch_and_under_preemption(server):
    """The KV cache has 50 blocks. The six songs need nearly twice that, and their prompts take several steps."""
    names = ["ends_itself", "unguided", "strongly_guided"]
    alone = server.post(request_for("ends_itself"))
    assert_song("ends_itself", composed(server), alone)

    before = server.wait_until_idle()
    others = [SHORT | {"input": f"{n}" * 70, "max_new_tokens": 45, "seed": 100 + n} for n in range(3)]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(server.post, [*others, *map(request_for, names)]))
    chunks = composed(server)
    for name, reply in zip(names, replies[3:], strict=True):
        assert_song(name, chunks, reply)
    after = server.wait_until_idle()
    assert after["preemptions_total", "composer"] > before["preemptions_total", "composer"]
    assert after["kv_cache_usage_ratio", "composer"] == 0


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize(
    ("name", "rate"), [("wav", 44_100), ("flac", 44_100), ("mp3", 44_100), ("aac", 44_100), ("opus", 48_000)]
)
def test_every_format_is_stereo(music3, name, rate, stream):
    exact = stereo(music3.post(SHORT | {"response_format": "pcm"}).content) / 32768
    reply = music3.post(SHORT | {"response_format": name, "stream": stream})
    assert ("content-length" in reply.headers) == (stream is None)
    wave, decoded_rate = decode(reply.content)
    assert (decoded_rate, wave.shape[1]) == (rate, 2)
    assert -0.001 < len(wave) / rate - len(exact) / 44_100 < 0.08  # Lossy codecs pad to whole frames.
    assert (wave[:, 0] - wave[:, 1]).std() > 0.01
    if name in ("wav", "flac"):
        np.testing.assert_array_equal(wave, exact)


@pytest.mark.parametrize("name", ["mulaw", "alaw"])
def test_the_telephone_formats_are_stereo_at_their_own_rate(music3, name):
    reply = music3.post(SHORT | {"response_format": name})
    assert (reply.headers["x-sample-rate"], reply.headers["x-channels"]) == ("8000", "2")
    assert len(reply.content) == pytest.approx(2 * 8000 * 17 * 512 / 44_100, abs=2)


@pytest.mark.parametrize("name", ["pcm", "wav", "mulaw", "flac"])
def test_the_benchmark_counts_a_songs_true_seconds(music3, monkeypatch, name):
    monkeypatch.setattr(load, "apply_load", lambda _, send, *rest: send(0.0))
    target = Target(str(music3.http.base_url), None, SHORT, format_to_measure(name, SHORT))
    (record,) = load.run_share(target, load.Load(clients=1), window=(0, np.inf), seed=0)
    assert record.seconds_in_window == pytest.approx(17 * 512 / 44_100, abs=1 / 8000)


def test_the_licence_and_the_capabilities_are_stated(music3):
    assert 'must display "MiniMax-Music3"' in music3.log.replace('\\"', '"')
    speech = music3.http.get("/v1/models").json()["data"][0]["capabilities"]["speech"]
    stated = [speech[key] for key in ("kind", "sample_rate", "channels", "streams", "follows_scores")]
    assert stated == ["song", 44_100, 2, True, False]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"instructions": None}, "instructions"),
        ({"voice": "alloy"}, "voice"),
        ({"speed": 1.5}, "speed"),
        ({"language": "English"}, "language"),
        ({"ref_audio": "data:audio/wav;base64,AAAA"}, "ref_audio"),
        ({"temperature": 0.5}, "temperature"),
        ({"extra_params": {"top_k": 5}}, "extra_params.top_k"),
        ({"extra_params": {"cot": "full"}}, "extra_params.cot"),
        ({"extra_params": {"guidance_scale": 21}}, "extra_params.guidance_scale"),
        ({"max_new_tokens": 9001}, "max_new_tokens"),
        ({"max_new_tokens": 390}, "max_new_tokens"),
        ({"input": "x" * 400}, "input"),
    ],
)
def test_what_it_cannot_honour_is_named(music3, fields, param):
    error = refusal(music3.post(SHORT | fields))
    assert (error["param"], param in error["message"]) == (param, True)


def test_lyrics_cannot_be_sent_over_the_websocket(music3):
    with music3.socket() as socket:
        tell(socket, "session.config", instructions="Folk", stream_format="audio")
        assert "cannot stream text" in receive(socket)["message"]


def test_hanging_up_frees_both_sequences(server):
    before = server.wait_until_idle()
    with server.hanging_request(request_for("three_windows") | {"stream": True}, request_id="left"):
        eventually(lambda: server.metrics()["kv_cache_usage_ratio", "composer"], "the song to begin")
    after = server.wait_until_idle()
    assert after["steps_total", "vocoder"] == before["steps_total", "vocoder"]
    assert after["kv_cache_usage_ratio", "composer"] == 0
    assert server.http.get("/v1/audio/speech/left").json()["status"] == "cancelled"
