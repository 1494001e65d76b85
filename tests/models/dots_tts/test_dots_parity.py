"""Through HTTP and the real engine, raw output equals that of dots-tts 0.3.1. See `tests/oracle/dots_tts_runtime.py`.

The server caches the DiT's keys and decodes each stream in chunks. The oracle recomputes them, and decodes it whole.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from omni_serve.models.dots_tts.fields import from_codes
from tests.models.dots_tts import cases
from tests.support import dots_tts as tiny
from tests.support.families import FAMILIES
from tests.support.preemption import check_until_preempted
from tests.support.server import Server
from tests.support.wire import refusal

ORACLE = dict(np.load(cases.EXPECTED))
TOLERANCE = 1e-4
"""Latents have a deviation of about 2, and the waveform of about 0.04. Both are rounded to steps of 3e-5."""

on_mf = pytest.mark.parametrize("family_server", ["dots_tts"], indirect=True)


@pytest.fixture(scope="module")
def soar_server(tmp_path_factory):
    """The family's shared server has the MeanFlow checkpoint. This one has guidance, and ten steps."""
    folder = tmp_path_factory.mktemp("soar")
    checkpoint = tiny.write_tiny(folder / "checkpoint", "soar")
    settings = (*FAMILIES["dots_tts"].settings, "talker.max_context=160", "talker.kv_cache_tokens=160")
    with Server.tapped(folder, checkpoint, "dots-tts", *settings) as server:
        server.wait_until_ready().wait_until_idle()
        server.drain_tap()
        yield server


def assert_matches_oracle(server, variant, names, **fields):
    """Sends the cases at once. Returns how much the talker's counters grew."""
    before = server.metrics()
    with ThreadPoolExecutor(len(names)) as pool:
        waves = list(pool.map(lambda name: server.speak(cases.body(cases.CASES[variant][name]) | fields), names))
    tapped = [from_codes(np.concatenate([tensors["codes"] for tensors, _ in stream])) for stream in server.drain_tap()]
    for name, wave in zip(names, waves, strict=True):
        expected = ORACLE[f"{variant}.{name}.latents"]
        nearest = np.argmin([np.abs(latents[0] - expected[0]).max() for latents in tapped])
        latents = tapped.pop(nearest)
        np.testing.assert_allclose(latents, expected, rtol=0, atol=TOLERANCE)
        assert len(wave) == cases.PATCH_SAMPLES * len(expected)
        kept = wave[:: cases.SAMPLE_STEP] / 32767
        np.testing.assert_allclose(kept, ORACLE[f"{variant}.{name}.wave"], rtol=0, atol=TOLERANCE)
    after = server.wait_until_idle()
    return {name: value - before[name, stage] for (name, stage), value in after.items() if stage == "talker"}


def alone(server, variant):
    for name in cases.CASES[variant]:
        assert_matches_oracle(server, variant, [name])


def in_a_mixed_batch(server, variant):
    grew = assert_matches_oracle(server, variant, ["growing", *cases.CASES[variant]], stream=False)
    assert grew["step_items_total"] > 1.2 * grew["steps_total"]


def under_preemption(server, variant):
    names = ["cloned", *["growing"] * (3 if variant == "soar" else 5)]
    check_until_preempted(
        server, ["talker"], names, lambda batch: assert_matches_oracle(server, variant, batch, stream=False)
    )


@on_mf
@pytest.mark.parametrize("check", [alone, in_a_mixed_batch, under_preemption])
def test_mf(family_server, check):
    check(family_server, "mf")


@pytest.mark.parametrize("check", [alone, in_a_mixed_batch, under_preemption])
def test_soar(soar_server, check):
    check(soar_server, "soar")


@on_mf
def test_speech_that_ends_itself_keeps_its_last_patch_and_usage_leaves_out_the_redrawn_one(family_server):
    for name, is_cut in (("ends", False), ("cloned_brief", False), ("cloned", True)):
        case = cases.CASES["mf"][name]
        num_patches = len(ORACLE[f"mf.{name}.latents"])
        assert (num_patches == case["max_new_tokens"]) == is_cut
        headers = family_server.post(cases.body(case) | {"stream": False}).headers
        assert (headers["x-output-tokens"], headers["x-audio-truncated"]) == (str(num_patches), str(is_cut).lower())


@on_mf
def test_a_speaker_embedding_gives_the_speech_of_its_clip(family_server):
    body = cases.body(cases.CASES["mf"]["speaker_only"]) | {"ref_audio": None, "x_vector_only_mode": None}
    embedding = ORACLE["mf.speaker_only.speaker_embedding"].tolist()
    assert_matches_oracle(family_server, "mf", ["speaker_only"], **body, speaker_embedding=embedding)
    assert refusal(family_server.post(body | {"speaker_embedding": embedding[1:]}))["param"] == "speaker_embedding"
