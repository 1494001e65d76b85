"""The writers of full-size random checkpoints in benchmarks/, at sizes that a test can afford."""

import json
import os
import shutil
import struct
from math import prod

import pytest
import torch
import transformers
from transformers import Qwen2Config, Qwen2ForCausalLM

from benchmarks.random_weights.__main__ import WRITERS, write
from benchmarks.random_weights.images import with_gemma, with_t5
from benchmarks.random_weights.speech import qwen3_tts_ending_after
from benchmarks.random_weights.tensors import TensorWriter, in_turns, scaled
from omni_serve.checkpoints import Checkpoint
from omni_serve.layers.weights import Weights
from omni_serve.models.registry import Registry
from omni_serve.pipeline.config import load_config
from omni_serve.pipeline.measurement import Device, measure
from omni_serve.pipeline.placement import assign_devices
from omni_serve.serving.memory import GIB, Demand, plan_device
from tests.support import minicpm_o, step_audio2
from tests.support.checkpoints import END_CODE, read_listing


class HollowWriter(TensorWriter):
    """Its files have every tensor's name and shape, and take no room."""

    def safetensors(self, path, listing, to_weight, dtype):
        tensors, size = {}, 0
        for name, shape in listing.items():
            offsets = [size, size := size + prod(shape) * dtype.itemsize]
            tensors[name] = {"dtype": {2: "BF16", 4: "F32"}[dtype.itemsize], "shape": shape, "data_offsets": offsets}
        header = json.dumps(tensors).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.truncate(file.write(struct.pack("<Q", len(header)) + header) + size)

    def draw(self, name, shape, to_weight, dtype):
        return torch.zeros(()).expand(shape)


@pytest.fixture
def folder(tmp_path):
    """pytest would keep it, and a tool that copies it may fill the holes in."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "chat"])
def test_a_full_size_checkpoint_is_recognised_and_complete_and_fits_an_h100(name, published, folder):
    write(name, published, folder, HollowWriter("cpu"))
    registry, source = Registry(), Checkpoint(str(folder))
    path = registry.stage_config_for(source)
    assert path.stem == name.removesuffix("-edit")
    config = assign_devices(load_config(path, [f"*.model={folder}"]), gpus=1)
    assert registry.family(config.stages[0].network.partition(".")[0]).fetch(source) == folder
    networks = {stage.name: registry.network(stage.network)[1] for stage in config.stages}
    h100 = Device("cuda:0", free_bytes=78 * GIB, total_bytes=79 * GIB, has_bfloat16=True)
    assert plan_device({name: Demand(measure(config, h100, networks))}).fits([name])


@pytest.mark.parametrize("model", [minicpm_o, step_audio2])
def test_the_listing_of_a_config_is_the_one_that_the_oracle_built(model):
    assert model.model_listing(model.CONFIG) == read_listing(model.EXPECTED / "model.tsv")


def test_shards_hold_every_tensor_and_only_the_chosen_rows_are_scaled(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.random_weights.tensors._SHARD_BYTES", 64)
    listing = {"a": (4, 4), "b": (4, 4), "larger_than_a_shard": (40,), "head": (3, 2)}
    to_weight = scaled(lambda _, noise: torch.ones_like(noise), "head", 0, slice(2, None))
    TensorWriter("cpu").shards(tmp_path / "model.safetensors", listing, to_weight, torch.bfloat16)
    weights = Weights.open(tmp_path / "model.safetensors", "cpu", "float32")
    assert (weights.shapes, len(list(tmp_path.glob("*.safetensors")))) == (listing, 3)
    assert weights.take("head", 3, 2).tolist() == [[1, 1], [1, 1], [0, 0]]
    assert weights.take("b", 4, 4).sum() == 16


def test_a_file_larger_than_the_hosts_memory_loads(folder):
    """Bagel's weights are one file of 27 GiB. Linux by default refuses a writable map of more than its memory."""
    path = folder / "ema.safetensors"
    HollowWriter("cpu").safetensors(path, {"large": (2**38,), "last": (2,)}, None, torch.float32)
    with path.open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(struct.pack("<2f", 1.5, -2))
    assert Weights.open(path, "cpu", "bfloat16").take("last", 2).tolist() == [1.5, -2]


def test_a_deep_decoder_in_bfloat16_draws_its_tokens_in_turns():
    sizes = {"vocab_size": 103, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 28}
    model = Qwen2ForCausalLM(Qwen2Config(num_attention_heads=2, num_key_value_heads=1, **sizes)).bfloat16()
    turn = torch.arange(103) % 5
    turn[100:] = -1
    turns = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), turn)
    to_weight = in_turns(step_audio2.to_weight, layers="model.layers.", turns=turns, head="lm_head.weight")
    draw = TensorWriter("cpu").draw
    model.load_state_dict({name: draw(name, x.shape, to_weight, x.dtype) for name, x in model.state_dict().items()})
    torch.manual_seed(0)
    ids = model.generate(torch.tensor([[7, 101]]), max_new_tokens=10, do_sample=True, top_k=0)[0, 2:]
    assert turn[ids].tolist() == [0, 1, 2, 3, 4] * 2


def test_qwen3_tts_with_a_set_length_draws_its_end_code_after_so_many_frames():
    sizes = {"vocab_size": 3072, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 28}
    model = Qwen2ForCausalLM(Qwen2Config(num_attention_heads=2, num_key_value_heads=1, **sizes)).bfloat16()
    names = {"model.embed_tokens.weight": "model.codec_embedding.weight", "lm_head.weight": "codec_head.weight"}
    draw, to_weight = TensorWriter("cpu").draw, qwen3_tts_ending_after(6)
    model.load_state_dict(
        {
            name: draw(f"talker.{names.get(name, name)}", x.shape, to_weight, x.dtype)
            for name, x in model.state_dict().items()
        }
    )
    torch.manual_seed(0)
    limits = {"min_new_tokens": 2, "max_new_tokens": 20, "eos_token_id": END_CODE}  # As the talker has.
    *codes, last = model.generate(torch.tensor([[2149]]), do_sample=True, **limits)[0, 1:].tolist()
    assert ([code % 6 for code in codes], last) == ([0, 1, 2, 3, 4, 5], END_CODE)


@pytest.mark.parametrize("name", ["gemma", "t5"])
@torch.no_grad()
def test_random_text_encoders_do_not_magnify_rounding(name):
    """With weights that ignore how these two scale attention, bfloat16 is wrong by about half."""
    torch.manual_seed(0)
    if name == "gemma":
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
        encoder, to_weight = transformers.Gemma2Model(transformers.Gemma2Config(vocab_size=64, **sizes)), with_gemma
    else:
        config = transformers.T5Config(vocab_size=64, d_model=64, d_ff=64, num_layers=12, num_heads=2)
        encoder, to_weight = transformers.T5EncoderModel(config), with_t5
    for key, weight in encoder.named_parameters():
        weight.copy_(to_weight(key, torch.randn_like(weight)))
    ids = torch.arange(64)[None]
    rounded = encoder.eval().bfloat16()(ids)[0]
    exact = encoder.float()(ids)[0]
    assert (rounded - exact).norm() < 0.05 * exact.norm()
