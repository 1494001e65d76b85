"""The networks against the official implementation, FunAudioLLM/CosyVoice at ace7c47, on the tiny checkpoint.

It ran with Matcha-TTS dd9105b, transformers 4.51.3, x-transformers 2.11.24, librosa 0.11.0 and openai-whisper 20250625.
"""

import numpy as np
import pytest
import torch
from torchaudio.functional import resample

from omni_serve.engines.diffusion import packed_graphs
from omni_serve.engines.diffusion.network import Job
from omni_serve.layers.mel import whisper_mel
from omni_serve.models.cosyvoice3.chunks import Chunker
from omni_serve.models.cosyvoice3.clip_cache import ClipCache
from omni_serve.models.cosyvoice3.config import ModelConfig
from omni_serve.models.cosyvoice3.fields import FlowPrompt, Mel
from omni_serve.models.cosyvoice3.flow import Flow
from omni_serve.models.cosyvoice3.reference import Reference
from omni_serve.models.cosyvoice3.vocoder import Vocoder
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.stage import StageContext
from tests.support.cosyvoice3 import CASES, ORACLE, assert_audio_is, noise, samples_of, write_tiny
from tests.support.precision import signal_to_noise
from tests.support.reproducible import on_any_processor
from tests.support.simulated_gpu import simulated_gpu
from tests.support.streams import joined, run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("cosyvoice3"))


def build(network, folder, dtype="float32", streams=4):
    return network(StageContext(folder, "cpu", dtype, max_concurrency=streams, max_batch=1024))


@pytest.fixture(scope="module")
def reference(folder):
    return build(Reference, folder)


@pytest.fixture(scope="module")
def flow(folder):
    return build(Flow, folder)


@pytest.fixture(scope="module")
def vocoder(folder):
    return build(Vocoder, folder)


def flow_prompt(reference, name, *, raw, streamed):
    return FlowPrompt(**reference.encode(samples_of(CASES[name].clip)).pack().tensors, is_raw=raw, is_streamed=streamed)


def flow_input(reference, name, *, raw, streamed, piece):
    codes = ORACLE[f"{name}/{'codes' if raw else 'guarded_codes'}"].astype(np.int64)[:, None]
    pieces = [Codes(codes[start : start + piece]).pack() for start in range(0, len(codes), piece)]
    return [flow_prompt(reference, name, raw=raw, streamed=streamed).pack(), *pieces]


def encode_with_features(folder, samples):
    features = whisper_mel(resample(torch.from_numpy(samples), 24_000, 16_000), 128)
    return build(Reference, folder).encode(samples), features.numpy()


def test_a_clip_is_encoded_as_the_official_front_end_does(folder):
    encoded, features = on_any_processor(encode_with_features, folder, samples_of(CASES["instruct"].clip))
    np.testing.assert_allclose(features[::16], ORACLE["whisper_mel"], atol=1e-5)
    np.testing.assert_array_equal(encoded.reference_codes[:, 0], ORACLE["reference_codes"])
    np.testing.assert_allclose(encoded.reference_mel[::3], ORACLE["reference_mel"], atol=1e-5)
    np.testing.assert_allclose(encoded.speaker_embedding, ORACLE["speaker_embedding"], atol=1e-5)


