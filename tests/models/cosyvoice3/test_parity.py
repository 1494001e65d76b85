"""Through HTTP and the real engine, against FunAudioLLM/CosyVoice at ace7c47 with the same uniform numbers.

The oracle's streamed audio differs from its whole audio, and a `raw` request is held against the one that it asks for.
"""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from tests.support.cosyvoice3 import CASES, ORACLE, SILENT_CODES, assert_audio_is, samples_of
from tests.support.preemption import check_until_preempted

pytestmark = pytest.mark.parametrize("family_server", ["cosyvoice3"], indirect=True)

GUARDED_CODES = 90


def tapped_codes(server):
    """Each stream opens with the flow's prompt."""
    return [np.concatenate([tensors["codes"][:, 0] for tensors, _ in s[1:]]).tolist() for s in server.drain_tap()]


def assert_matches_oracle(server, requests):
    """Sends each (name, stream) at once. Returns how much the talker's counters grew."""
    before = server.metrics()
    with ThreadPoolExecutor(len(requests)) as pool:
        waves = list(pool.map(server.speak, [CASES[name].body(raw=True, stream=stream) for name, stream in requests]))
    assert sorted(tapped_codes(server)) == sorted(ORACLE[f"{name}/codes"].tolist() for name, _ in requests)
    for (name, stream), wave in zip(requests, waves, strict=True):
        assert len(wave) == ORACLE[f"{name}/samples"]
        assert_audio_is(wave, f"{name}/{'streamed' if stream else 'whole'}")
    after = server.wait_until_idle()
    return {name: value - before[name, stage] for (name, stage), value in after.items() if stage == "talker"}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_alone(family_server, name, stream):
    assert_matches_oracle(family_server, [(name, stream)])


def test_in_a_mixed_batch(family_server):
    requests = [("zero_shot", True), ("instruct", False), ("instruct", True), ("cross_lingual", True)]
    grew = assert_matches_oracle(family_server, requests)
    assert grew["step_items_total"] > 1.2 * grew["steps_total"]


def test_under_preemption(family_server):
    requests = [("zero_shot", False), ("instruct", False), ("zero_shot", True), ("instruct", True)]
    check_until_preempted(
        family_server, ["talker"], requests, lambda batch: assert_matches_oracle(family_server, batch)
    )


def test_the_talker_sends_its_first_codes_as_soon_as_they_can_be_heard_and_no_sooner(family_server):
    family_server.speak(CASES["instruct"].body(raw=True, stream=True))
    ((_, (first, _), *later),) = family_server.drain_tap()
    kept = [code not in SILENT_CODES for code in first["codes"][:, 0]]
    dropped = sum(not any(kept[end - 6 : end]) for end in range(6, len(kept) + 1))
    # Beyond the official first chunk's audio, the vocoder holds back four codes and the flow looks three ahead.
    assert len(kept) - dropped == ORACLE["instruct/chunk_samples"][0] // 960 + 4 + 3
    assert later


@pytest.mark.parametrize("stream", [True, False])
def test_without_raw_it_cannot_end_too_soon_and_attends_in_chunks_to_the_end(family_server, stream):
    """The oracle ran with every control code banned until its minimum, and with its chunk mask on throughout.

    The text holds a phoneme in brackets, which reading it must leave alone.
    """
    body = CASES["cross_lingual"].body(raw=False, stream=stream) | {"max_new_tokens": GUARDED_CODES}
    wave = family_server.speak(body)
    assert tapped_codes(family_server) == [ORACLE["cross_lingual/guarded_codes"].tolist()]
    assert len(ORACLE["cross_lingual/guarded_codes"]) > len(ORACLE["cross_lingual/codes"])
    assert_audio_is(wave, "cross_lingual/guarded")


def test_without_raw_the_talker_continues_from_silence_after_the_clip(family_server):
    case = CASES["zero_shot"]
    padded = io.BytesIO()
    soundfile.write(padded, np.pad(samples_of(case.clip), (0, 4800)), 24_000, "FLOAT", format="WAV")
    padded_url = f"data:audio/wav;base64,{base64.b64encode(padded.getvalue()).decode()}"
    for body in (case.body(raw=False, stream=False), case.body(raw=True, stream=False) | {"ref_audio": padded_url}):
        family_server.speak(body | {"max_new_tokens": 10})
    ours, raw_with_padding = tapped_codes(family_server)
    assert ours == raw_with_padding != ORACLE["zero_shot/codes"][:10].tolist()


@pytest.mark.parametrize("controls", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.001}])
def test_each_control_can_make_the_first_draw_greedy(family_server, controls):
    body = CASES["instruct"].body(raw=False, stream=False) | {"max_new_tokens": 1}
    for extra_params in (controls, {"temperature": 5, "top_p": 1}):
        for seed in range(3):
            family_server.speak(body | {"seed": seed, "extra_params": extra_params})
    firsts = [codes[0] for codes in tapped_codes(family_server)]
    assert len(set(firsts[:3])) == 1 < len(set(firsts[3:]))
