"""The networks against the official implementation, zai-org/GLM-TTS at c5dc7ae, on the tiny checkpoint.

It ran on a CPU with transformers 4.57.3, x-transformers 1.42.26 and librosa 0.11.0, and with our random numbers in the
place of torch's. Its streaming got the clip's codes and mel without a batch axis, as its parameters' names ask.
"""

import numpy as np
import pytest
import torch
from torchaudio.functional import resample

from omni_serve.engines.ar.network import SamplingBatch
from omni_serve.engines.diffusion import packed_graphs
from omni_serve.errors import GenerationError
from omni_serve.layers.weights import Weights
from omni_serve.models.glm_tts import files
from omni_serve.models.glm_tts.blocks import GRADUAL_BLOCKS, OFFICIAL_BLOCKS, PlayableCodes, visible_frames
from omni_serve.models.glm_tts.config import FRAME_SAMPLES, SpeechTokenizerConfig
from omni_serve.models.glm_tts.fields import FlowPrompt, MelSpan
from omni_serve.models.glm_tts.flow import Flow
from omni_serve.models.glm_tts.reference import Reference
from omni_serve.models.glm_tts.speech_tokenizer import SpeechTokenizer
from omni_serve.models.glm_tts.talker import Talker
from omni_serve.models.glm_tts.vocoder import Vocoder
from omni_serve.pipeline.messages import Codes
from omni_serve.pipeline.stage import StageContext
from tests.oracle.cases import Clip
from tests.support import glm_tts as tiny
from tests.support.cosyvoice3 import noise, samples_of
from tests.support.precision import signal_to_noise
from tests.support.reproducible import on_any_processor
from tests.support.simulated_gpu import simulated_gpu
from tests.support.streams import joined, run

ORACLE = tiny.read_oracle()
LONG_SEED = 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_tiny(tmp_path_factory.mktemp("glm_tts"))


def build(network, folder, dtype="float32"):
    return network(StageContext(folder, "cpu", dtype, max_concurrency=8, max_batch=16))


@pytest.fixture(scope="module")
def reference(folder):
    return build(Reference, folder)


@pytest.fixture(scope="module")
def flow(folder):
    return build(Flow, folder)


@pytest.fixture(scope="module")
def vocoder(folder):
    return build(Vocoder, folder)


def flow_input(reference, name, *, piece=1000, blocks=OFFICIAL_BLOCKS):
    case = tiny.CASES.get(name, tiny.CASES["three_blocks"])
    codes, seed = (ORACLE[f"{name}/codes"], case.seed) if name in tiny.CASES else (tiny.LONG_CODES[name], LONG_SEED)
    encoded = reference.encode(samples_of(case.clip)).pack().tensors
    codes = codes.astype(np.int64)[:, None]
    pieces = [Codes(codes[start : start + piece]).pack() for start in range(0, len(codes), piece)]
    return [FlowPrompt(**encoded, seed=seed, block_sizes=list(blocks)).pack(), *pieces]


def whole_span(mel):
    return MelSpan(mel=mel, start=0, stop=len(mel) * FRAME_SAMPLES, fade=0)


def encode(folder, samples):
    return build(Reference, folder).encode(samples)


def test_a_clip_is_encoded_as_the_official_front_end_does(folder):
    encoded = on_any_processor(encode, folder, samples_of(tiny.CASES["three_blocks"].clip))
    np.testing.assert_array_equal(encoded.reference_codes[:, 0], ORACLE["reference_codes"])
    np.testing.assert_allclose(encoded.reference_mel[::3], ORACLE["reference_mel"], atol=1e-5)
    np.testing.assert_allclose(encoded.speaker_embedding, ORACLE["speaker_embedding"], atol=1e-5)


@pytest.mark.parametrize("variant", tiny.WHISPER_VARIANTS)
def test_the_speech_tokenizer_honours_each_variant_of_its_config(folder, variant):
    config = SpeechTokenizerConfig.from_values(tiny.TINY_WHISPER | tiny.WHISPER_VARIANTS[variant], folder)
    tokenizer = SpeechTokenizer(Weights.open(folder / files.SPEECH_TOKENIZER_WEIGHTS, "cpu", "float32"), config)
    clip = Clip(30.13 if variant == "plain" else 1.77)  # The first takes two windows.
    codes = tokenizer(resample(torch.from_numpy(samples_of(clip)), 24_000, 16_000))
    np.testing.assert_array_equal(codes, ORACLE[f"whisper/{variant}"])


