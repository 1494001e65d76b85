"""Through HTTP and the real vLLM, raw output equals that of SGLang-Omni 0.1.9's modules, given the same noise."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.preemption import check_until_preempted
from tests.support.voxtral_tts import CASES, EXPECTED, STRIDE

pytestmark = pytest.mark.parametrize("family_server", ["voxtral_tts"], indirect=True)

ORACLE = dict(np.load(EXPECTED))


def assert_equals_oracle(server, cases, **fields):
    """Sends the cases at once. Returns how much the talker's counters grew."""
    before = server.metrics()
    with ThreadPoolExecutor(len(cases)) as pool:
        waves = list(pool.map(lambda case: server.speak(case.body() | fields), cases))
    tapped = [np.concatenate([tensors["codes"] for tensors, _ in stream]).tolist() for stream in server.drain_tap()]
    assert sorted(tapped) == sorted(ORACLE[f"{case.name}.codes"].tolist() for case in cases)
    for case, wave in zip(cases, waves, strict=True):
        assert len(wave) == 1920 * len(ORACLE[f"{case.name}.codes"])
        np.testing.assert_allclose(wave[::STRIDE], ORACLE[f"{case.name}.wave"] * 32767, rtol=0, atol=1)
    after = server.wait_until_idle()
    return {name: value - before[name, stage] for (name, stage), value in after.items() if stage == "talker"}


def test_alone_and_streamed(family_server):
    for case in CASES:
        assert_equals_oracle(family_server, [case])


def test_in_a_batch_of_several_voices_and_guidance_scales(family_server):
    grew = assert_equals_oracle(family_server, CASES, stream=False)
    assert grew["step_items_total"] > 1.5 * grew["steps_total"]


def test_under_forced_preemption(family_server):
    cases = [case for case in CASES if len(ORACLE[f"{case.name}.codes"]) > 30] * 4
    check_until_preempted(
        family_server, ["talker"], cases, lambda batch: assert_equals_oracle(family_server, batch, stream=False)
    )


def test_speech_that_ends_itself_is_told_from_speech_that_is_cut(family_server):
    cut, ended = (family_server.post(case.body() | {"stream": False}).headers for case in CASES[:2])
    assert (cut["x-output-tokens"], cut["x-audio-truncated"]) == ("40", "true")
    assert (ended["x-output-tokens"], ended["x-audio-truncated"]) == ("37", "false")
