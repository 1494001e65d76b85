from types import SimpleNamespace

from omni_serve.engines.batch import codec
from omni_serve.pipeline.stage import StageContext


def test_the_footprint_holds_the_largest_pass_at_every_concurrency(tmp_path, monkeypatch):
    largest = []
    monkeypatch.setattr(codec, "CudaGraphRunner", lambda function, padding, frames: largest.append(frames))
    footprint = codec.codec_footprint(weights=0, state_per_stream=0, working_per_frame=1)
    decoder = SimpleNamespace(state_size=1)
    spare = {}
    for streams in range(1, 513):
        setting = StageContext(tmp_path, "cpu", "float32", max_concurrency=streams, max_batch=4096)
        codec.StreamingCodec(setting, lambda: decoder, num_codebooks=1, frame_samples=1, sample_rate=1)
        spare[streams] = footprint.fixed + streams * footprint.per_stream - largest.pop()
    assert min(spare.values()) == spare[64] == 0
