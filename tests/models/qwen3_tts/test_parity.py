"""Through HTTP and the real vLLM, greedy raw output equals the official implementation's."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.oracle.cases import CASES, LONG, LONG_CLIP, LONG_STRIDE
from tests.support.checkpoints import EXPECTED
from tests.support.preemption import check_until_preempted

OFFICIAL = dict(np.load(EXPECTED / "speech.npz"))
SERVER_NAMES = ["custom_voice", "voice_design", "base", "base_apart"]


def cases_for(server_name):
    return [case for case in CASES if server_name.startswith(case.task)]


def generated_codes(payloads):
    return np.concatenate([tensors["codes"][info["reference_frames"] :] for tensors, info in payloads]).tolist()


def assert_official(server, cases, stride=1, **fields):
    """Sends the cases at once. Returns how much the talker's counters grew."""
    before = server.metrics()
    with ThreadPoolExecutor(len(cases)) as pool:
        waves = list(pool.map(lambda case: server.speak(case.body() | fields), cases))
    tapped = sorted(generated_codes(payloads) for payloads in server.drain_tap())
    assert tapped == sorted(OFFICIAL[f"{case.name}.codes"].tolist() for case in cases)
    for case, wave in zip(cases, waves, strict=True):
        assert len(wave) == 1920 * len(OFFICIAL[f"{case.name}.codes"])
        np.testing.assert_allclose(wave[::stride] / 32767, OFFICIAL[f"{case.name}.wave"] / 32767, rtol=0, atol=1e-3)
    after = server.wait_until_idle()
    assert after["kv_cache_usage_ratio", "talker"] == 0
    return {name: value - before[name, stage] for (name, stage), value in after.items() if stage == "talker"}


@pytest.mark.parametrize(
    ("name", "case"),
    [pytest.param(name, case, id=f"{name}-{case.name}") for name in SERVER_NAMES for case in cases_for(name)],
)
def test_alone(servers, name, case):
    assert_official(servers(name), [case])


@pytest.mark.parametrize("name", SERVER_NAMES)
def test_in_a_mixed_batch(servers, name):
    grew = assert_official(servers(name), cases_for(name), stream=False)
    assert grew["step_items_total"] > 1.5 * grew["steps_total"]


@pytest.mark.parametrize("name", SERVER_NAMES)
def test_under_forced_preemption(servers, name):
    def check(cases):
        grew = assert_official(servers(name), cases, stream=False)
        assert grew["generated_tokens_total"] == sum(len(OFFICIAL[f"{case.name}.codes"]) for case in cases)

    check_until_preempted(servers(name), ["talker"], (cases_for(name) * 4)[:16], check)


def test_past_300_frames_the_stream_equals_one_call_of_the_official_decoder(servers):
    assert len(OFFICIAL["long.codes"]) == 320
    assert_official(servers("custom_voice"), [LONG], stride=LONG_STRIDE)


def test_a_reference_longer_than_the_encoders_nominal_window(servers):
    assert_official(servers("base"), [LONG_CLIP])


def test_the_cases_include_speech_that_ends_itself_and_speech_that_is_cut(servers):
    server, outcomes = servers("voice_design"), set()
    for case in cases_for("voice_design"):
        frames, headers = len(OFFICIAL[f"{case.name}.codes"]), server.post(case.body() | {"stream": False}).headers
        assert headers["x-output-tokens"] == str(frames)
        assert headers["x-audio-truncated"] == ("true" if frames == case.frames else "false")
        outcomes.add(headers["x-audio-truncated"])
    assert outcomes == {"true", "false"}


@pytest.mark.parametrize(("name", "processes"), [("base", 1), ("base_apart", 3)])
def test_the_reference_is_trimmed_by_a_plain_int_wherever_code2wav_runs(servers, name, processes):
    server, (case,) = servers(name), [case for case in CASES if case.name == "in_context"]
    assert len(server.workers) == processes
    wave = server.speak(case.body())
    ((_, info), *_), *_ = server.drain_tap()
    assert type(info["reference_frames"]) is int
    assert info["reference_frames"] == 17  # 1.3 s, rounded up
    assert len(wave) == case.frames * 1920