def test_the_flow_gives_the_official_chunked_mel_wherever_its_jobs_end(reference, flow):
    streams = [
        flow_input(reference, "zero_shot", raw=False, streamed=streamed, piece=piece)
        for streamed, piece in ((True, 1), (True, 80), (False, 1))
    ]
    outputs = run(flow, *streams)
    assert [[len(payload.tensors["mel"]) // 2 for payload in output] for output in outputs] == [
        [18, 25, 25, 22],
        [68, 22],
        [90],
    ]
    for output in outputs:
        np.testing.assert_allclose(joined(output, Mel)[::5, ::3], ORACLE["mel"], atol=2e-5)


def test_the_flows_cuda_graphs_give_the_official_mel_whatever_their_padding_last_held(folder, reference, monkeypatch):
    monkeypatch.setattr(packed_graphs, "BATCH_FRAMES", 16 * packed_graphs.TILE_ROWS)
    monkeypatch.setattr(packed_graphs, "GRAPH_TILES", (5, 16))
    streams = [flow_input(reference, "zero_shot", raw=False, streamed=True, piece=piece) for piece in (1, 80)]
    with simulated_gpu():
        outputs = run(Flow(StageContext(folder, "cuda", "float32", max_concurrency=96, max_batch=8)), *streams)
    for output in outputs:
        np.testing.assert_allclose(joined(output, Mel)[::5, ::3], ORACLE["mel"], atol=2e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cached_clip_spares_its_frames_and_changes_nothing(folder, flow, monkeypatch, device):
    def stream(voice, num_codes, seed, raw=False):
        prompt = FlowPrompt(
            reference_codes=np.random.default_rng(voice).integers(3, 28, (num_codes, 1)),
            reference_mel=noise(f"clip {voice}", (2 * num_codes, 80)).numpy(),
            speaker_embedding=ORACLE["speaker_embedding"],
            is_raw=raw,
            is_streamed=False,
        )
        return [prompt.pack(), Codes(np.random.default_rng(seed).integers(3, 28, (10, 1))).pack()]

    caching = Flow(StageContext(folder, device, "float32", max_concurrency=96, max_batch=8))  # Three tiles of clips.
    predict = caching.denoiser.predict
    tiles = []

    def count_and_predict(jobs):
        tiles.extend(len(job.layout) for job in jobs if job.step == 0)
        return predict(jobs)

    monkeypatch.setattr(caching.denoiser, "predict", count_and_predict)
    for streams, expected in [
        ([stream(1, 77, 10), stream(1, 77, 11), stream(2, 78, 12)], [3, 3, 3]),
        # The third chunk of the clip of 77 codes looks ahead to a generated one.
        ([stream(1, 77, 13), stream(2, 78, 14), stream(2, 78, 14, raw=True), stream(3, 53, 15)], [2, 1, 3, 2]),
        ([stream(3, 53, 16)], [2]),
        ([stream(3, 53, 17), stream(2, 78, 18)], [1, 1]),
    ]:
        tiles.clear()
        for cached, plain in zip(run(caching, *streams), run(flow, *streams), strict=True):
            np.testing.assert_allclose(joined(cached, Mel), joined(plain, Mel), atol=2e-5)
        assert tiles == expected


def test_a_clip_whose_first_job_was_cancelled_is_filled_by_the_next():
    cache = ClipCache(64)
    job = Job(num_steps=1, num_tokens=1)
    cache.find(b"a", 64).jobs.add(job)
    assert cache.find(b"a", 64) is None
    del job
    assert not cache.find(b"a", 64).is_filled


@pytest.mark.parametrize("piece", [1, 5, 12])
def test_the_vocoder_gives_the_official_audio_in_pieces_of_any_size_beside_other_streams(vocoder, piece):
    mel = 2 * noise("mel", (12, 80)).numpy()
    other = [Mel(noise("other", (length, 80)).numpy()).pack() for length in (7, 2)]
    pieces = [Mel(mel[start : start + piece]).pack() for start in range(0, len(mel), piece)]
    _, output = run(vocoder, other, pieces)
    np.testing.assert_allclose(joined(output), 32767 * ORACLE["hift"], atol=0.6)


@pytest.mark.parametrize("piece", [1, 1000])
def test_raw_streams_give_the_official_streams_audio_however_fast_their_codes_come(reference, flow, vocoder, piece):
    mels = run(flow, *(flow_input(reference, name, raw=True, streamed=True, piece=piece) for name in CASES))
    for name, output in zip(CASES, run(vocoder, *mels), strict=True):
        assert_audio_is(joined(output), f"{name}/streamed")


@pytest.mark.parametrize("name", CASES)
def test_a_raw_streams_chunks_end_where_the_official_ones_do(folder, reference, name):
    chunker = Chunker(ModelConfig.read(folder).flow, flow_prompt(reference, name, raw=True, streamed=True))
    ends = {chunker.add(code) for code in ORACLE[f"{name}/codes"].tolist()} - {0}
    # The official vocoder holds back the audio of four codes.
    assert sorted(ends) == (np.cumsum(ORACLE[f"{name}/chunk_samples"])[:-1] // 960 + 4).tolist()


def test_bfloat16_is_close_to_float32(folder, reference, flow, vocoder):
    codes = flow_input(reference, "instruct", raw=False, streamed=False, piece=100)
    (mel,) = run(flow, codes)
    (rounded_mel,) = run(build(Flow, folder, "bfloat16"), codes)
    (audio,) = run(vocoder, mel)
    (rounded_audio,) = run(build(Vocoder, folder, "bfloat16"), mel)
    # bfloat16's eight bits are worth about 50 dB, of which each layer takes a little.
    assert signal_to_noise(joined(rounded_mel, Mel), joined(mel, Mel)) > 35
    assert signal_to_noise(joined(rounded_audio) / 32767, joined(audio) / 32767) > 30