@pytest.mark.parametrize(("reference_codes", "frames"), tiny.MASKS)
def test_a_stream_attends_as_the_official_one_does(reference_codes, frames):
    np.testing.assert_array_equal(
        visible_frames(frames, reference_codes, OFFICIAL_BLOCKS), ORACLE[f"visible/{reference_codes}"]
    )


def test_a_resumed_talker_redraws_a_code_only_if_it_was_among_the_last_ten(folder):
    talker = build(Talker, folder)
    greedy_then_last = torch.tensor([[[1, 1, 1, 0], [1, 1, 1, 0.9999]]])

    def draw_after(frames):
        talker.resume(0, None, np.array(frames)[:, None])
        slots = torch.tensor([0])
        batch = SamplingBatch(slots, slots + len(frames), slots > 0, torch.zeros(1), greedy_then_last)
        return talker.sample(noise("hidden", (1, 64)), batch, 0).item()

    likeliest = draw_after([0])
    assert draw_after([likeliest] + [0] * 10) == likeliest != draw_after([0, likeliest] + [0] * 9)


def test_the_flow_gives_the_official_mel_in_one_piece(reference, flow):
    (output,) = run(flow, flow_input(reference, "chinese", piece=30, blocks=()))
    np.testing.assert_allclose(joined(output, MelSpan)[::3, ::5], ORACLE["whole_mel"], atol=2e-5)


@pytest.mark.parametrize(("name", "blocks"), [("long", OFFICIAL_BLOCKS), ("gradual", GRADUAL_BLOCKS)])
def test_a_long_stream_gives_the_official_mel_and_audio_block_by_block(
    reference, flow, vocoder, name, blocks, monkeypatch
):
    """The source's phase sums the pitch, so over 12 seconds the pitch's last bits, which differ between CPUs, add up.

    So the pitch is compared first, and the audio is then made from the oracle's own. The oracle summed it in float64.
    """
    (output,) = run(flow, flow_input(reference, name, piece=7, blocks=blocks))
    spans = [MelSpan.unpack(payload) for payload in output]
    assert [span.stop - span.start for span in spans] == ORACLE[f"{name}/chunk_samples"].tolist()
    for index, span in enumerate(spans):
        np.testing.assert_allclose(span.mel[::5, ::9], ORACLE[f"{name}/mel{index}"], atol=2e-5)

    def oracles_pitch(mel, is_real):
        expected = torch.zeros(len(mel))
        expected[is_real] = torch.from_numpy(pitch_by_length[int(is_real.sum())])
        np.testing.assert_allclose(predict_pitch(mel, is_real), expected, atol=1.25e-4, rtol=0)  # In Hz.
        return expected

    pitch_by_length = {len(span.mel): ORACLE[f"{name}/pitch{index}"] for index, span in enumerate(spans)}
    predict_pitch = vocoder._pitch
    monkeypatch.setattr(vocoder, "_pitch", oracles_pitch)
    tiny.assert_audio_is(joined(run(vocoder, output)[0]), ORACLE[f"{name}/streamed"])


@pytest.mark.parametrize(("name", "blocks"), [("long", OFFICIAL_BLOCKS), ("gradual", GRADUAL_BLOCKS)])
def test_the_talker_counts_as_playable_what_the_official_stream_has_sent(name, blocks):
    count_playable = PlayableCodes(blocks)
    counts = sorted({count_playable(code) for code in tiny.LONG_CODES[name][:, None]} - {0})
    np.testing.assert_allclose(counts, np.cumsum(ORACLE[f"{name}/chunk_samples"])[:-1] / 960, atol=1.01)


def test_streams_whose_codes_come_at_once_share_batches_and_give_the_official_streams(reference, flow, vocoder):
    spans = run(flow, *(flow_input(reference, name) for name in tiny.CASES))
    for name, output in zip(tiny.CASES, run(vocoder, *spans), strict=True):
        tiny.assert_audio_is(joined(output), ORACLE[f"{name}/streamed"])


