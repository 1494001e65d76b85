import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import omni_serve
from tests.support import plugins, puppet
from tests.support.audio import decode
from tests.support.puppet import sound
from tests.support.server import ROOT

pytestmark = pytest.mark.engine


@pytest.fixture
def model(tmp_path, monkeypatch):
    plugins.install(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "puppet.yaml").write_text(puppet.CONFIG)
    with omni_serve.load(
        tmp_path, stage_config=tmp_path / "puppet.yaml", overrides={"voice.max_concurrency": 2}
    ) as model:
        yield model


def test_speaking_streaming_and_saving(model, tmp_path):
    texts = [f"thread{n} two" for n in range(6)]
    with ThreadPoolExecutor() as pool:
        for text, speech in zip(texts, pool.map(model.speak, texts), strict=True):
            assert (speech.sample_rate, speech.seconds, speech.truncated) == (24_000, 0.5, False)
            assert np.array_equal(speech.samples, sound(text))
    assert [len(samples) for samples in model.stream("one two")] == [6000, 6000]
    progress = []
    report = model.save(
        "one two", tmp_path / "OUT.WAV", sample_rate=8000, on_progress=lambda *now: progress.append(now)
    )
    assert (report.seconds, len(decode((tmp_path / "OUT.WAV").read_bytes())[0]), progress[-1]) == (
        0.5,
        4000,
        ("speaking", 7, 7),
    )
    model.save("one", file := io.BytesIO(), response_format="pcm")
    assert file.getvalue() == sound("one").tobytes()


def test_leaving_a_stream_frees_its_slot(model):
    for _ in range(3):
        stream = model.stream("one " + "slow " * 100)
        next(stream)
        stream.close()
    assert model._manager.models[0].admission.in_flight == 0
    assert model.speak("two").seconds == 0.25


def test_a_failure_keeps_the_file_that_was_there(model, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (path := folder / "speech.mp3").write_bytes(b"earlier")
    with pytest.raises(omni_serve.GenerationError):
        model.save("one fail", path)
    with pytest.raises(omni_serve.InvalidRequestError, match="no option `sped`"):
        model.save("one", path, sped=2)
    assert (list(folder.iterdir()), path.read_bytes()) == ([path], b"earlier")


def test_closing_ends_the_workers(model):
    def workers():
        return [child for child in psutil.Process().children() if "omni_serve.pipeline" in " ".join(child.cmdline())]

    assert len(workers()) == 2  # The stages', and an encoder.
    model.close()
    assert workers() == []
    with pytest.raises(omni_serve.UnavailableError, match="closed"):
        model.speak("one")
