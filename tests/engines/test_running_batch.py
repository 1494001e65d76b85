import torch

from omni_serve.engines.batch.codec import RunningBatch
from omni_serve.engines.graphs import Download
from omni_serve.pipeline.messages import Audio


def test_each_stream_gets_its_span_wherever_the_parts_end():
    parts = [Download(part) for part in torch.arange(10, dtype=torch.int16).reshape(5, 2).split(2)]
    spans = [slice(start, stop) for stop in range(11) for start in range(stop)]
    nothing, *outputs = RunningBatch(parts, [None, *spans], 24_000).result()
    assert nothing is None
    assert [Audio.unpack(output.payload).samples.tolist() for output in outputs] == [[*range(10)][s] for s in spans]
