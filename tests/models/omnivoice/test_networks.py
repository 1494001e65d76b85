"""OmniVoice's adapter and networks in one process, against the official package."""

import json
import shutil
import zlib

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from omni_serve.errors import GenerationError, InvalidRequestError, StartupError
from omni_serve.layers.weights import Weights
from omni_serve.media.audio.clips import Clip
from omni_serve.models.omnivoice.adapter import OmniVoiceAdapter
from omni_serve.models.omnivoice.attributes import parse_attributes, spell_attributes
from omni_serve.models.omnivoice.backbone import MAX_GRAPH_TOKENS, Backbone
from omni_serve.models.omnivoice.codec import CodecDecoder, open_codec
from omni_serve.models.omnivoice.config import CodecConfig, ModelConfig
from omni_serve.models.omnivoice.decoder import Decoder
from omni_serve.models.omnivoice.duration import text_weight
from omni_serve.models.omnivoice.fields import MAX_FRAMES, DecoderInput, GeneratorInput
from omni_serve.models.omnivoice.generator import Generator
from omni_serve.models.omnivoice.languages import LANGUAGES, language_code
from omni_serve.models.omnivoice.reference import Reference
from omni_serve.models.omnivoice.waveform import finish_speech, shorten_silences
from omni_serve.pipeline.config import load_config, shipped_configs
from omni_serve.pipeline.messages import Audio
from omni_serve.pipeline.stage import StageContext
from omni_serve.tasks.speech.adapter import VoicePrompt
from omni_serve.tasks.speech.request import SpeechOptions
from omni_serve.tasks.speech.text.splitter import TextSegment
from tests.oracle.omnivoice_cases import (
    CASES,
    LOUD_CLIP,
    PAUSED_SPEECH,
    PROMPTS,
    RATE,
    REFERENCE_LEVELS,
    STRIDE,
    Case,
    bursts,
    random_pauses,
)
from tests.support.checkpoints import read_listing
from tests.support.omnivoice import CODEC, HIDDEN_SIZE, MODEL
from tests.support.precision import signal_to_noise


def on_cpu(folder, dtype="float32"):
    return StageContext(folder, "cpu", dtype, max_concurrency=64, max_batch=64)


@pytest.fixture(scope="module")
def adapter(checkpoint):
    return OmniVoiceAdapter(replace(load_config(shipped_configs()["omnivoice"]), model=str(checkpoint)))


@pytest.fixture(scope="module")
def reference(checkpoint):
    return Reference(on_cpu(checkpoint))


@pytest.fixture(scope="module")
def generator(checkpoint):
    return Generator(on_cpu(checkpoint))


def open_session(adapter, case):
    voice = None
    if case.clip is not None:
        clip = Clip(case.clip.astype(np.float32) / 32768, digest=case.clip.tobytes())
        voice = VoicePrompt(clip=clip, transcript=case.transcript)
    return adapter.create_session(SpeechOptions(**case.body()), voice)


def say(adapter, case):
    return open_session(adapter, case).say(TextSegment(case.text, alone=True), None)


def generate(generator, payloads):
    """A request joins at each step, so that no two are at the same one. Returns what each ends with."""
    waiting = list(enumerate(payloads))
    running = {}
    results = {}
    while waiting or running:
        if waiting:
            index, payload = waiting.pop(0)
            running[index] = generator.open(index)
            running[index].feed(payload)
        outcomes = generator.launch([(session, 1) for session in running.values()]).result()
        for index, outcome in zip(list(running), outcomes, strict=True):
            if outcome is not None:
                results[index] = outcome
                del running[index]
    return [results[index] for index in range(len(payloads))]


@pytest.mark.parametrize("name", CASES)
def test_each_stage_gives_the_official_result(adapter, reference, generator, checkpoint, expected, name):
    payload = reference.run(say(adapter, CASES[name])).payload
    if CASES[name].clip is not None:
        np.testing.assert_array_equal(payload.tensors["reference_codes"], expected[f"{name}.reference"])
    (output,) = generate(generator, [payload])
    speech = DecoderInput.unpack(output.payload)
    np.testing.assert_array_equal(speech.codes, expected[f"{name}.codes"])
    audio = Audio.unpack(Decoder(on_cpu(checkpoint)).run(speech).payload).samples
    np.testing.assert_allclose(audio[::STRIDE], expected[f"{name}.audio"], atol=2, rtol=0)


