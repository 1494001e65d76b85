import pytest

from omni_serve.engines.llm.network import PREFILL_GRAPH_TOKENS
from omni_serve.errors import StartupError
from omni_serve.pipeline.config import load_config, shipped_configs
from omni_serve.pipeline.placement import assign_devices, visible_devices
from omni_serve.serving.deployment import deploy

QWEN = shipped_configs()["qwen3-tts"]


@pytest.mark.parametrize(
    "name", ["piper", "qwen3-tts", "qwen3-tts-base", "yue2", "whisper", "chat", "qwen3-omni", "qwen2.5-omni"]
)
def test_a_printed_config_loads_as_the_same_config(name, tmp_path):
    config = assign_devices(load_config(shipped_configs()[name]), gpus=1)
    (tmp_path / "printed.yaml").write_text(config.to_yaml())
    assert load_config(tmp_path / "printed.yaml") == config


@pytest.mark.parametrize("name", ["qwen3-omni", "qwen3-omni-2gpu", "qwen2.5-omni", "minicpm-o", "step-audio2"])
def test_every_step_of_a_thinker_fits_a_cuda_graph(name):
    (thinker,) = [stage for stage in load_config(shipped_configs()[name]).stages if stage.name == "thinker"]
    assert thinker.max_step_tokens == PREFILL_GRAPH_TOKENS


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("input: talker", "input: talker\n    max_bacth: 2", "unknown field `max_bacth`"),
        ("input: talker", "input: talker\n    max_context: 64", "unknown field `max_context`"),
        ("max_batch: 768", "max_batch: many", r"stages\[1\].max_batch"),
        ("input: talker", "input: talker\n    dtype: float16", r"stages\[1\].dtype"),
        ("input: talker", "input: talker\n    input: talker", "'input' appears twice"),
        ("input: talker", "input: code2wav", "must be 'talker'"),
        ("name: code2wav", "name: talker", "used twice"),
        ("version: 1", "version: 2", "version"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, old, new, complaint):
    (tmp_path / "stages.yaml").write_text(QWEN.read_text().replace(old, new))
    with pytest.raises(StartupError, match=complaint):
        load_config(tmp_path / "stages.yaml")


def test_overrides_get_their_keys_types():
    talker, _ = load_config(QWEN, ["talker.max_batch=7", "talker.prefix_caching=false", "talker.model=123"]).stages
    assert (talker.max_batch, talker.prefix_caching, talker.model) == (7, False, "123")


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("max_batch=7", "STAGE.KEY=VALUE"),
        ("thinker.max_batch=7", "The stages are talker, code2wav"),
        ("talker.speed=7", "no such key"),
        ("talker.max_batch=0", ">= 1"),
        ("talker.kv_cache_tokens=100", "at least max_context"),
    ],
)
def test_a_mistake_in_an_override_is_named(override, complaint):
    with pytest.raises(StartupError, match=complaint):
        load_config(QWEN, [override])


def test_vllms_names_for_the_limits_are_the_same_keys(tmp_path):
    ours = load_config(QWEN, ["talker.max_context=99", "talker.max_step_tokens=77", "talker.max_concurrency=5"])
    theirs = ["max_model_len=99", "max_num_batched_tokens=77", "max_num_seqs=5"]
    assert load_config(QWEN, [f"talker.{key}" for key in theirs]) == ours
    lines = "".join(f"\n    {key.replace('=', ': ')}" for key in theirs)
    (path := tmp_path / "stages.yaml").write_text(QWEN.read_text().replace("input: request", "input: request" + lines))
    assert load_config(path) == ours
    path.write_text(path.read_text().replace("input: request", "input: request\n    max_context: 64"))
    with pytest.raises(StartupError, match="both max_model_len and max_context"):
        load_config(path)


def test_a_star_changes_every_stage_that_has_the_key():
    talker, code2wav = load_config(QWEN, ["*.max_batch=7", "*.max_context=99", "Code2Wav.Max-Batch=3"]).stages
    assert (talker.max_batch, talker.max_context, code2wav.max_batch) == (7, 99, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_config_loads_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "STAGES.YML").write_text(QWEN.read_text(), encoding, newline="\r\n")
    assert load_config(tmp_path / "STAGES.YML") == load_config(QWEN)


def test_stages_share_a_process_exactly_when_they_share_a_device():
    def placed(gpus, *overrides):
        return [(stage.device, stage.process) for stage in assign_devices(load_config(QWEN, overrides), gpus).stages]

    assert placed(0) == [("cpu", "cpu")] * 2
    assert placed(2) == [("cuda:0", "cuda0")] * 2
    assert placed(2, "code2wav.device=cuda:1") == [("cuda:0", "cuda0"), ("cuda:1", "cuda1")]
    with pytest.raises(StartupError, match="asks for cuda:1, but 1 CUDA"):
        placed(1, "code2wav.device=cuda:1")
    with pytest.raises(StartupError, match="must be on one device"):
        placed(1, "code2wav.device=cpu", "code2wav.process=cuda0")


def test_a_text_stage_has_its_own_process_and_can_span_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    config = load_config(shipped_configs()["qwen3-omni-2gpu"], ["thinker.device=cuda:2", "*.tensor_parallel=2"])
    stages = assign_devices(config, gpus=4).stages
    assert [(stage.process, visible_devices(stage.device, stage.gpus)) for stage in stages] == [
        ("thinker", "2,3"),
        ("cuda1", "1"),
        ("cuda1", "1"),
    ]
    with pytest.raises(StartupError, match="asks for 2 GPUs from cuda:2 on, but 3"):
        assign_devices(config, gpus=3)


def test_a_workers_gpu_is_counted_among_the_operators(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    assert [visible_devices(device) for device in ("cuda:0", "cuda:1", "cpu")] == ["5", "2", ""]


@pytest.mark.parametrize(
    ("file", "complaint"), [("morse.json", "lacks config.json"), ("config.json", "is not a model")]
)
def test_an_unknown_checkpoint_points_to_plugins(tmp_path, file, complaint):
    (tmp_path / file).write_text("{}")
    with pytest.raises(StartupError, match=f"{complaint}.*qwen3_tts.*plugin"):
        deploy([str(tmp_path)])
