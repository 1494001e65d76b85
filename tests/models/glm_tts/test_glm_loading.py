"""The loaders take exactly the tensors of the official classes at full size, and refuse any other checkpoint.

No listing of the published files is known. Their sizes are, at the hub's revision b3feb69, and they bear this one out.
"""

from math import prod
from pathlib import Path

import numpy as np
import pytest
import torch

from omni_serve.checkpoints import Checkpoint
from omni_serve.engines.ar.network import SamplingBatch
from omni_serve.errors import StartupError
from omni_serve.layers.flow_matching import EulerSchedule
from omni_serve.layers.packed_hift import Hift, Pitch, read_hift_config
from omni_serve.layers.weights import Weights
from omni_serve.models.glm_tts import FAMILY, files
from omni_serve.models.glm_tts.config import FlowConfig, SpeechTokenizerConfig
from omni_serve.models.glm_tts.flow import Flow
from omni_serve.models.glm_tts.speech_tokenizer import SpeechTokenizer
from omni_serve.models.glm_tts.talker import Talker
from omni_serve.models.glm_tts.tokenizer import TextTokenizer
from omni_serve.models.glm_tts.velocity import CodeEmbedding, Velocity
from omni_serve.models.glm_tts.vocoder import Vocoder
from omni_serve.models.registry import Registry
from omni_serve.pipeline.stage import StageContext
from tests.support import glm_tts as tiny

FULL = tiny.listings("full")
PUBLISHED_BYTES = {"llm": 6_208_065_944, "speech_tokenizer": 1_628_135_704, "flow": 901_331_642, "hift": 83_390_254}


@pytest.fixture(scope="module")
def full_configs(tmp_path_factory):
    return tiny.write_full_configs(tmp_path_factory.mktemp("full"))


@pytest.fixture
def checkpoint(tmp_path):
    return tiny.write_tiny(tmp_path)


def meta_weights(file, dtype=torch.bfloat16):
    shapes = FULL[file]
    return Weights(file, shapes, lambda name: torch.empty(shapes[name], device="meta"), torch.device("meta"), dtype)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("file", PUBLISHED_BYTES)
def test_the_listing_in_float32_leaves_only_headers_of_the_published_files(file):
    header_bytes = PUBLISHED_BYTES[file] - 4 * sum(map(prod, FULL[file].values()))
    assert 100 < header_bytes / len(FULL[file]) < 450


def test_the_talker_takes_its_tensors_and_samples_without_reading_any(full_configs, monkeypatch):
    weights = meta_weights("llm")
    monkeypatch.setattr(Weights, "open", lambda *_: weights)
    talker = Talker(StageContext(full_configs, "meta", "bfloat16", 4, 4))
    assert weights.taken == weights.shapes.keys()
    indices = empty(3, dtype=torch.int64)
    batch = SamplingBatch(indices, indices, indices > 0, empty(3), empty(3, talker.num_draws, 4))
    frames = talker.sample(empty(3, 2048, dtype=torch.bfloat16), batch, 0)
    assert (frames.shape, frames.dtype) == ((3, 1), torch.int64)


def test_the_speech_tokenizer_takes_its_tensors(full_configs):
    weights = meta_weights("speech_tokenizer", torch.float32)
    SpeechTokenizer(weights, SpeechTokenizerConfig.read(full_configs))
    assert weights.taken == weights.shapes.keys()


def test_the_flow_takes_its_tensors_and_steps_without_reading_any(full_configs, dit_kernels_without_data):
    weights = meta_weights("flow")
    config = FlowConfig.read(full_configs)
    embed_codes = CodeEmbedding(weights / "estimator.text_emb_layer", config, 32_768)
    velocity = Velocity(weights / "estimator", config, EulerSchedule.cosine(10))
    assert weights.taken == weights.shapes.keys()
    conditions = torch.cat([empty(64, 80), embed_codes(np.zeros(32, np.int64), 64)], 1)[None].bfloat16()
    modulation = velocity.modulations(empty(192))[:1]
    layout, steps = empty(1, 64, 3, dtype=torch.int32), empty(1, dtype=torch.int64)
    result = velocity(empty(1, 64, 80), conditions, layout, modulation, steps)
    assert (result.shape, result.dtype) == ((1, 64, 80), torch.float32)