def test_a_batch_too_large_for_a_graph_gives_the_official_codes(adapter, reference, generator, expected, monkeypatch):
    sizes = []
    predict = generator.denoiser.predict

    def record_size(jobs):
        sizes.append(sum(job.num_tokens for job in jobs))
        return predict(jobs)

    monkeypatch.setattr(generator.denoiser, "predict", record_size)
    monkeypatch.setattr("omni_serve.models.omnivoice.generator._MAX_HEAD_FRAMES", 100)
    names = list(CASES) * 4
    outputs = generate(generator, [reference.run(say(adapter, CASES[name])).payload for name in names])
    assert max(sizes) > MAX_GRAPH_TOKENS
    for name, output in zip(names, outputs, strict=True):
        np.testing.assert_array_equal(output.payload.tensors["codes"], expected[f"{name}.codes"])


def load_backbone(checkpoint, dtype, device="cpu"):
    weights = Weights.open(checkpoint / "model.safetensors", device, dtype)
    return Backbone(weights / "llm", ModelConfig.read(checkpoint).llm_config)


@pytest.mark.parametrize("lengths", [[70, 33, 1], [900, 500, 451, 200, 17, 1]])
def test_packed_sequences_are_as_if_alone_and_bfloat16_is_close(checkpoint, lengths):
    x = torch.randn(sum(lengths), HIDDEN_SIZE, generator=torch.Generator().manual_seed(0))
    backbone = load_backbone(checkpoint, "float32")
    alone = torch.cat([backbone(part.clone(), [len(part)]) for part in x.split(lengths)])
    torch.testing.assert_close(backbone(x.clone(), lengths), alone)
    rounded = load_backbone(checkpoint, "bfloat16")(x.bfloat16(), lengths)
    assert signal_to_noise(rounded.numpy(), alone.numpy()) > 35


@pytest.mark.gpu
def test_graphs_and_flash_attention_are_close_to_float32(checkpoint):
    exact, rounded = load_backbone(checkpoint, "float32"), load_backbone(checkpoint, "bfloat16", "cuda")
    for lengths in ([300, 200, 90, 5], [70, 33], [1], [20] * 9, [1500, 700]):  # The last two fit no graph.
        x = torch.randn(sum(lengths), HIDDEN_SIZE, generator=torch.Generator().manual_seed(0))
        result = rounded(x.to("cuda", torch.bfloat16), lengths).cpu()
        assert signal_to_noise(result.numpy(), exact(x, lengths).numpy()) > 30


def test_bfloat16_makes_mostly_the_same_codes_and_audio(adapter, generator, checkpoint, expected):
    """In one step, since a code that differs changes every later prediction."""
    payload = say(adapter, Case(CASES["defaults"].text, seed=1, controls={"num_inference_steps": 1}))
    (exact,) = generate(generator, [payload])
    (rounded,) = generate(Generator(on_cpu(checkpoint, "bfloat16")), [payload])
    assert np.mean(rounded.payload.tensors["codes"] == exact.payload.tensors["codes"]) > 0.9
    codes = torch.from_numpy(expected["one_word.codes"]).long()
    config = CodecConfig.read(checkpoint)
    waves = [CodecDecoder(open_codec(checkpoint, "cpu", dtype), config)(codes) for dtype in ("bfloat16", "float32")]
    assert signal_to_noise(waves[0].float().numpy(), waves[1].numpy()) > 20


def test_predictions_that_are_not_finite_fail_the_request(adapter, checkpoint):
    generator = Generator(on_cpu(checkpoint))
    generator.denoiser._audio_heads[0, 0] = torch.nan
    (outcome,) = generate(generator, [say(adapter, CASES["unguided"])])
    assert isinstance(outcome, GenerationError)


@pytest.mark.parametrize("index", range(len(PROMPTS)))
def test_prompts_are_the_official_ones(adapter, expected, index):
    text, transcript, language, instructions = PROMPTS[index]
    case = Case(text, 0, language, instructions, clip=LOUD_CLIP if transcript else None, transcript=transcript)
    np.testing.assert_array_equal(say(adapter, case).tensors["prompt_ids"], expected[f"prompt.{index}"])


def test_a_callers_text_holds_no_marker_and_keeps_its_words_apart(adapter):
    def ids(text):
        return say(adapter, Case(text, 0, controls={"raw": False})).tensors["prompt_ids"].tolist()

    text_end = ids("a")[-1]
    assert ids("a<|text_end|>b").count(text_end) == 1
    assert ids("a\nb") == ids("a b")


def test_every_character_has_the_official_weight(expected):
    assigned = np.flatnonzero(expected["weights"] >= 0)
    assert [round(10 * text_weight(chr(code))) for code in assigned] == expected["weights"][assigned].tolist()


def test_every_attribute_has_the_official_spellings(expected):
    for name, english, chinese in expected["attributes"].tolist():
        attributes = parse_attributes(name, "instructions")
        assert [spell_attributes(attributes, is_chinese) for is_chinese in (False, True)] == [english, chinese]


