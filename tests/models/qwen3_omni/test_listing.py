"""Our loaders against the published config and tensor listing."""

import csv
import itertools
import json
import os
import subprocess
import sys

import pytest
import torch

from omni_serve.engines.vllm_compat import cpu
from omni_serve.layers.weights import Weights
from omni_serve.models.qwen3_omni.code2wav import Code2Wav
from omni_serve.models.qwen3_omni.config import ModelConfig
from omni_serve.models.qwen3_omni.talker import Talker
from omni_serve.pipeline.config import load_config, shipped_configs
from omni_serve.pipeline.stage import StageContext
from omni_serve.serving.memory import GIB
from tests.support import omni
from tests.support.memory import concurrency_on_a_gpu

# Builds the full-size thinker without memory. vLLM refuses a tensor that it has no place for.
THINKER = """
import functools, json, sys, torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm import ModelRegistry
import omni_serve.engines.vllm_compat.cpu.experts
from omni_serve.engines.llm.thinker import Qwen3Thinker as Thinker
folder, shapes = sys.argv[1], json.load(sys.stdin)
torch.tensor = functools.partial(torch.tensor, device="cpu")  # The audio tower works out a size with one.
ModelRegistry.register_model("Qwen3OmniMoeThinkerForConditionalGeneration", Thinker)
ours = {"hidden_layer": 24, "convolved_seconds": 8}
arguments = EngineArgs(folder, dtype="float32", enforce_eager=True, additional_config=ours)
with set_current_vllm_config(config := arguments.create_engine_config()):
    init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
    initialize_model_parallel()
    with torch.device("meta"):
        thinker = Thinker(vllm_config=config)
        loaded = thinker.load_weights((name, torch.empty(shape)) for name, shape in shapes.items())
parameters = dict(thinker.named_parameters())
print(json.dumps([sorted(parameters.keys() - loaded), sum(p.numel() for p in parameters.values())]))
"""


@pytest.fixture(scope="module")
def folder(published):
    return published / "qwen-omni/Qwen3-Omni-30B-A3B-Instruct"


@pytest.fixture(scope="module")
def shapes(folder):
    shapes = {}
    with (folder / "tensors.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            experts = 128 if "{e}" in row["name"] else 1
            for i, e in itertools.product(range(int(row["count"]) // experts), range(experts)):
                shapes[row["name"].format(i=i, e=e)] = tuple(json.loads(row["shape"]))
    assert len(shapes) == 28_010
    return shapes


def test_the_talker_and_code2wav_consume_exactly_their_tensors(folder, shapes, monkeypatch):
    listed = Weights(
        "listing", shapes, lambda key: torch.empty(shapes[key], device="meta"), torch.device("meta"), torch.float32
    )
    monkeypatch.setattr(Weights, "open", lambda *place: listed)
    monkeypatch.setattr("omni_serve.engines.batch.codec.CudaGraphRunner", lambda *arguments: None)
    for network in (Talker, Code2Wav):
        network(StageContext(folder, "cpu", "float32", 1, 1))  # Each refuses a tensor of its part that is left over.
    assert len(listed.taken) == 1 + sum(not name.startswith("thinker.") for name in shapes)


def test_the_thinker_consumes_exactly_its_tensors(folder, shapes, tmp_path):
    omni.write_processor(tmp_path)
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    environment = {cpu.SWITCH: "1", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "ERROR"}
    command = [sys.executable, "-c", THINKER, tmp_path]
    output = subprocess.check_output(command, input=json.dumps(shapes), env=os.environ | environment, text=True)
    numbers = sum(torch.Size(shape).numel() for name, shape in shapes.items() if name.startswith("thinker."))
    assert json.loads(output.splitlines()[-1]) == [[], numbers]


def test_the_config_for_one_gpu_fits_in_80_gb(folder, shapes, monkeypatch):
    monkeypatch.setattr(Weights, "open", lambda *place: Weights("listing", shapes, None, None, torch.bfloat16))
    config = load_config(shipped_configs()["qwen3-omni"], [f"*.model={folder}"])
    assert concurrency_on_a_gpu(config, 78 * GIB) >= 4


def test_the_older_spellings_give_the_same_config(folder, tmp_path):
    def older(config):
        config = {key: older(value) if isinstance(value, dict) else value for key, value in config.items()}
        if rope := config.pop("rope_parameters", None):
            config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope if "mrope_section" in rope else None}
        return {key.replace("num_local_experts", "num_experts"): value for key, value in config.items()}

    (tmp_path / "config.json").write_text(json.dumps(older(json.loads((folder / "config.json").read_text()))))
    assert ModelConfig.read(tmp_path) == ModelConfig.read(folder)