def test_the_flows_cuda_graphs_change_no_mel_whatever_their_padding_last_held(folder, reference, flow, monkeypatch):
    monkeypatch.setattr(packed_graphs, "BATCH_FRAMES", 32 * packed_graphs.TILE_ROWS)
    monkeypatch.setattr(packed_graphs, "GRAPH_TILES", (5, 12, 32))
    streams = [flow_input(reference, name) for name in tiny.CASES]
    with simulated_gpu():
        outputs = run(Flow(StageContext(folder, "cuda", "float32", max_concurrency=8, max_batch=16)), *streams)
    for replayed, plain in zip(outputs, run(flow, *streams), strict=True):
        np.testing.assert_allclose(joined(replayed, MelSpan), joined(plain, MelSpan), atol=2e-5)


def test_the_vocoder_gives_the_official_audio_between_other_streams(vocoder):
    mels = [noise("before", (7, 80)), 2 * noise("mel", (12, 80)), noise("after", (1, 80))]
    waves = vocoder.decode([whole_span(mel.numpy()) for mel in mels])
    np.testing.assert_allclose(waves[1], ORACLE["hift"], atol=2e-5)


def test_a_mel_that_is_not_finite_fails_only_its_own_stream(reference, flow):
    streams = [flow.open(slot) for slot in range(2)]
    for stream, factor in zip(streams, (np.nan, 1), strict=True):
        prompt, codes = flow_input(reference, "chinese", blocks=())
        prompt.tensors["speaker_embedding"] *= factor
        stream.feed(prompt)
        stream.feed(codes)
        stream.close()
    while streams[1].pending:
        broken, sound = flow.launch([(stream, 1) for stream in streams]).result()
    assert isinstance(broken, GenerationError)
    np.testing.assert_allclose(MelSpan.unpack(sound.payload).mel[::3, ::5], ORACLE["whole_mel"], atol=2e-5)


def test_a_job_that_joins_a_round_late_keeps_its_own_step_and_speaker(reference, flow):
    streams = [flow.open(slot) for slot in range(2)]
    for stream, factor in zip(streams, (-1, 1), strict=True):
        prompt, codes = flow_input(reference, "chinese", blocks=())
        prompt.tensors["speaker_embedding"] *= factor
        stream.feed(prompt)
        stream.feed(codes)
        stream.close()
    early, late = ((stream, 1) for stream in streams)
    assert flow.launch([early]).result() == [None]
    other, unfinished = flow.launch([early, late]).result()
    (own,) = flow.launch([late]).result()
    assert unfinished is None
    np.testing.assert_allclose(MelSpan.unpack(own.payload).mel[::3, ::5], ORACLE["whole_mel"], atol=2e-5)
    assert np.abs(MelSpan.unpack(other.payload).mel[::3, ::5] - ORACLE["whole_mel"]).max() > 1e-3


def test_a_graphs_padding_does_not_reach_the_pitch(vocoder):
    mel = np.pad(noise("mel", (12, 80)).numpy(), ((1, 7), (0, 0)))
    is_real = mel.any(axis=1)
    torch.testing.assert_close(vocoder._pitch(mel, is_real)[:13].clone(), vocoder._pitch(mel[:13], is_real[:13]))


def test_bfloat16_is_close_to_float32(folder, reference, flow, vocoder):
    codes = flow_input(reference, "cut", blocks=())
    (mel,) = run(flow, codes)
    (rounded_mel,) = run(build(Flow, folder, "bfloat16"), codes)
    (audio,) = run(vocoder, mel)
    (rounded_audio,) = run(build(Vocoder, folder, "bfloat16"), mel)
    # bfloat16's eight bits are worth about 50 dB, of which each layer takes a little.
    assert signal_to_noise(joined(rounded_mel, MelSpan), joined(mel, MelSpan)) > 35
    assert signal_to_noise(joined(rounded_audio) / 32767, joined(audio) / 32767) > 30


def test_a_graphs_padding_does_not_reach_the_codes_embedding(flow):
    embed = flow.denoiser._embed_codes._embed
    codes = torch.arange(20)
    torch.testing.assert_close(embed(torch.cat([codes, torch.full([9], -1)]))[:20], embed(codes))