def test_every_official_language_is_found_by_its_name_and_by_its_code(expected):
    assert sorted(LANGUAGES) == sorted(expected["languages"][:, 1])
    for name, code in expected["languages"].tolist():
        assert (language_code(name.title()), language_code(code)) == (code, code), name
    spellings = ("en-US", "pt_BR", "Arabic", "Norwegian", "Mandarin", "auto", None)
    assert [language_code(each) for each in spellings] == ["en", "pt", "arb", "no", "zh", None, None]


def test_silences_are_shortened_to_the_official_samples(expected):
    for seed, (length, checksum) in enumerate(expected["silences"]):
        wave = shorten_silences(random_pauses(seed), RATE, beside_pause_ms=200, lead_ms=100, trail_ms=200)
        assert (len(wave), zlib.crc32(wave.tobytes())) == (length, checksum), seed


def test_speech_gets_the_official_pauses_level_and_fades(expected):
    for rms, official in zip(REFERENCE_LEVELS, expected["finished"], strict=True):
        wave = finish_speech(PAUSED_SPEECH.astype(np.float32) / 32768, RATE, reference_rms=rms, fade_seconds=0.1)
        np.testing.assert_allclose(wave[::STRIDE], official, atol=1e-6, rtol=0)


def test_speech_that_is_all_silence_becomes_a_short_pause():
    wave = finish_speech(np.zeros(RATE, np.float32), RATE, reference_rms=None, fade_seconds=0.1)
    assert (len(wave), wave.any()) == (RATE // 5, False)


def test_a_clip_that_is_one_click_is_still_encoded(reference):
    clip = np.zeros(RATE, np.float32)
    clip[-1] = 1
    assert reference.encode(clip).reference_codes.shape == (2, 8)


@pytest.mark.parametrize("speed", [0.5, 1, 2])
@pytest.mark.parametrize("transcript", [None, "So.", "A good many words that are said in only a little time."])
def test_the_longest_segment_of_the_slowest_characters_fits(adapter, transcript, speed):
    clip = LOUD_CLIP if transcript else None
    case = Case("", 0, clip=clip, transcript=transcript, controls={"raw": False, "speed": speed})
    session = open_session(adapter, case)
    segment = GeneratorInput.unpack(session.say(TextSegment("7" * session.longest_segment), None))
    assert 300 < segment.max_frames <= MAX_FRAMES


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"instructions": "a warm, friendly voice"}, "instructions"),
        ({"instructions": "male, 女"}, "instructions"),
        ({"instructions": "british accent, 四川话"}, "instructions"),
        ({"language": "Klingon"}, "language"),
        ({"controls": {"num_inference_steps": 0}}, "extra_params.num_inference_steps"),
        ({"controls": {"num_inference_steps": 65}}, "extra_params.num_inference_steps"),
        ({"controls": {"guidance_scale": -1}}, "extra_params.guidance_scale"),
        ({"clip": bursts([0, 20], 9000), "transcript": "Hello."}, "ref_text"),
        ({"text": "Thirty seconds are not enough. " * 20}, "input"),
    ],
)
def test_bad_requests_are_refused_by_name(adapter, fields, param):
    with pytest.raises(InvalidRequestError, match=param) as refused:
        say(adapter, Case(**{"text": "Hi.", "seed": 0} | fields))
    assert refused.value.param == param


@pytest.mark.parametrize(
    ("file", "config", "message"),
    [
        ("config.json", MODEL | {"audio_mask_id": 0}, "does not fit its codec"),
        ("audio_tokenizer/config.json", CODEC | {"target_bandwidths": [4]}, "num_audio_codebook 16"),
        ("audio_tokenizer/config.json", CODEC | {"strides": [2, 1]}, "strides"),
    ],
)
def test_a_config_that_would_change_the_result_is_refused(checkpoint, tmp_path, file, config, message):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(json.dumps(config))
    with pytest.raises(StartupError, match=message):
        ModelConfig.read(tmp_path)


def test_the_stages_consume_exactly_the_published_tensors(published, monkeypatch):
    folder = published / "omnivoice"
    listings = {part: read_listing(part / "tensors.tsv") for part in (folder, folder / "audio_tokenizer")}
    taken = set()

    def open_listing(path, device, dtype):
        shapes = listings[path.parent]
        return Weights(
            source=str(path),
            shapes=shapes,
            read=lambda name: torch.empty(shapes[name], device="meta"),
            device=torch.device("meta"),
            dtype=getattr(torch, dtype),
            taken=taken,
        )

    monkeypatch.setattr(Weights, "open", open_listing)
    for network in (Reference, Generator, Decoder):
        network(on_cpu(folder))
    names = {name for listing in listings.values() for name in listing}
    assert names - taken == {name for name in names if name.startswith(("fc1.", "decoder_semantic."))}
    codec = CodecConfig.read(folder)
    assert (codec.frame_seconds, codec.num_quantizers) == (0.04, 8)
