"""Through HTTP and the real engine, raw output equals that of mlx-audio 0.6.5, which `tests/oracle/fish_s2.py` ran.

The server decodes each stream in chunks, and the oracle in one piece.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.models.fish_s2 import cases
from tests.support.preemption import check_until_preempted

pytestmark = pytest.mark.parametrize("family_server", ["fish_s2"], indirect=True)

ORACLE = dict(np.load(cases.EXPECTED))
NAMES = list(cases.CASES)


def assert_matches_oracle(server, names, **fields):
    """Sends the cases at once. Returns how much the talker's counters grew."""
    before = server.metrics()
    with ThreadPoolExecutor(len(names)) as pool:
        waves = list(pool.map(lambda name: server.speak(cases.body(name) | fields), names))
    tapped = [np.concatenate([tensors["codes"] for tensors, _ in stream]).tolist() for stream in server.drain_tap()]
    assert sorted(tapped) == sorted(ORACLE[f"{name}.codes"].tolist() for name in names)
    for name, wave in zip(names, waves, strict=True):
        assert len(wave) == 2048 * len(ORACLE[f"{name}.codes"])
        np.testing.assert_allclose(wave[:: cases.SAMPLE_STEP] / 32767, ORACLE[f"{name}.wave"], rtol=0, atol=1e-4)
    after = server.wait_until_idle()
    return {name: value - before[name, stage] for (name, stage), value in after.items() if stage == "talker"}


@pytest.mark.parametrize("name", NAMES)
def test_alone(family_server, name):
    assert_matches_oracle(family_server, [name])


def test_in_a_mixed_batch(family_server):
    grew = assert_matches_oracle(family_server, NAMES, stream=False)
    assert grew["step_items_total"] > 1.5 * grew["steps_total"]


def test_under_preemption(family_server):
    names = (NAMES * 3)[:16]
    check_until_preempted(
        family_server, ["talker"], names, lambda batch: assert_matches_oracle(family_server, batch, stream=False)
    )


def test_the_cases_include_speech_that_ends_itself_and_speech_that_is_cut(family_server):
    is_cut = {name: len(ORACLE[f"{name}.codes"]) == cases.CASES[name]["max_new_tokens"] for name in NAMES}
    for expected in (True, False):
        name = next(name for name in NAMES if is_cut[name] == expected)
        reply = family_server.post(cases.body(name) | {"stream": False})
        assert reply.headers["x-audio-truncated"] == str(expected).lower()
