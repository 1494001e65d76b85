"""The published layout loads exactly, and any other checkpoint is refused with its reason."""

import shutil
from pathlib import Path

import pytest
import torch

from omni_serve.checkpoints import Checkpoint
from omni_serve.engines.ar.network import SamplingBatch
from omni_serve.errors import GenerationError, StartupError
from omni_serve.layers.causal_hift import CausalHift
from omni_serve.layers.flow_matching import EulerSchedule
from omni_serve.layers.weights import Weights
from omni_serve.models.cosyvoice3 import FAMILY
from omni_serve.models.cosyvoice3.config import QWEN_FOLDER, ModelConfig
from omni_serve.models.cosyvoice3.reference import Reference
from omni_serve.models.cosyvoice3.talker import Talker
from omni_serve.models.cosyvoice3.tokenizer import TextTokenizer
from omni_serve.models.cosyvoice3.velocity import Conditions, Velocity
from omni_serve.models.cosyvoice3.vocoder import Vocoder
from omni_serve.models.registry import Registry
from omni_serve.pipeline.stage import StageContext
from tests.support.cosyvoice3 import CASES, CONFIG, ORACLE, open_published_listing, samples_of, write_tiny


@pytest.fixture
def folder(published):
    return published / "cosyvoice3"


@pytest.fixture
def checkpoint(tmp_path):
    return write_tiny(tmp_path)


def test_the_talker_takes_exactly_the_published_tensors_and_samples_without_reading_any(folder, monkeypatch):
    weights = open_published_listing(folder / "llm.pt", "meta", "bfloat16")
    monkeypatch.setattr(Weights, "open_pickle", lambda *_: weights)
    talker = Talker(StageContext(folder, "meta", "bfloat16", 4, 4))
    assert weights.taken == weights.shapes.keys()
    with torch.device("meta"):
        indices = torch.empty(3, dtype=torch.int64)
        batch = SamplingBatch(indices, indices, indices > 0, torch.empty(3), torch.empty(3, talker.num_draws, 5))
        hidden = torch.empty(3, Talker.shape(folder).hidden_size, dtype=torch.bfloat16)
    frames = talker.sample(hidden, batch, 0)
    assert (frames.shape, frames.dtype, talker.frame_seconds) == ((3, 1), torch.int64, 0.04)


def test_the_flow_takes_exactly_the_published_tensors_and_steps_without_reading_any(folder, dit_kernels_without_data):
    weights = open_published_listing(folder / "flow.pt", "meta", "bfloat16")
    config = ModelConfig.read(folder).flow
    conditions = Conditions(weights, config)
    velocity = Velocity(weights / "decoder.estimator", config, EulerSchedule.cosine(10), cached_frames=64)
    assert weights.taken == weights.shapes.keys()
    with torch.device("meta"):
        indices = torch.empty(1, 64, dtype=torch.int64)
        given = conditions(indices[0, :32], torch.empty(50, 80), torch.empty(192))
        layout, clips = torch.empty(1, 64, 3, dtype=torch.int32), torch.empty(1, 3, dtype=torch.int32)
        result = velocity(torch.empty(1, 64, 80), given[None].bfloat16(), layout, clips, indices[:, 0])
    assert (result.shape, result.dtype) == ((1, 64, 80), torch.float32)


def test_the_vocoder_takes_exactly_the_published_tensors(folder):
    weights = open_published_listing(folder / "hift.pt", "cpu", "bfloat16")
    CausalHift(weights, ModelConfig.read(folder).hift, torch.zeros(480, 9), slots=1)
    assert weights.taken == weights.shapes.keys()


def test_qwens_vocabulary_gives_the_official_ids(reference_data, tmp_path):
    shutil.copytree(reference_data / "tokenizer", tmp_path / QWEN_FOLDER)
    tokenizer = TextTokenizer(tmp_path)
    text = "It's 3.5% <strong>warmer</strong>[breath] 报道[j][ǐ]予, cafe\u0301 [M][IH1][N][AH0][T].\n"
    assert tokenizer.encode(text) == ORACLE["published_ids"].tolist()
    assert tokenizer.end_of_prompt_id == 151_646


def test_a_hub_id_fetches_every_file_and_no_config_json_of_its_own(checkpoint, monkeypatch):
    def download(repository, name, revision):
        fetched.add(name)
        return checkpoint / name

    fetched = set()
    monkeypatch.setattr("omni_serve.checkpoints.hf_hub_download", download)
    source = Checkpoint(FAMILY.published[0].hub_id)
    assert Registry().stage_config_for(source).stem == "cosyvoice3"
    assert FAMILY.fetch(source) == checkpoint
    assert fetched == {str(path.relative_to(checkpoint)) for path in checkpoint.rglob("*.*")}


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("llm.CosyVoice3LM", "llm.Qwen2LM", "llm.class"),
        ("tau_r: 0.1", "tau_r: 0.3", "tau_r"),
        ("t_scheduler: cosine", "t_scheduler: linear", "t_scheduler"),
        ("conv_pre_look_right: 4", "conv_pre_look_right: 3", "conv_pre_look_right"),
        ("hop_size: 480", "hop_size: 256", "hop_size"),
        ("vocab_size: 60", "vocab_size: 61", "flow.vocab_size"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(tmp_path, old, new, reason):
    (tmp_path / "cosyvoice3.yaml").write_text(CONFIG.replace(old, new))
    with pytest.raises(StartupError, match=reason):
        ModelConfig.read(tmp_path)


@pytest.mark.parametrize(("extra", "reason"), [(torch.zeros(1), "does not use: extra"), (Path("x"), "could run code")])
@pytest.mark.parametrize(("network", "name"), [(Talker, "llm.pt"), (Vocoder, "hift.pt")])
def test_a_pickle_that_holds_anything_else_is_refused(checkpoint, network, name, extra, reason):
    torch.save(torch.load(checkpoint / name) | {"extra": extra}, checkpoint / name)
    with pytest.raises(StartupError, match=reason):
        network(StageContext(checkpoint, "cpu", "float32", 1, 1))


def test_codes_from_another_models_speech_tokenizer_never_reach_the_talker(checkpoint):
    (checkpoint / "cosyvoice3.yaml").write_text(CONFIG.replace("_size: 60", "_size: 5"))
    with pytest.raises(GenerationError, match="does not belong"):
        Reference(StageContext(checkpoint, "cpu", "float32", 1, 1)).encode(samples_of(CASES["instruct"].clip))
