"""Through HTTP and the real engine, against zai-org/GLM-TTS at c5dc7ae with the same random numbers.

A `raw` request is held against the official streaming if it streams, and otherwise against the official script.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.glm_tts import CASES, assert_audio_is, read_oracle
from tests.support.preemption import check_until_preempted

pytestmark = pytest.mark.parametrize("family_server", ["glm_tts"], indirect=True)

ORACLE = read_oracle()


def tapped_codes(server):
    """Each stream's chunks, after the flow's prompt that it opens with."""
    return [[tensors["codes"][:, 0].tolist() for tensors, _ in stream[1:]] for stream in server.drain_tap()]


def assert_matches_oracle(server, requests):
    """Sends each (name, stream) at once. Returns how much the talker's counters grew."""
    before = server.metrics()
    with ThreadPoolExecutor(len(requests)) as pool:
        waves = list(pool.map(server.speak, [CASES[name].body(stream=stream) for name, stream in requests]))
    codes = [np.concatenate(chunks).tolist() for chunks in tapped_codes(server)]
    assert sorted(codes) == sorted(ORACLE[f"{name}/codes"].tolist() for name, _ in requests)
    for (name, stream), wave in zip(requests, waves, strict=True):
        assert len(wave) == ORACLE[f"{name}/chunk_samples"].sum()
        assert_audio_is(wave, ORACLE[f"{name}/{'streamed' if stream else 'whole'}"])
    after = server.wait_until_idle()
    return {name: value - before[name, stage] for (name, stage), value in after.items() if stage == "talker"}


@pytest.mark.parametrize(
    ("name", "stream"), [("three_blocks", True), ("chinese", False), ("short", True), ("cut", False)]
)
def test_alone(family_server, name, stream):
    assert_matches_oracle(family_server, [(name, stream)])


def test_in_a_mixed_batch(family_server):
    grew = assert_matches_oracle(family_server, [("chinese", True), ("short", False), ("cut", True)])
    assert grew["step_items_total"] > 1.2 * grew["steps_total"]


def test_under_preemption(family_server):
    requests = [("three_blocks", False), ("chinese", False), ("cut", True)]
    check_until_preempted(
        family_server, ["talker"], requests, lambda batch: assert_matches_oracle(family_server, batch)
    )


def test_the_first_block_leaves_the_talker_at_once_and_speech_that_is_cut_says_so(family_server):
    family_server.speak(CASES["cut"].body(stream=True))
    assert [list(map(len, chunks)) for chunks in tapped_codes(family_server)] == [[26, 14]]
    for name, is_cut in (("cut", "true"), ("short", "false")):
        assert family_server.post(CASES[name].body(stream=False)).headers["x-audio-truncated"] == is_cut


def test_without_raw_the_talker_and_the_flow_continue_from_silence_after_the_clip(family_server):
    for raw in (True, False):
        family_server.speak(CASES["cut"].body(stream=False, raw=raw) | {"max_new_tokens": 4})
    prompts = [stream[0][0] for stream in family_server.drain_tap()]
    assert [(len(each["reference_codes"]), len(each["reference_mel"])) for each in prompts] == [(25, 50), (30, 60)]