def test_the_vocoder_takes_its_tensors_and_decodes_without_reading_any():
    weights = meta_weights("hift")
    config = read_hift_config(weights)
    pitch = Pitch(weights / "f0_predictor", config)(empty(16, 80), empty(16, dtype=torch.bool))
    hift = Hift(weights, config)
    assert weights.taken == weights.shapes.keys()
    wave = hift(empty(16, 80), pitch, pitch, empty(16, dtype=torch.int64))
    assert (wave.shape, wave.dtype) == ((16, 480), torch.float32)


def test_a_hub_id_fetches_no_code_and_takes_the_speaker_encoder_from_cosyvoice(checkpoint, monkeypatch):
    def download(repository, name, revision):
        fetched.add(name if repository == "zai-org/GLM-TTS" else f"{repository}/{name}")
        return checkpoint / name

    def download_matching(repository, revision, allow_patterns):
        fetched.update(str(path.relative_to(checkpoint)) for each in allow_patterns for path in checkpoint.glob(each))
        return checkpoint

    fetched = set()
    monkeypatch.setattr("omni_serve.checkpoints.hf_hub_download", download)
    monkeypatch.setattr("omni_serve.checkpoints.snapshot_download", download_matching)
    (checkpoint / files.SPEAKER_ENCODER).unlink()
    source = Checkpoint(FAMILY.published[0].hub_id)
    assert Registry().stage_config_for(source).stem == "glm-tts"
    assert FAMILY.fetch(source) == checkpoint
    data_files = {str(path.relative_to(checkpoint)) for path in checkpoint.rglob("*.*") if path.suffix != ".py"}
    assert fetched == data_files | {"FunAudioLLM/CosyVoice-300M/campplus.onnx"}


@pytest.mark.parametrize(
    ("configs", "reason"),
    [
        ({"flow": tiny.TINY_FLOW.replace("adaLN: True", "adaLN: False")}, "spkr_emb_adaLN"),
        ({"flow": tiny.TINY_FLOW.replace("    mel_framerate: 50\n", "")}, "mel_framerate is 86"),
        ({"flow": tiny.TINY_FLOW.replace("vocab_size: 100", "vocab_size: 90")}, "do not match"),
        ({"flow": "other: 1"}, "no section `flow`"),
        ({"llama": tiny.TINY_LLAMA | {"vocab_size": 300}}, "do not match"),
        ({"whisper": tiny.TINY_WHISPER | {"pooling_kernel_size": 4}}, "pooling_kernel_size"),
        ({"whisper": tiny.TINY_WHISPER | {"pooling_position": 1}}, "pooling_position"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(tmp_path, configs, reason):
    with pytest.raises(StartupError, match=reason):
        TextTokenizer(tiny.write_configs(tmp_path, **configs))


def test_a_tokenizer_without_the_end_token_is_refused(tmp_path):
    path = tiny.write_configs(tmp_path) / files.TOKENIZER_CONFIG
    path.write_text(path.read_text().replace("<|user|>", "<|other|>"))
    with pytest.raises(StartupError, match=r"lacks the token '<\|user\|>'"):
        TextTokenizer(tmp_path)


@pytest.mark.parametrize(("extra", "reason"), [(torch.zeros(1), "does not use: extra"), (Path("x"), "could run code")])
@pytest.mark.parametrize(("network", "name"), [(Flow, files.FLOW_WEIGHTS), (Vocoder, files.HIFT_WEIGHTS)])
def test_a_pickle_that_holds_anything_else_is_refused(checkpoint, network, name, extra, reason):
    tensors = torch.load(checkpoint / name) | {"extra": extra}
    torch.save({"model": tensors} if network is Flow else tensors, checkpoint / name)  # The flow's may be wrapped.
    with pytest.raises(StartupError, match=reason):
        network(StageContext(checkpoint, "cpu", "float32", 1, 1))
