import pytest
import torch

from benchmarks.precision.__main__ import measure
from omni_serve.kernels import rotary
from omni_serve.models.fish_s2.talker import Talker
from tests.support import bagel, fish_s2, minimax_h3

pytestmark = pytest.mark.engine


def test_a_fault_in_bfloat16_shows_and_a_failure_spares_the_next_stage(tmp_path, monkeypatch):
    folder = str(fish_s2.write_tiny(tmp_path))

    def reports():
        return {report["stage"]: report for report in measure(folder, ["*.device=cpu"])}

    sound = reports()
    assert sound["reference"]["not_compared"] == "it runs in float32"
    assert sound["talker"]["snr_db"].keys() == {"hidden states, prefill", "hidden states, decode", "logits"}
    assert all(30 < snr < 60 for stage in ("talker", "code2wav") for snr in sound[stage]["snr_db"].values())

    def rotate_twice_as_far(layer, qkv, positions, rotate=rotary.rotary_ref):
        rotate(layer, qkv, 2 * positions if qkv.dtype == torch.bfloat16 else positions)

    with monkeypatch.context() as fault:
        fault.setattr(rotary, "rotary_ref", rotate_twice_as_far)
        assert max(reports()["talker"]["snr_db"].values()) < 20

    def fail_in_bfloat16(self, x, *args, forward=Talker.forward):
        assert x.dtype == torch.float32, "planted"
        return forward(self, x, *args)

    monkeypatch.setattr(Talker, "forward", fail_in_bfloat16)
    failed = reports()
    assert "planted" in failed["talker"]["failed"]
    assert failed["code2wav"]["snr_db"]["samples"] > 30


@pytest.mark.parametrize(
    ("write", "predictions"),
    [
        (bagel.write_tiny, {"first prediction"}),
        (minimax_h3.write_checkpoint, {"prediction of the sample", "prediction of the audio_sample"}),
    ],
    ids=["bagel", "minimax_h3"],
)
def test_a_prediction_in_parts_is_compared_with_the_weights_offloaded(tmp_path, write, predictions):
    *_, report = measure(str(write(tmp_path)), ["*.device=cpu"], max_bytes=0)
    assert "failed" not in report
    assert all(20 < report["snr_db"][name] < 70 for name in predictions)
